import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qops
from qops import FLOAT, Epilogue, QParams, QTensor
from qops.ops.pointwise import POINTWISE
from qops.spec.activations import ACTIVATION_NAMES
from tests.contract import apply_epilogue, assert_exact, assert_within_step, dequantize
from tests.ops import cases
from tests.ops.cases import (
    DENSE,
    EPILOGUES,
    FORMATS,
    LAYOUTS,
    QUANTIZATIONS,
    UINT8,
    Operands,
    grid,
    sweep,
)

pytestmark = pytest.mark.oldest

Q = QParams(0.1, 3)
FROM_FLOAT = [(FLOAT, out) for _, out in QUANTIZATIONS.values()]


def check(
    device, shape, layout="contiguous", quantization="rescaled", epilogue="none", form=None, by=None
):
    """`by` is the shape of a factor."""
    make = Operands(device)
    q, out = make.quantization(quantization)
    x = make.operand(shape, q, layout)
    factor = None if by is None else make.operand(by, QParams(0.008, 90, UINT8), layout)
    values = dequantize(x) if factor is None else dequantize(x) * dequantize(factor)
    epilogue = make.epilogue(epilogue, values, values.shape[1] if values.dim() > 1 else 1)
    result = qops.pointwise(x, factor, epilogue=epilogue, out=out, memory_format=form)
    if factor is None and epilogue.is_identity:
        assert_exact(result, values * 1, out, form)
    else:
        assert_within_step(result, apply_epilogue(values, epilogue), out, form)


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 32, 4, 16)], ids=cases.label)
@sweep(quantization=[*QUANTIZATIONS, *FROM_FLOAT], layout=LAYOUTS, form=FORMATS)
def test_quantize_dequantize_and_requantize(provider, shape, case):
    check(provider, shape, **case)


@sweep(
    shape=[(n,) for n in (1, 7, 15, 16, 17, 31, 33, 63, 64, 65, 255, 1023, 1025, 4096, 4099)],
    quantization=["same", "to_int8", "float", FROM_FLOAT[0]],
    epilogue=["none", "add_relu"],
)
def test_tails(provider, case):
    check(provider, **case)


@sweep(
    shape=[(2, c, 3, w) for c in (1, 2, 3, 4, 17, 64) for w in (21, 64)],
    quantization=["same", "float", FROM_FLOAT[1]],
)
@pytest.mark.parametrize("layout", DENSE)
def test_layout_changes(provider, layout, case):
    check(provider, layout=layout, form=FORMATS[2 - DENSE.index(layout)], **case)


@sweep(
    epilogue=EPILOGUES,
    shape=[(2, 5, 3, 9), (1, 32, 2, 16)],
    layout=DENSE,
    quantization=["rescaled", "float", FROM_FLOAT[0]],
)
def test_epilogues(provider, case):
    check(provider, **case)


@grid(activation=[name for name in ACTIVATION_NAMES if name != "prelu"], scale=[0.05, 1e4])
def test_activations_on_every_code(provider, case):
    x = Operands(provider).every_code((256,), QParams(case["scale"]))
    epilogue, out = Epilogue(case["activation"], alpha=0.1, beta=0.9), QParams(0.005, -60)
    values = apply_epilogue(dequantize(x), epilogue)
    assert_within_step(qops.pointwise(x, epilogue=epilogue, out=out), values, out)


@sweep(
    by=[(2, 16, 3, 5), (2, 16, 1, 1), (1, 1, 3, 5), (5,), ()],
    layout=[*DENSE, "strided"],
    quantization=["rescaled", "float", "tensors", FROM_FLOAT[0]],
    epilogue=["none", "add_relu", "prelu"],
)
def test_multiply(provider, case):
    check(provider, (2, 16, 3, 5), **case)


@grid(shapes=[((2, 16, 1, 1), (2, 16, 3, 5)), ((3, 1), (1, 4)), ((), (2, 3))], layout=DENSE)
def test_x_broadcasts_too(provider, case):
    check(provider, case["shapes"][0], case["layout"], by=case["shapes"][1])


@sweep(
    shape=[(), (5,), (4, 5), (2, 3, 5), (2, 3, 2, 3, 2), (2, 3, 1, 2, 2, 3)],
    layout=["contiguous", "channels_last", "cropped"],
    epilogue=["none", "add_broadcast_prelu"],
)
def test_ranks(provider, case):
    check(provider, **case)


@grid(shape=[(0,), (2, 0, 3), (0, 3, 4, 5)], epilogue=["none", "add"])
def test_empty(provider, case):
    check(provider, **case)


