"""Whole networks, from three quantizers, against the accuracy contract."""

import functools
import os

import pytest
import torch

import inductor_patterns
import qops
from bench.rounding import quantize_without_torchao
from examples.espcn import psnr
from inductor_patterns.rewrite import rewrite
from tests import models, pt2e

pytest.importorskip("torchao")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
NAMES = [name for name in models.NAMES if name != "resnet50"]
MUST_FUSE = ("conv", "linear", "addmm", "shuffle", "upsample", "interpolate")


# Histogram observers are slow, so theirs see one batch.
QUANTIZERS = {
    "qops": lambda model, calibration: qops.quantize(model, calibration),
    "x86": lambda model, batches: pt2e.quantize(pt2e.x86(), model, batches[:1]),
    "xnnpack": lambda model, batches: pt2e.quantize(pt2e.xnnpack(), model, batches[:1]),
    "without torchao": quantize_without_torchao,
}


@pytest.fixture(autouse=True)
def _isolated():
    torch.compiler.reset()
    # Importing torchao's x86 quantizer sets this.
    with torch.no_grad(), torch._inductor.config.patch(pre_grad_custom_pass=None):
        yield


def _sqnr(result, truth):
    return float(10 * torch.log10(truth.square().sum() / (result - truth).square().sum()))


def _check(name, small, quantizer, device, backend, size=None):
    model, graphs = models.build(name, small), []
    quantized = QUANTIZERS[quantizer](
        models.build(name, small), models.calibration(name, small, size)
    )
    model, quantized = model.to(device), quantized.to(device)
    images = [image.to(device) for image in models.inputs(name, small, size=size)]
    compiled = torch.compile(quantized, backend=functools.partial(backend, graphs), fullgraph=True)
    truth, unfused, fused = (
        torch.cat([models.flatten(run(image)) for image in images])
        for run in (model, quantized, compiled)
    )
    (graph,) = graphs
    targets = [str(node.target) for node in graph.nodes if node.op.startswith("call")]
    assert "qops.conv2d.default" in targets
    assert not [t for t in targets if any(op in t for op in MUST_FUSE) and "qops" not in t]
    assert _sqnr(fused, truth) >= _sqnr(unfused, truth) - 1.5
    if models.SPECS[name].gives_image:
        assert psnr(fused, truth.clamp(0, 1)) >= psnr(unfused, truth.clamp(0, 1)) - 0.1
    return graph


def _through_inductor(graphs, graph_module, inputs):
    options = {"post_grad_custom_post_pass": lambda graph: graphs.append(graph)}
    return inductor_patterns.backend(graph_module, inputs, options=options)


def _rewrites_alone(graphs, graph_module, _):
    rewrite(graph_module.graph)
    graph_module.recompile()
    graphs.append(graph_module.graph)
    return graph_module.forward


@pytest.mark.native
@pytest.mark.parametrize("name", NAMES)
def test_full_size_network(name, device):
    size = None if name == "resnet18" else (64, 96)
    graph = _check(name, False, "qops", device, _through_inductor, size)
    # Nothing is left to Inductor: no float op, and no change of layout between two fused ops.
    calls = [str(node.target) for node in graph.nodes if node.op == "call_function"]
    assert all(call.startswith(("qops.", "aten.reshape", "aten.view")) for call in calls), calls


@pytest.mark.native
@pytest.mark.parametrize("quantizer", ["x86", "xnnpack"])
@pytest.mark.parametrize("name", NAMES)
def test_graphs_of_other_quantizers(name, quantizer):
    _check(name, True, quantizer, "cpu", _rewrites_alone, (32, 48))


@pytest.mark.native
def test_the_benchmarks_quantizer():
    _check("unet", True, "without torchao", "cpu", _rewrites_alone, (32, 48))


@pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize("name", NAMES)
def test_small_network_in_the_interpreter(name):
    _check(name, True, "qops", "cpu", _through_inductor)


@pytest.mark.native
@pytest.mark.parametrize("name", ["unet", "espcn"])
def test_one_compile_serves_every_size(name):
    quantized = qops.quantize(models.build(name, True), models.calibration(name, True))
    compiled = torch.compile(quantized, backend=inductor_patterns.backend, dynamic=True)
    compiled(torch.cat(models.inputs(name, size=(16, 24))))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in [(37, 21), (64, 64), (135, 240)]:
            images = torch.cat(models.inputs(name, size=size))
            assert _sqnr(compiled(images), quantized(images)) > 40


@pytest.mark.native
def test_unsupported_layer_is_reported_and_still_runs():
    layers = (
        torch.nn.Conv2d(3, 8, 3),
        torch.nn.ConvTranspose2d(8, 8, 2, 2),
        torch.nn.Conv2d(8, 3, 3),
    )
    images = models.inputs("espcn", size=(16, 24))
    quantized = qops.quantize(torch.nn.Sequential(*layers), images)
    report = inductor_patterns.explain(quantized, images[0])
    assert [entry.module for entry in report.fused if entry.op == "conv2d"] == ["0", "2"]
    assert [(entry.module, entry.op) for entry in report.skipped] == [("1", "conv_transpose2d")]
    compiled = torch.compile(quantized, backend=inductor_patterns.backend)
    assert _sqnr(compiled(images[0]), quantized(images[0])) > 40
