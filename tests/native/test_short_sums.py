"""Without VNNI, small codes are summed in 16 bits. No code and no weight may overflow them."""

import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, QParams, QTensor
from tests.ops.cases import DENSE, INT8, UINT8, grid, lay_out, sweep
from tests.programs import with_kernel

pytestmark = pytest.mark.native

# The largest code that fills a sum of four steps, of two and of one, exactly to its limit. Centred
# codes may stray half as far, and seven-bit weights double both.
LEVELS = [32, 64, 128]
KERNELS = ["short_sums", "centred_sums"]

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


@pytest.fixture(autouse=True)
def _has_short_sums(isa):
    if isa not in ("avx2", "avx512"):
        pytest.skip("its own multiply-add is exact")


def codes(shape, level, dtype, zero_point=0, kernel="short_sums", bits=8):
    """At `level` or just below it, with a few that are one more and a few of any size."""
    is_centred = kernel == "centred_sums"
    level = level * (9 - bits) // (1 + is_centred)
    values = level - (torch.rand(shape) < 0.02).int() + (torch.rand(shape) < 0.001).int()
    if is_centred:  # One sign for all the channels of a pixel.
        pixels = (shape[0], 1, *shape[2:]) if len(shape) == 4 else (*shape[:-1], 1)
        values = 128 + values * (2 * torch.randint(2, pixels) - 1)
    values = torch.where(torch.rand(shape) < 0.0005, torch.randint(256, shape), values)
    # A sample is likely to miss these, and each of them is too large even on its own.
    values[-1, ..., -1, -1], values[0, ..., 0, 0], values[0, ..., 0, 1] = 255, 255, 0
    shift = 128 if dtype == INT8 else 0
    values = (values.clamp(0, 255) - shift).to(dtype)
    return QTensor(values, QParams(1.0, zero_point - shift, dtype))


def weights(shape, bits=8):
    """Two channels in three hold one extreme throughout."""
    half = 2 ** (bits - 1)
    values = torch.randint(-half, half, shape, dtype=INT8)
    values[0::3], values[1::3] = -half, half - 1
    return QTensor(values, QParams(1.0))


def real(operand):
    return operand.data.double() - operand.qparams.zero_point


def kernel_of_gemm(x, weight):
    result, kernel = with_kernel(lambda: qops.gemm(x, weight, out=FLOAT))
    assert torch.equal(result.double(), real(x) @ real(weight).mT)
    return kernel


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("bits", [8, 7])
@sweep(layer=LAYERS, level=LEVELS, layout=DENSE, dtype=[INT8, UINT8], zero_point=[0, 9, 200])
def test_convolution_is_exact(force, case, kernel, bits):
    force(kernel)
    inputs, outputs, size, options = LAYERS[case["layer"]]
    x = codes((2, inputs, 37, 45), case["level"], case["dtype"], case["zero_point"], kernel, bits)
    x = x.with_data(lay_out(x.data, case["layout"]))
    weight = weights((outputs, inputs // options.get("groups", 1), size, size), bits)
    result, taken = with_kernel(lambda: qops.conv2d(x, weight, **options, out=FLOAT))
    assert taken == kernel
    assert torch.equal(result.double(), F.conv2d(real(x), real(weight), **options))


@pytest.mark.usefixtures("three_threads")
@grid(level=LEVELS, shared=[True, False], kernel=KERNELS)
def test_threaded_gemm_is_exact(force, case):
    force(case["kernel"])
    x = codes((3, 301, 208), case["level"], UINT8, kernel=case["kernel"])
    weight = weights((200, 208))
    if not case["shared"]:
        weight = weight.with_data(torch.stack([weight.data.roll(i, 0) for i in range(3)]))
    assert kernel_of_gemm(x, weight) == case["kernel"]


@pytest.mark.parametrize(
    ("low", "high", "bits", "kernel"),
    [
        (0, 30, 8, "short_sums"),
        (100, 156, 8, "centred_sums"),
        (0, 256, 8, "tiles"),
        (0, 256, 7, "short_sums"),
    ],
)
def test_the_codes_pick_the_kernel(low, high, bits, kernel):
    x = QTensor(torch.randint(low, high, (100, 256), dtype=UINT8), QParams(1.0, low, UINT8))
    assert kernel_of_gemm(x, weights((128, 256), bits)) == kernel


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("stray", [64, -65, -128])
def test_one_weight_beyond_seven_bits_is_seen(force, kernel, stray):
    force(kernel)
    x, weight = codes((1, 60, 64), 32, UINT8, kernel=kernel, bits=7), weights((49, 64), 7)
    assert kernel_of_gemm(x, weight) == kernel
    weight.data[-1, -1] = stray
    assert kernel_of_gemm(x, weight) == kernel