@grid(scales=[(0.1, 0.2), (0.3, 0.6), (0.05, 0.3), (0.7, 0.2), (1.0, 1e-9), (1e-9, 1.0)])
def test_requantization_ties(provider, case):
    x = Operands(provider).every_code((256,), QParams(case["scales"][0]))
    out = QParams(case["scales"][1], 1)
    assert_exact(qops.pointwise(x, out=out), dequantize(x), out)


@grid(out=[QParams(0.1, 3), QParams(0.25, 130, UINT8), QParams(0.1, 30, UINT8, 10, 50)])
def test_quantize_ties_and_infinities(provider, case):
    out = case["out"]
    halves = torch.arange(-300, 300, device=provider) * (out.scale / 2)
    extremes = torch.tensor([torch.inf, 3e38, 1e10, 2**22, 1e-42, 0.0], device=provider)
    values = torch.cat([halves, halves.nextafter(halves + 1), extremes, -extremes])
    assert_exact(qops.pointwise(QTensor(values), out=out), values, out)


@grid(out=[QParams(0.1, 3), QParams(0.1, 30, UINT8, 10, 50)], length=[1, 64, 67])
def test_nan_gives_code_zero(provider, case):
    values = torch.full((case["length"],), torch.nan, device=provider)
    assert qops.pointwise(QTensor(values), out=case["out"]).unique().tolist() == [0]


def test_a_result_never_aliases_its_input(provider):
    x = Operands(provider).operand((4, 4), Q)
    assert qops.pointwise(x, out=Q).data_ptr() != x.data.data_ptr()


@pytest.mark.native
@pytest.mark.usefixtures("three_threads")
@sweep(
    layout=[*DENSE, "cropped"],
    form=FORMATS,
    epilogue=["none", "add_broadcast_prelu"],
    quantization=["rescaled", FROM_FLOAT[0]],
)
def test_threaded(provider, case):
    check(provider, (2, 19, 127, 131), **case)


@pytest.mark.huge
@grid(form=[None, torch.channels_last])
def test_more_than_2_31_elements(provider, case):
    x, out = Operands(provider).huge((129, 64, 512, 512), Q), QParams(0.2, 5)
    result = qops.pointwise(x, out=out, memory_format=case["form"])
    assert result.numel() > 2**31
    for image in (slice(0, 1), slice(127, 129)):
        assert_exact(result[image], dequantize(x.with_data(x.data[image])), out, case["form"])


@given(
    shape=st.lists(st.integers(1, 9), max_size=5),
    kept=st.none() | st.lists(st.booleans(), min_size=5, max_size=5),
    layout=cases.layouts,
    quantization=cases.quantizations | st.tuples(st.just(FLOAT), cases.results),
    epilogue=cases.epilogues,
)
@pytest.mark.sampled
def test_any_case(provider, shape, kept, layout, quantization, epilogue):
    by = kept and [size if keep else 1 for size, keep in zip(shape, kept, strict=False)]
    check(provider, shape, layout, quantization, epilogue, by=by)


@grid(form=[None, torch.contiguous_format])
@pytest.mark.compiled
def test_opcheck(device, case):
    make = Operands(device)
    q, out = make.quantization("tensors")
    x, factor = make.operand((2, 3, 4, 6), q, "channels_last"), make.operand((2, 3, 1, 1), Q)
    epilogue = make.epilogue("add_broadcast_prelu", x.data, 3)
    cases.opcheck(POINTWISE, x, factor, epilogue, out, case["form"])


def test_operands_must_broadcast():
    x, other = QTensor(torch.ones(2, 3)), QTensor(torch.ones(4))
    with pytest.raises(ValueError, match="factor of shape"):
        qops.pointwise(x, other, out=Q)
    with pytest.raises(ValueError, match="residual of shape"):
        qops.pointwise(x, epilogue=Epilogue(residual=other), out=Q)


@pytest.mark.parametrize("scales", [(0.125, 0.125), (0.25, 0.03125)])
def test_sum_of_binary_scales_rounds_ties_to_even(provider, scales):
    codes = torch.arange(-128, 128, dtype=torch.int8, device=provider)
    grids = torch.meshgrid(codes, codes[::17], indexing="ij")
    x, y = (QTensor(t.contiguous(), QParams(s, 6)) for t, s in zip(grids, scales, strict=True))
    out = QParams(0.25, 20)
    result = qops.pointwise(x, epilogue=Epilogue(residual=y), out=out)
    assert_exact(result, dequantize(x) + dequantize(y), out)
