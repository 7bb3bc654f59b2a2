import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import qops
from qops import QParams, QTensor
from qops.ops.shuffle import PIXEL_SHUFFLE, PIXEL_UNSHUFFLE
from tests.contract import assert_exact, dequantize
from tests.ops import cases
from tests.ops.cases import DENSE, FORMATS, LAYOUTS, QUANTIZATIONS, Operands, grid, sweep

pytestmark = pytest.mark.oldest

OPS = ("pixel_shuffle", "pixel_unshuffle")
Q = QParams(0.1, 3)


def input_shape(op, shape, factor):
    """`shape` gives the channels of the large image and the size of the small one."""
    *batch, channels, height, width = shape
    if op == "pixel_shuffle":
        return *batch, channels * factor**2, height, width
    return *batch, channels, height * factor, width * factor


def check(device, op, shape, factor=2, layout="contiguous", quantization="same", form=None):
    make = Operands(device)
    q, out = make.quantization(quantization)
    x = make.operand(input_shape(op, shape, factor), q, layout)
    result = getattr(qops, op)(x, factor, out=out, memory_format=form)
    assert_exact(result, getattr(F, op)(dequantize(x), factor), out, form)


@pytest.mark.parametrize("op", OPS)
@sweep(
    shape=[(2, 3, 3, 7), (1, 16, 2, 16), (2, 1, 1, 1)],
    factor=[1, 2, 3, 4, 5, 8],
    layout=LAYOUTS,
    quantization=QUANTIZATIONS,
    form=FORMATS,
)
def test_matches_eager(provider, op, case):
    check(provider, op, **case)


@grid(op=OPS, factor=[2, 3, 4], layout=DENSE, quantization=["same", "rescaled"])
def test_aligned(provider, case):
    check(provider, shape=(1, 16, 2, 64), **case)


@pytest.mark.parametrize("op", OPS)
@sweep(
    shape=[(1, 2, 2, width) for width in (15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 1025)],
    factor=[2, 3, 4],
    quantization=["same", "to_int8", "float"],
)
def test_row_tails(provider, op, case):
    check(provider, op, **case)


@pytest.mark.parametrize("op", OPS)
@sweep(
    shape=[(1, c, 1, 23) for c in (1, 2, 3, 4, 8, 15, 17, 31, 32, 33, 63, 64, 65, 129)],
    factor=[2, 3, 4],
    quantization=["same", "to_int8", "float"],
    form=[None, torch.contiguous_format],
)
def test_channel_tails(provider, op, case):
    check(provider, op, layout="channels_last", **case)


@grid(
    op=OPS, shape=[(2, 3, 5), (2, 3, 2, 3, 5), (2, 1, 2, 1, 2, 3)], layout=["contiguous", "cropped"]
)
def test_ranks(provider, case):
    check(provider, quantization="rescaled", **case)


@grid(op=OPS, shape=[(0, 2, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0), (2, 0, 2, 3, 4)])
def test_empty(provider, case):
    op, shape = case["op"], case["shape"]
    x = Operands(provider).operand(input_shape(op, shape, 2), Q)
    other = OPS[1 - OPS.index(op)]
    assert getattr(qops, op)(x, 2, out=Q).shape == input_shape(other, shape, 2)


@grid(layout=DENSE, scales=[(0.1, 0.2), (0.3, 0.6), (0.05, 0.3), (0.7, 0.2)])
def test_requantization_ties(provider, case):
    q, out = QParams(case["scales"][0]), QParams(case["scales"][1], 1)
    x = Operands(provider).every_code((1, 16, 2, 32), q, case["layout"])
    assert_exact(qops.pixel_shuffle(x, 2, out=out), F.pixel_shuffle(dequantize(x), 2), out)


@pytest.mark.native
@pytest.mark.usefixtures("three_threads")
@grid(op=OPS, layout=DENSE, quantization=["same", "rescaled"])
def test_threaded(provider, case):
    check(provider, shape=(2, 19, 61, 131), **case)


@pytest.mark.huge
@grid(op=OPS, layout=DENSE)
def test_more_than_2_31_elements(provider, case):
    op = case["op"]
    x = Operands(provider).huge(input_shape(op, (129, 64, 256, 256), 2), Q, case["layout"])
    result = getattr(qops, op)(x, 2, out=Q)
    assert result.numel() > 2**31
    for image in (0, 64, 127, 128):
        assert torch.equal(result[image], getattr(F, op)(x.data[image], 2))


@given(
    op=st.sampled_from(OPS),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 20), st.integers(1, 4), st.integers(1, 70)),
    factor=st.integers(1, 4),
    layout=cases.layouts,
    quantization=cases.quantizations,
    form=cases.formats,
)
@pytest.mark.sampled
def test_any_case(provider, op, shape, factor, layout, quantization, form):
    check(provider, op, shape, factor, layout, quantization, form)


@pytest.mark.parametrize("op", [PIXEL_SHUFFLE, PIXEL_UNSHUFFLE], ids=OPS)
@pytest.mark.compiled
def test_opcheck(device, op):
    make = Operands(device)
    q, out = make.quantization("tensors")
    cases.opcheck(op, make.operand((2, 8, 4, 6), q, "channels_last"), 2, out, None)


@pytest.mark.parametrize(
    ("op", "shape", "factor", "message"),
    [
        ("pixel_shuffle", (1, 6, 2, 2), 2, "factor 2 squared"),
        ("pixel_shuffle", (1, 4, 2, 2), 0, "factor must"),
        ("pixel_shuffle", (1, 4, 2, 2), -2, "factor must"),
        ("pixel_shuffle", (1, 0, 2, 2), 2**32, "factor must"),
        ("pixel_shuffle", (4, 4), 2, "x must have at least 3"),
        ("pixel_unshuffle", (1, 1, 4, 5), 2, "factor 2 must divide"),
        ("pixel_unshuffle", (1, 1, 5, 4), 2, "factor 2 must divide"),
    ],
)
def test_errors(op, shape, factor, message):
    with pytest.raises(ValueError, match=message):
        getattr(qops, op)(Operands("cpu").operand(shape, Q), factor, out=Q)


def test_float_input_is_refused():
    with pytest.raises(TypeError, match="x must be int8, uint8 or int16"):
        qops.pixel_shuffle(QTensor(torch.ones(1, 4, 2, 2)), 2, out=Q)
