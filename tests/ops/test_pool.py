import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import qops
from qops import QParams
from qops.ops.pool import ADAPTIVE_AVG_POOL2D, POOL2D, POOL_REDUCTIONS
from qops.ops.providers import triton_kernels, uses_triton
from tests.contract import assert_exact, assert_within_step, dequantize
from tests.ops import cases
from tests.ops.cases import DENSE, FORMATS, LAYOUTS, QUANTIZATIONS, UINT8, Operands, grid, sweep

pytestmark = pytest.mark.oldest

Q = QParams(0.1, 3)
HALVE = {"kernel_size": 2}
OVERLAP = {"kernel_size": 3, "stride": 2, "padding": 1}
WINDOWS = [
    HALVE,
    OVERLAP,
    {"kernel_size": 1},
    {"kernel_size": (2, 3), "stride": (1, 4), "padding": (1, 0)},
    {"kernel_size": 5, "stride": 1, "padding": 2},
    {"kernel_size": 2, "ceil_mode": True},
    {"kernel_size": 2, "padding": 1, "ceil_mode": True},
    {"kernel_size": 4, "stride": 3, "padding": 1, "ceil_mode": True},
]


def eager(values, reduction, window):
    if reduction == "max":
        return F.max_pool2d(values, **window)
    return F.avg_pool2d(values, **window, count_include_pad=reduction == "avg")


def check(device, reduction, shape, window, layout="contiguous", quantization="same", form=None):
    make = Operands(device)
    q, out = make.quantization(quantization)
    x = make.operand(shape, q, layout)
    result = qops.pool2d(x, reduction, **window, out=out, memory_format=form)
    compare = assert_exact if reduction == "max" else assert_within_step
    compare(result, eager(dequantize(x), reduction, window), out, form)


def check_adaptive_maximum(
    device, shape, size, layout="contiguous", quantization="same", form=None, of_floats=False
):
    make = Operands(device)
    q, out = make.quantization(quantization)
    x = make.operand(shape, q, layout)
    if of_floats:
        x = qops.QTensor(dequantize(x))
        x.data[0, 0, 0, 0] = torch.nan
    result = qops.adaptive_max_pool2d(x, size, out=out, memory_format=form)
    assert_exact(result, F.adaptive_max_pool2d(dequantize(x), size), out, form)


def check_adaptive(device, shape, size, layout="contiguous", quantization="same", form=None):
    make = Operands(device)
    q, out = make.quantization(quantization)
    x = make.operand(shape, q, layout)
    result = qops.adaptive_avg_pool2d(x, size, out=out, memory_format=form)
    assert_within_step(result, F.adaptive_avg_pool2d(dequantize(x), size), out, form)


@pytest.mark.parametrize("reduction", POOL_REDUCTIONS)
@sweep(
    shape=[(2, 3, 5, 7), (1, 32, 4, 8)],
    window=WINDOWS,
    layout=LAYOUTS,
    quantization=QUANTIZATIONS,
    form=FORMATS,
)
def test_matches_eager(provider, reduction, case):
    check(provider, reduction, **case)


@pytest.mark.native
@pytest.mark.parametrize("layout", DENSE)
def test_a_result_that_is_made_in_several_strips(provider, layout):
    check_adaptive(provider, (1, 3, 3, 5), (2, 40_001), layout)


@sweep(
    length=[2, 15, 16, 17, 31, 33, 63, 64, 65, 130],
    layout=DENSE,
    reduction=["max", "avg"],
    window=[HALVE, OVERLAP],
)
def test_tails(provider, case):
    length, layout, reduction, window = case.values()
    shape = (1, 2, 4, length) if layout == "contiguous" else (1, length, 4, 5)
    check(provider, reduction, shape, window, layout)


@grid(layout=DENSE, quantization=["rescaled", "float"], shape=[(1, 4, 7, 9), (1, 4, 2, 2)])
def test_dilated_maximum(provider, case):
    """On the 2×2 image every tap of the window lies in the padding."""
    window = {"kernel_size": 2, "stride": 1, "padding": 1, "dilation": 3}
    check(provider, "max", window=window, **case)


@sweep(
    shape=[(2, 3, 5, 7), (1, 32, 4, 8), (2, 65, 7, 7), (1, 2, 3, 131)],
    size=[1, (2, 2), (3, 5), (1, 4), (9, 11)],
    layout=LAYOUTS,
    quantization=QUANTIZATIONS,
    form=FORMATS,
)
def test_adaptive_matches_eager(provider, case):
    check_adaptive(provider, **case)


@sweep(
    shape=[(2, 3, 5, 7), (1, 32, 4, 8), (2, 65, 7, 7), (1, 2, 3, 131)],
    size=[1, (2, 2), (3, 5), (9, 11)],
    layout=LAYOUTS,
    quantization=QUANTIZATIONS,
    form=FORMATS,
    of_floats=[False, True],
)
def test_adaptive_maximum_matches_eager(provider, case):
    check_adaptive_maximum(provider, **case)


@pytest.mark.native
@grid(layout=DENSE)
def test_a_sum_beyond_int32(provider, case):
    q = QParams(1.0, 0, UINT8)
    codes = torch.full((1, 1, 1, 1), 255, dtype=UINT8).expand(1, 2, 3000, 3000)
    form = FORMATS[1 + DENSE.index(case["layout"])]
    x = qops.QTensor(codes.contiguous(memory_format=form), q)
    assert qops.adaptive_avg_pool2d(x, 1, out=q).flatten().tolist() == [255, 255]
    assert qops.pool2d(x, "avg", 3000, out=q).flatten().tolist() == [255, 255]


