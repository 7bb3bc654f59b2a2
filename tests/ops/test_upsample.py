import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import qops
from qops import FLOAT, QParams, QTensor, Resize
from qops.ops.upsample import UPSAMPLE, resampling_of
from tests.contract import apply_epilogue, assert_exact, assert_within_step, dequantize
from tests.ops import cases
from tests.ops.cases import DENSE, EPILOGUES, FORMATS, LAYOUTS, QUANTIZATIONS, Operands, grid, sweep

pytestmark = pytest.mark.oldest

NEAREST = ("nearest", "nearest-exact")
MODES = (*NEAREST, "bilinear", "bilinear-aligned", "bicubic", "bicubic-aligned")
Q = QParams(0.1, 3)


def resize_of(mode, target):
    """`target` is a size if it holds integers, and scale factors if it holds floats."""
    target = {"size" if isinstance(target[0], int) else "scale_factors": target}
    return Resize(mode.removesuffix("-aligned"), align_corners=mode.endswith("-aligned"), **target)


def check(
    device,
    shape,
    mode,
    target=(2.0, 2.0),
    layout="contiguous",
    quantization="same",
    epilogue="none",
    form=None,
):
    make, resize = Operands(device), resize_of(mode, target)
    q, out = make.quantization(quantization)
    x = make.operand(shape, q, layout)
    values = cases.interpolate(dequantize(x), resize)
    epilogue = make.epilogue(epilogue, values, shape[1])
    result = qops.upsample(x, resize, epilogue=epilogue, out=out, memory_format=form)
    if mode in NEAREST and epilogue.is_identity:
        assert_exact(result, values, out, form)
    else:
        assert_within_step(result, apply_epilogue(values, epilogue), out, form)


@pytest.mark.parametrize("mode", MODES)
@sweep(
    shape=[(2, 3, 5, 7), (1, 16, 4, 16)],
    target=[(2.0, 2.0), (3.0, 4.0), (1.0, 1.0), (1.7, 2.3), (0.5, 0.4), (9, 5), (1, 1)],
    layout=LAYOUTS,
    quantization=QUANTIZATIONS,
    form=FORMATS,
)
def test_matches_eager(provider, mode, case):
    check(provider, mode=mode, **case)


@grid(
    mode=["nearest", "bilinear"],
    target=[(2.0, 2.0), (3.0, 3.0), (4.0, 4.0), (8.0, 8.0)],
    layout=DENSE,
    quantization=["same", "rescaled"],
)
def test_aligned(provider, case):
    check(provider, (1, 2, 2, 64) if case["layout"] == "contiguous" else (1, 64, 2, 2), **case)


@sweep(
    shape=[(1, 2, 3, width) for width in (1, 2, 15, 16, 17, 31, 32, 33, 63, 65, 129, 513)],
    mode=MODES,
    target=[(2.0, 2.0), (1.0, 3.0), (2.0, 4.0), (1.0, 8.0), (1.5, 1.5), (2, 64)],
    quantization=["same", "to_int8", "float"],
)
def test_row_tails(provider, case):
    check(provider, **case)


@sweep(
    shape=[(1, c, 2, 11) for c in (1, 2, 3, 4, 8, 15, 17, 21, 31, 32, 33, 63, 65, 129)],
    mode=MODES,
    target=[(2.0, 2.0), (3.0, 3.0), (4.0, 4.0), (1.5, 0.7)],
    quantization=["same", "to_int8", "float"],
    form=[None, torch.contiguous_format],
)
def test_channel_tails(provider, case):
    check(provider, layout="channels_last", **case)


@sweep(
    epilogue=EPILOGUES,
    mode=["nearest", "bilinear"],
    layout=DENSE,
    shape=[(2, 5, 3, 9), (1, 32, 2, 16)],
    quantization=["rescaled", "float"],
)
def test_epilogues(provider, case):
    check(provider, **case)


@sweep(mode=MODES, layout=LAYOUTS, quantization=[(FLOAT, QParams(0.02, 5)), (FLOAT, FLOAT)])
def test_float_input(provider, case):
    check(provider, (2, 5, 3, 19), **case)


