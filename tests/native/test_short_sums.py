"""Without VNNI, small codes are summed in 16 bits. No code and no weight may overflow them."""

import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, QParams, QTensor
from tests.ops.cases import DENSE, INT8, UINT8, grid, lay_out, sweep

pytestmark = pytest.mark.native

# The largest code that fills a sum of four steps, of two and of one, exactly to its limit.
LEVELS = [32, 64, 128]

# Input channels, output channels, kernel size and options.
LAYERS = {
    "wide": (48, 150, 1, {}),
    "narrow": (32, 20, 1, {}),
    "three_vectors": (24, 40, 1, {}),
    "odd_lanes": (20, 64, 1, {}),
    "window": (16, 32, 3, {"padding": 1, "stride": 2}),
    "gaps": (32, 48, 1, {"stride": 2}),
    "dilated": (16, 16, 2, {"dilation": 9, "padding": (2, 0)}),
    "grouped": (32, 160, 2, {"groups": 2}),
}


def codes(shape, level, dtype, zero_point=0):
    """At `level` or just below it, with a few that are one more and a few of any size."""
    values = level - (torch.rand(shape) < 0.02).int() + (torch.rand(shape) < 0.001).int()
    values = torch.where(torch.rand(shape) < 0.0005, torch.randint(256, shape), values)
    # A sample is likely to miss these, and each of them is too large even on its own.
    values[-1, ..., -1, -1] = values[0, ..., 0, 0] = 255
    shift = 128 if dtype == INT8 else 0
    return QTensor((values - shift).to(dtype), QParams(1.0, zero_point - shift, dtype))


def weights(shape):
    """Two channels in three hold one extreme throughout."""
    values = torch.randint(-128, 128, shape, dtype=INT8)
    values[0::3], values[1::3] = -128, 127
    return QTensor(values, QParams(1.0))


def real(operand):
    return operand.data.double() - operand.qparams.zero_point


@sweep(layer=LAYERS, level=LEVELS, layout=DENSE, dtype=[INT8, UINT8], zero_point=[0, 9, 200])
def test_convolution_is_exact(provider, case):
    inputs, outputs, kernel, options = LAYERS[case["layer"]]
    x = codes((2, inputs, 37, 45), case["level"], case["dtype"], case["zero_point"])
    x = x.with_data(lay_out(x.data, case["layout"]))
    weight = weights((outputs, inputs // options.get("groups", 1), kernel, kernel))
    result = qops.conv2d(x, weight, **options, out=FLOAT)
    assert torch.equal(result.double(), F.conv2d(real(x), real(weight), **options))


@pytest.mark.usefixtures("three_threads")
@grid(level=LEVELS, shared=[True, False])
def test_threaded_gemm_is_exact(provider, case):
    x = codes((3, 301, 208), case["level"], UINT8)
    weight = weights((200, 208))
    if not case["shared"]:
        weight = weight.with_data(torch.stack([weight.data.roll(i, 0) for i in range(3)]))
    assert torch.equal(qops.gemm(x, weight, out=FLOAT).double(), real(x) @ real(weight).mT)
