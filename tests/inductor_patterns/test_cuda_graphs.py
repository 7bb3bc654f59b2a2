"""What Inductor hands to CUDA graphs, which it decides on fake tensors. So this needs no GPU."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config, scheduler
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from inductor_patterns import backend
from qops import quantize
from tests import models

pytestmark = [pytest.mark.native, pytest.mark.slow]


class _Retracer(torch.fx.Interpreter):
    def run_node(self, node):
        node.meta["example_value"] = super().run_node(node)
        return node.meta["example_value"]


def traced_for_cuda(model, image):
    """Dynamo's graph and its inputs, as they would be on a GPU."""
    traced, mode = [], FakeTensorMode(shape_env=ShapeEnv())
    torch.compile(model, backend=lambda *both: traced.extend(both) or both[0], fullgraph=True)(
        image
    )
    module, inputs = traced
    with mode:
        inputs = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda") for t in inputs
        ]
        _Retracer(module).run(*inputs)
    return module, inputs, TracingContext(mode)


@pytest.mark.parametrize("name", ["unet", "edsr"])
@pytest.mark.long
@torch.no_grad()
def test_reduce_overhead_captures_a_whole_network(name, monkeypatch):
    quantized = quantize(models.build(name, True), models.calibration(name, True))
    module, inputs, context = traced_for_cuda(quantized, models.inputs(name, True)[0])
    captured = []
    monkeypatch.setattr(
        compile_fx, "cudagraphify", lambda call, *_, **__: captured.append(call) or call
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9))
    monkeypatch.setattr(scheduler, "has_triton", lambda: True)
    with tracing(context), config.patch(force_disable_caches=True):
        backend(module, inputs, mode="reduce-overhead")
    (call,) = captured
    inside, whole = inspect.getsource(call), inspect.getsource(inspect.getmodule(call))
    assert inside.count("qops._walk.default.site(") > 1
    assert "extern_kernels.convolution" not in whole
    assert inside.count(".site(") == whole.count(".site(")