@pytest.mark.parametrize(
    ("shape", "target"),
    [
        # Fractional factors, and factors that are not the ratio of the sizes they give.
        ((1, 1, 3, 4), (1.3, 1.5)),
        ((1, 1, 4, 2), (2.05, 3.15)),
        ((1, 1, 1, 3), (1.0, 1.5)),
        ((1, 1, 1, 3), (1, 4)),
        # Exact integer arithmetic picks other pixels than fp32 does.
        ((1, 1, 2, 2), (82, 41)),
        ((1, 1, 2, 2), (41, 82)),
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_reads_the_pixels_that_eager_reads(provider, shape, target, mode):
    check(provider, shape, mode, target)


@sweep(
    shape=[(1, 1, 4, 4), (1, 5, 4, 4), (1, 3, 4, 70), (1, 5, 4, 70), (1, 5, 1, 1)],
    target=[(1.2, 1.2), (2.2, 2.2), (1.2, 2.0), (2.2, 1.5), (1.2, 3.0)],
    mode=MODES,
    layout=[*DENSE, "cropped_channels_last"],
)
def test_factors_that_round_to_a_whole_ratio(provider, case):
    check(provider, **case)


@pytest.mark.parametrize(
    ("mode", "codes", "expected"),
    [
        ("nearest", [0, 1, 2], [0, 0, 1, 2]),
        ("nearest-exact", [0, 1, 2], [0, 1, 1, 2]),
        ("bilinear-aligned", [0, 120], [0, 40, 80, 120]),
        ("bilinear", [0, 120], [0, 30, 90, 120]),
    ],
)
def test_known_rows(provider, mode, codes, expected):
    q = QParams(1.0)
    x = QTensor(torch.tensor([[[codes]]], dtype=q.dtype, device=provider), q)
    assert qops.upsample(x, resize_of(mode, (1, 4)), out=q).flatten().tolist() == expected


def test_scale_factor_is_not_the_size_it_gives(provider):
    q = QParams(1.0)
    x = QTensor(torch.tensor([[[[0, 48, 96]]]], dtype=q.dtype, device=provider), q)
    by_factor, by_size = (
        qops.upsample(x, resize_of("bilinear", target), out=q).flatten().tolist()
        for target in ((1.0, 1.5), (1, 4))
    )
    assert by_factor == [0, 24, 56, 88]
    assert by_size == [0, 30, 66, 96]


@grid(layout=DENSE, scales=[(0.1, 0.2), (0.3, 0.6)])
def test_requantization_ties(provider, case):
    q, out = QParams(case["scales"][0]), QParams(case["scales"][1], 1)
    x = Operands(provider).every_code((1, 16, 1, 16), q, case["layout"])
    result = qops.upsample(x, resize_of("nearest", (2.0, 2.0)), out=out)
    assert_exact(result, F.interpolate(dequantize(x), scale_factor=2), out)


@grid(mode=MODES[1:3], target=[(2.0, 2.0), (1.7, 1.3)], layout=DENSE)
def test_result_with_a_much_finer_scale(provider, case):
    """Fixed-point weights that suit equal scales are too coarse here."""
    check(provider, (1, 16, 6, 32), quantization=(QParams(0.02), QParams(0.0005)), **case)


@grid(mode=MODES[1:3], shape=[(0, 3, 4, 5), (2, 0, 4, 5)])
def test_empty(provider, case):
    x = Operands(provider).operand(case["shape"], Q)
    result = qops.upsample(x, resize_of(case["mode"], (2.0, 3.0)), out=Q)
    assert result.shape == (*case["shape"][:2], 8, 15)


@pytest.mark.native
@pytest.mark.usefixtures("three_threads")
@grid(mode=["nearest", "bilinear"], target=[(2.0, 2.0), (1.7, 2.3)], layout=DENSE)
def test_threaded(provider, case):
    check(provider, (2, 19, 61, 131), quantization="rescaled", **case)


@pytest.mark.huge
@grid(mode=["nearest", "bilinear"], layout=DENSE)
def test_more_than_2_31_elements(provider, case):
    x = Operands(provider).huge((129, 64, 256, 256), Q, case["layout"])
    resize = resize_of(case["mode"], (2.0, 2.0))
    result = qops.upsample(x, resize, out=Q)
    assert result.numel() > 2**31
    compare = assert_exact if case["mode"] == "nearest" else assert_within_step
    for image in (slice(0, 1), slice(127, 129)):
        compare(result[image], cases.interpolate(dequantize(x.with_data(x.data[image])), resize), Q)


factors = st.sampled_from([1.0, 2.0, 3.0, 4.0]) | st.floats(0.3, 4.0)


@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 20), st.integers(1, 6), st.integers(1, 40)),
    mode=st.sampled_from(MODES),
    target=st.tuples(factors, factors) | st.tuples(st.integers(1, 12), st.integers(1, 100)),
    layout=cases.layouts,
    quantization=cases.quantizations,
    epilogue=cases.epilogues,
    form=cases.formats,
)
@pytest.mark.sampled
def test_any_case(provider, shape, mode, target, layout, quantization, epilogue, form):
    assume(shape[2] * target[0] >= 1 and shape[3] * target[1] >= 1)
    check(provider, shape, mode, target, layout, quantization, epilogue, form)