def test_empty(provider):
    check(provider, "max", (0, 3, 4, 5), OVERLAP)
    check_adaptive(provider, (0, 3, 4, 5), 2)
    check_adaptive(provider, (2, 3, 4, 5), (0, 2))


@pytest.mark.native
@pytest.mark.usefixtures("three_threads")
@grid(layout=DENSE)
def test_threaded(provider, case):
    shape = (3, 37, 127, 131)
    for reduction in ("max", "avg"):
        check(provider, reduction, shape, OVERLAP, **case)
    for size in (1, (17, 19)):
        check_adaptive(provider, shape, size, **case)


@pytest.mark.huge
@grid(layout=DENSE)
def test_more_than_2_31_elements(provider, case):
    x = Operands(provider).huge((129, 64, 512, 512), Q, case["layout"])
    last = dequantize(x.with_data(x.data[-2:]))
    assert_exact(qops.pool2d(x, "max", 2, out=Q)[-2:], F.max_pool2d(last, 2), Q)
    averages = qops.adaptive_avg_pool2d(x, 128, out=Q)
    assert_within_step(averages[-2:], F.adaptive_avg_pool2d(last, 128), Q)


shapes = st.tuples(st.integers(1, 2), st.integers(1, 20), st.integers(4, 9), st.integers(4, 40))
pairs = st.tuples(st.integers(1, 4), st.integers(1, 4))


@st.composite
def windows(draw):
    size = draw(pairs)
    padding = [draw(st.integers(0, side // 2)) for side in size]
    ceil_mode = draw(st.booleans())
    return {"kernel_size": size, "stride": draw(pairs), "padding": padding, "ceil_mode": ceil_mode}


@given(
    reduction=st.sampled_from(POOL_REDUCTIONS),
    shape=shapes,
    window=windows(),
    layout=cases.layouts,
    quantization=cases.quantizations,
)
@pytest.mark.sampled
def test_any_case(provider, reduction, shape, window, layout, quantization):
    check(provider, reduction, shape, window, layout, quantization)


@given(shape=shapes, size=pairs, layout=cases.layouts, quantization=cases.quantizations)
def test_any_adaptive_case(provider, shape, size, layout, quantization):
    check_adaptive(provider, shape, size, layout, quantization)


@pytest.mark.compiled
def test_opcheck(device):
    make = Operands(device)
    q, out = make.quantization("tensors")
    x = make.operand((2, 3, 7, 9), q, "channels_last")
    cases.opcheck(POOL2D, x, "max", [3, 2], [2, 2], [1, 0], [1, 2], True, out, None)
    cases.opcheck(ADAPTIVE_AVG_POOL2D, x, [2, 3], out, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "min"}, "reduction must be"),
        ({"kernel_size": 0}, "kernel_size must be"),
        ({"kernel_size": 6}, "smaller than kernel_size"),
        ({"stride": 0}, "stride must be"),
        ({"padding": 2}, "padding must be at most half"),
        ({"padding": -1}, "padding must be"),
        ({"dilation": 0}, "dilation must be"),
        ({"reduction": "avg", "dilation": 2}, "dilation must be 1"),
    ],
)
def test_errors(options, message):
    x = Operands("cpu").operand((1, 2, 5, 5), Q)
    with pytest.raises(ValueError, match=message):
        qops.pool2d(x, **{"reduction": "max", "kernel_size": 3, **options}, out=Q)


@pytest.mark.parametrize("size", [-1, (2,), (2, 2, 2)])
def test_adaptive_errors(size):
    with pytest.raises(ValueError, match="size must be"):
        qops.adaptive_avg_pool2d(Operands("cpu").operand((1, 2, 5, 5), Q), size, out=Q)


def test_padding_is_below_every_code(provider):
    q = QParams(1.0)
    codes = torch.full((1, 2, 2, 4), -100, dtype=q.dtype, device=provider).permute(0, 3, 1, 2)
    assert torch.equal(qops.pool2d(qops.QTensor(codes, q), "max", 3, 1, 1, out=q), codes)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("stride", [1, 3, 7, 18, 21, 40])
def test_a_max_window_larger_than_the_image(device, stride, ceil_mode):
    for size, padding in [(40, 20), (41, 20), (39, 18)]:
        window = {"kernel_size": size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        check(device, "max", (1, 2, 4, 5), window)


@pytest.mark.parametrize("stride", [1, 2**19, 2**20 - 1])
def test_the_largest_max_window_costs_no_more_than_the_image(device, stride, monkeypatch):
    kernels, seen = triton_kernels(), []
    pool2d = kernels.pool2d
    monkeypatch.setattr(kernels, "pool2d", lambda *a: (seen.append(a[2]), pool2d(*a)))
    x = Operands(device).operand((1, 16, 4, 4), Q, "channels_last")
    result = qops.pool2d(x, "max", 2**20 - 1, stride, 2**19 - 1, ceil_mode=True, out=Q)
    assert torch.equal(result[..., 0, 0], x.data.amax((2, 3)))
    # The native kernel would take hours over the whole window.
    assert not uses_triton(device) or max(*seen[0].size, *seen[0].padding) <= 16
