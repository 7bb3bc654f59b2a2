"""On the GPU, an op on float16 or bfloat16 gives what it gives between two casts."""

import pytest
import torch

import qops
from qops import FLOAT, Epilogue, QParams, QTensor, Resize
from tests.ops.cases import Operands

pytestmark = pytest.mark.oldest

CODES = QParams(0.03, -5)


def _weight(make, *shape):
    return QTensor(make.codes(shape, torch.int8), QParams(2e-4))


def _convolution(make, x, out, inputs=8, groups=1):
    codes, residual = make.operand((2, inputs, 6, 10), CODES), Epilogue("relu", x)
    weight = _weight(make, 8, inputs // groups, 3, 3)
    return qops.conv2d(codes, weight, None, 1, 1, 1, groups, epilogue=residual, out=out)


def _gemm(make, x, out):
    codes = make.operand((2, 8, 6, 40), CODES)
    return qops.gemm(codes, _weight(make, 10, 40), epilogue=Epilogue(residual=x), out=out)


OPS = {
    "pointwise": lambda _, x, out: qops.pointwise(x, x, epilogue=Epilogue("silu", x), out=out),
    "copy": lambda _, x, out: qops.pointwise(x, out=out, memory_format=torch.channels_last),
    **{
        mode: lambda _, x, out, mode=mode: qops.upsample(x, Resize(mode, (12, 20)), out=out)
        for mode in ("nearest", "bilinear", "bicubic")
    },
    "cat": lambda _, x, out: qops.cat([x, x], 1, out=out),
    "pad": lambda _, x, out: qops.pad(x, (1, 2), value=0.25, out=out),
    "layer_norm": lambda _, x, out: qops.layer_norm(x, addend=x, out=out),
    "group_norm": lambda _, x, out: qops.group_norm(x, 2, out=out),
    "conv2d": _convolution,
    "depthwise": lambda make, x, out: _convolution(make, x, out, groups=8),
    "gemm": _gemm,
    "pool2d": lambda make, _, out: qops.pool2d(
        make.operand((2, 8, 6, 10), CODES), "avg", 2, out=out
    ),
    "shuffle": lambda make, _, out: qops.pixel_shuffle(
        make.operand((2, 8, 6, 8), CODES), 2, out=out
    ),
}


def _both(name, device, half, out, wide_out):
    x = torch.randn(2, 8, 6, 10, generator=torch.Generator().manual_seed(0)).to(device, half.dtype)
    found = OPS[name](Operands(device), QTensor(x), out)
    return found, OPS[name](Operands(device), QTensor(x.float()), wide_out)


@pytest.mark.parametrize("half", [qops.FLOAT16, qops.BFLOAT16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("name", OPS)
@pytest.mark.compiled
def test_in_and_out(triton_device, name, half):
    found, expected = _both(name, triton_device, half, half, FLOAT)
    assert found.stride() == expected.stride()
    # A sum's order follows the width of its loads, and may tip the last bit.
    torch.testing.assert_close(
        found, expected.to(half.dtype), atol=1e-6, rtol=torch.finfo(half.dtype).eps
    )


@pytest.mark.parametrize("name", ["copy", "nearest", "pad", "conv2d"])
def test_to_codes(triton_device, name):
    assert torch.equal(*_both(name, triton_device, qops.FLOAT16, CODES, CODES))


@pytest.mark.native
def test_the_cpu_names_a_half_argument():
    with pytest.raises(TypeError, match=r"x is torch\.float16, which needs a GPU"):
        qops.pointwise(QTensor(torch.ones(3).half()), out=CODES)
    with pytest.raises(TypeError, match=r"out is torch\.bfloat16, which needs a GPU"):
        qops.pointwise(QTensor(torch.ones(3)), out=qops.BFLOAT16)
