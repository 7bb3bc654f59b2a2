"""On the GPU, a model in half precision pays for no cast around its fused ops."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qops
from inductor_patterns.casts import absorb_casts
from inductor_patterns.rewrite import rewrite
from tests.contract import unfused
from tests.inductor_patterns.harness import codes, dq, dq_weight, q, run


def with_casts(graph):
    rewrite(graph)
    absorb_casts(graph)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.compiled
def test_the_casts_around_a_product_go(triton_device, dtype):
    weight, x = codes(24, 32, device=triton_device), torch.randn(5, 32).to(triton_device, dtype)

    def linear(x):
        return nn.functional.linear(dq(q(x.float(), 0.05, 3)), dq_weight(weight)).to(dtype)

    done = run(linear, x, rewrite=with_casts)
    calls = [str(node.target) for node in done.graphs[0].nodes if node.op.startswith("call")]
    assert calls == ["qops.pointwise.default", "qops.gemm.default"]
    torch.testing.assert_close(done.result, linear(x))


class Casts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # The check of the input's range copies two numbers to the host.
        self.count += op is torch.ops.aten._to_copy.default and args[0].numel() > 2
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("route", ["traced", "layers"])
@torch.no_grad()
def test_a_half_model_casts_nothing(triton_device, route):
    model, x = nn.Sequential(nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 16)), torch.randn(5, 32)
    quantized, x = (
        qops.quantize(model, [x]).to(triton_device, torch.half),
        x.to(triton_device).half(),
    )
    if route == "layers":
        quantized[1].register_forward_hook(lambda *_: None)
    quantized(x)
    with Casts() as casts:
        found = quantized(x)
    assert not casts.count
    torch.testing.assert_close(found, unfused(quantized, x), atol=2e-3, rtol=0)
