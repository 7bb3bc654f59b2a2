"""What `.cuda()` does to a model that was quantized on the CPU, on fake tensors.

These refuse to mix devices, as real ones do. A rounded weight cannot be fake, so the test takes the
steps of `Part.build` and `Accelerator.prepare` itself.
"""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode

import qops
from qops.quantizer.conversion import fusing
from qops.quantizer.conversion.apply import apply
from qops.quantizer.copies import tensors
from qops.quantizer.runtime.weight import layers_of
from tests.quantizer.pictures import Upscaler
from tests.quantizer.test_devices import WithConstants

pytestmark = [pytest.mark.native, pytest.mark.slow]

CUDA = torch.device("cuda", 0)


def _swinir():
    build = pytest.importorskip("spandrel.architectures.SwinIR").SwinIR
    sizes = {"embed_dim": 24, "depths": [2], "num_heads": [2], "window_size": 4, "img_size": 16}
    return build(upscale=2, upsampler="pixelshuffledirect", **sizes)


def _fused_for_cuda(quantized, dtype):
    part, mode = quantized.qops_part, FakeTensorMode(allow_non_fake_inputs=True)
    trace, held, layers = part.setup.traces[0], tensors(quantized), layers_of(quantized)
    with mode:
        own = {name: t for name, t in held.items() if type(t) in (torch.Tensor, nn.Parameter)}
        # As `.cuda()` does, it leaves the tensors that are plain attributes on the CPU.
        stay = {name for name, each in vars(quantized).items() if type(each) is torch.Tensor}
        held = {name: t if name in stay else t.detach().to(CUDA) for name, t in own.items()}
        layers = {
            name: replace(each, codes=each.codes.to(CUDA), scales=each.scales.to(CUDA))
            for name, each in layers.items()
        }
        # `apply` asks whether any folded scale is too small, which a fake cannot say.
        with mock.patch.object(FakeTensor, "__bool__", return_value=False):
            graph = apply(trace, part.setup.uses, layers, held, derived := {}, CUDA)
    edges = fusing.Edges([dtype], dtype, {}, {})
    return fusing.fuse(graph, (held | derived).__getitem__, trace.form, CUDA, {}, [[]], edges)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("build", [WithConstants, Upscaler, _swinir])
@pytest.mark.long(but=["WithConstants-dtype1"])
@torch.no_grad()
def test_a_moved_model_fuses_for_the_gpu(build, dtype):
    quantized = qops.quantize(build().eval(), [torch.rand(2, 3, 16, 16)])
    program = _fused_for_cuda(quantized, dtype)
    targets = {str(node.target) for node in program.graph.nodes}
    assert "qops._walk.default" in targets
    assert targets.isdisjoint(
        {"aten.conv2d.default", "aten.linear.default", "qops.program.default"}
    )
