"""The float GEMMs beside stock Inductor, on CUDA alone."""

import pytest
import torch
import torch.nn.functional as F

import inductor_patterns
from bench.harness import QOPS, inductor, shape_label

ON = {"qops.float_gemms": True}


def _linear(x, weight, bias):
    return F.linear(x, weight, bias).relu()


def _one_column(x, column):
    return torch.bmm(x, column.mT)


def _conv(x, weight, bias):
    return F.hardswish(F.conv2d(x, weight, bias))


CASES = {
    "small-NK, bias and relu": (_linear, (2**23, 16), (8, 16), (8,)),
    "one column": (_one_column, (512, 4096, 64), (512, 1, 64)),
    "1×1 convolution, bias and hardswish": (_conv, (8, 64, 270, 480), (128, 64, 1, 1), (128,)),
}


@pytest.mark.cuda
@pytest.mark.parametrize("bench", ["CUDA"], ids=["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
@pytest.mark.parametrize("case", CASES)
def test_float_gemm(bench, case, dtype):
    function, *shapes = CASES[case]
    # A weight has no dimension to spare, unless it has a batch.
    shapes = [bench.sized(s) if i == 0 or len(s) == 3 else s for i, s in enumerate(shapes)]
    inputs = [torch.randn(shape, dtype=dtype, device=bench.device) / 4 for shape in shapes]
    inputs = [t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in inputs]
    (fused,) = inductor_patterns.explain(function, *inputs, options=ON).fused
    assert fused.op == "float_gemm"
    contenders = {
        QOPS: inductor(function, *inputs, backend=inductor_patterns.backend, options=ON),
        "Inductor": inductor(function, *inputs),
        "eager": lambda: function(*inputs),
    }
    expected = function(*inputs)
    # Only that the work is the same: eager rounds after each op, or multiplies in TF32.
    torch.testing.assert_close(contenders[QOPS](), expected, rtol=1e-2, atol=1e-2)
    copy = bench.copy_of(sum(tensor.nbytes for tensor in (*inputs, expected)) // 2)
    label = f"{shape_label(inputs[0])} {str(dtype).removeprefix('torch.')}, {case}"
    bench.time("Float GEMM", label, {**contenders, "copy": copy})