@grid(target=[(2.0, 1.5), (7, 9)])
@pytest.mark.compiled
def test_opcheck(device, case):
    make = Operands(device)
    q, out = make.quantization("tensors")
    x, resize = make.operand((2, 3, 4, 6), q, "channels_last"), resize_of("bilinear", **case)
    epilogue = make.epilogue("add_broadcast_prelu", cases.interpolate(dequantize(x), resize), 3)
    cases.opcheck(UPSAMPLE, x, resize, epilogue, out, None)


@pytest.mark.parametrize(
    ("shape", "resize", "message"),
    [
        ((3, 4, 4), Resize("nearest", (8, 8)), "x must have 4 dimensions"),
        ((1, 3, 0, 4), Resize("nearest", (8, 8)), "x must have a height"),
        ((1, 3, 4, 4), Resize("area", (8, 8)), "mode must be"),
        ((1, 3, 4, 4), Resize("nearest"), "size and scale_factors"),
        ((1, 3, 4, 4), Resize("nearest", (8, 8), (2.0, 2.0)), "size and scale_factors"),
        ((1, 3, 4, 4), Resize("nearest", (8, 8), align_corners=True), "align_corners"),
        ((1, 3, 4, 4), Resize("nearest", (8, 0)), "size must give"),
        ((1, 3, 4, 4), Resize("nearest", (8,)), "size must give"),
        ((1, 3, 4, 4), Resize("nearest", None, (0.1, 1.0)), "scale_factors must give"),
        ((1, 3, 4, 4), Resize("nearest", None, (-2.0, 2.0)), "scale_factors must be"),
        ((1, 3, 4, 4), Resize("nearest", None, (torch.nan, 2.0)), "scale_factors must be"),
        ((1, 3, 4, 4), Resize("nearest", None, (2.0,)), "scale_factors must be"),
    ],
)
def test_errors(shape, resize, message):
    with pytest.raises(ValueError, match=message):
        qops.upsample(Operands("cpu").operand(shape, Q), resize, out=Q)


@grid(layout=DENSE, quantization=["rescaled", "narrow"], target=[(5, 3), (2, 9)])
def test_bilinear_skips_the_rows_between(provider, case):
    check(provider, (1, 4, 23, 5), "bilinear", **case)


@pytest.mark.parametrize(
    ("mode", "factors", "steps"),
    [
        ("nearest", (1.2, 2.0), (1, 0.5)),
        ("nearest-exact", (2.0, 1.2), (0.5, 1)),
        ("nearest", (2.2, 2.0), (1 / 2.2, 0.5)),
        ("bilinear", (1.2, 2.0), (1 / 1.2, 0.5)),
        ("bilinear", (1.2, 1.2), (1, 1)),
    ],
)
def test_where_cuda_ignores_a_factor(mode, factors, steps):
    """As ATen's UpSampleNearest2d.cu and UpSampleBilinear2d.cu do."""
    x = torch.empty(1, 1, 4, 4, device="meta")
    out = torch.empty(1, 1, *(int(4 * factor) for factor in factors), device="meta")
    assert resampling_of(Resize(mode, None, factors), x, out).steps == pytest.approx(steps)


@pytest.mark.native
@pytest.mark.parametrize("given", [{"scale_factors": 2.0}, {"scale_factors": 2}, {"size": 6}])
def test_one_number_stands_for_both_axes(given):
    x, resize = torch.randn(1, 2, 3, 3), qops.Resize("nearest", **given)
    expected = x.repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert torch.equal(qops.upsample(qops.QTensor(x), resize, out=qops.FLOAT), expected)
    assert torch.equal(qops.cat([qops.QTensor(x)], resizes=[resize], out=qops.FLOAT), expected)


@pytest.mark.native
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_few_columns_that_are_spread_over_several_strips(provider, mode):
    check(provider, (1, 2, 2, 3), mode, (3, 40_001))
