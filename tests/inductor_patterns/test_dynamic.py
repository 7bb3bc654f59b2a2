import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_patterns
import qops
from tests import contract, pt2e
from tests.inductor_patterns.harness import (
    check_close,
    check_declined,
    codes,
    decomposed,
    dq,
    dq_weight,
    fused_ops,
    q,
    run,
    scales,
)


def rounded(x, measured=None, choose=decomposed.choose_qparams.tensor, qmax=127):
    scale, zero_point = choose(x if measured is None else measured, -128, qmax, 1e-7, torch.int8)
    parameters = scale, zero_point, -128, 127, torch.int8
    quantized = decomposed.quantize_per_tensor.tensor(x, *parameters)
    return decomposed.dequantize_per_tensor.tensor(quantized, *parameters)


def operands(device="cpu"):
    # Far from 0, so that a range that left 0 out would round differently.
    return 3 + torch.rand(2, 5, 16, device=device), codes(8, 16, device=device), scales(8, device)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("choose", ["choose_qparams", "choose_qparams_symmetric"])
def test_a_linear_is_one_op_with_its_epilogue(device, choose, quantized):
    def model(x, weight, scale, bias):
        x = rounded(x, choose=getattr(decomposed, choose).tensor)
        return F.relu(F.linear(x, dq_weight(weight, scale), bias), inplace=True)

    inputs = *operands(device), torch.randn(8, device=device)
    (graph,) = check_close(model, *inputs, fused=["dynamic_gemm"], quantized=quantized).graphs
    assert sum(node.op.startswith("call") for node in graph.nodes) == 1


@pytest.mark.native
def test_readers_may_share_one_rounding():
    def model(x, weight, scale):
        x, weight = rounded(x), dq_weight(weight, scale)
        return torch.cat([F.linear(x, weight), F.linear(x, weight).tanh(), x.sin()], -1)

    check_close(model, *operands(), fused=["dynamic_gemm"] * 2, quantized=False)


@pytest.mark.native
@pytest.mark.parametrize(
    "rounding",
    [
        lambda x: rounded(x, measured=2 * x),
        lambda x: rounded(x, qmax=60),
        lambda x: rounded(x)[:1],
        lambda x: (rounded(x), x.mul_(2))[0],
    ],
    ids=["another_range", "other_codes", "a_part", "overwritten"],
)
def test_a_near_miss_is_a_gemm_with_the_graphs_parameters(rounding):
    def model(x, weight, scale):
        return F.linear(rounding(x), dq_weight(weight, scale))

    check_close(model, *operands(), fused=["pointwise", "gemm"], quantized=False)


@pytest.mark.native
def test_a_float_weight_is_declined():
    def model(x, weight):
        return F.linear(rounded(x), weight)

    inputs = torch.randn(3, 16), torch.randn(8, 16)
    check_declined(model, *inputs, op="linear", reason="its weight is not quantized")


@pytest.mark.native
def test_next_to_a_channels_last_convolution():
    def model(x, filters, weight):
        y = F.linear(rounded(x), dq_weight(weight))
        return F.conv2d(dq(q(y)), dq_weight(filters))

    inputs = torch.randn(1, 4, 3, 16), codes(2, 4, 1, 1), codes(8, 16)
    check_close(model, *inputs, fused=["dynamic_gemm", "conv2d"], quantized=False)


def mlp():
    pytest.importorskip("torchao")
    return nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8, bias=False)).eval()


@pytest.mark.native
@pytest.mark.parametrize(
    "quantizer",
    [pt2e.x86, pt2e.xnnpack, functools.partial(pt2e.xnnpack, is_per_channel=False)],
    ids=["x86", "xnnpack", "xnnpack_per_tensor"],
)
@torch.no_grad()
def test_stock_quantizers(quantizer):
    model, x = mlp(), torch.randn(2, 3, 16)
    quantized = pt2e.quantize(quantizer(is_dynamic=True), model, [x])
    check_close(quantized, 5 * x, fused=["dynamic_gemm"] * 2, quantized=False)
    program = inductor_patterns.fuse(torch.export.export(quantized, (x,)))
    assert fused_ops(program.graph) == {"dynamic_gemm": 2}
    contract.assert_within_step(program.module()(x), quantized(x), qops.FLOAT)


@pytest.mark.native
@torch.no_grad()
def test_through_inductor_at_any_batch_size(device):
    pytest.importorskip("torchao")
    quantized = qops.quantize(mlp(), (torch.randn(1, 16),), dynamic=True).to(device)

    def model(*inputs):
        return [quantized(x) for x in inputs]

    inputs = [size * torch.randn(size, 16, device=device) for size in (1, 7)]
    compiled = run(model, *inputs, inductor=True, dynamic=True)
    assert compiled.fused == {"dynamic_gemm": 4}
    for result, expected in zip(compiled.result, contract.unfused(model, *inputs), strict=True):
        contract.assert_within_step(result, expected, qops.FLOAT)
