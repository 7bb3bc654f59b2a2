"""Whole networks, from three quantizers, against the accuracy contract."""

import functools
import importlib.util
import os
import re

import pytest
import torch

import inductor_patterns
import qops
from examples.espcn import downscale, psnr
from inductor_patterns.rewrite import rewrite
from qops import quantize
from qops.ops.providers import uses_triton
from tests import models, pt2e, simulator
from tests.contract import unfused
from tests.inductor_patterns.harness import before_grouping

pytestmark = pytest.mark.slow

needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
NAMES = [name for name in models.NAMES if name not in ("resnet50", "mobilenetv3")]
MUST_FUSE = ("conv", "linear", "addmm", "shuffle", "upsample", "interpolate")


# Histogram observers are slow, so theirs see one batch.
QUANTIZERS = {
    "qops": quantize,
    "x86": lambda model, batches: pt2e.quantize(pt2e.x86(), model, batches[:1]),
    "xnnpack": lambda model, batches: pt2e.quantize(pt2e.xnnpack(), model, batches[:1]),
    "16x8": lambda model, batches: pt2e.quantize(pt2e.sixteen_by_eight(), model, batches),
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
    if backend is _rewrites_alone:
        # From the twenty logits of two images, a SQNR is uncertain by more than a decibel.
        images = [image.roll(shift, 3) for image in images for shift in range(0, 40, 5)]
    compiled = torch.compile(quantized, backend=functools.partial(backend, graphs), fullgraph=True)
    truth, reference, *results = (
        torch.cat([models.flatten(run(image)) for image in images])
        for run in (model, functools.partial(unfused, quantized), compiled, quantized)
    )
    (graph,) = graphs
    targets = [str(node.target) for node in graph.nodes if node.op.startswith("call")]
    assert {"qops.conv2d.default", "qops._walk.default"} & {*targets}
    assert not [t for t in targets if any(op in t for op in MUST_FUSE) and "qops" not in t]
    for fused in results:
        assert _sqnr(fused, truth) >= _sqnr(reference, truth) - 1.5
        if models.SPECS[name].gives_image:
            assert psnr(fused, truth.clamp(0, 1)) >= psnr(reference, truth.clamp(0, 1)) - 0.1
    return graph


def _through_inductor(graphs, graph_module, inputs):
    options = {"post_grad_custom_post_pass": lambda graph: graphs.append(before_grouping(graph))}
    return inductor_patterns.backend(graph_module, inputs, options=options)


def _rewrites_alone(graphs, graph_module, _):
    rewrite(graph_module.graph)
    graph_module.recompile()
    graphs.append(graph_module.graph)
    return graph_module.forward


@pytest.mark.compiled
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.long(but=["*-espcn"])
def test_full_size_network(name, device):
    small = uses_triton(device) and device.type == "cpu"  # In the simulator.
    size = None if name == "resnet18" or small else (64, 96)
    graph = _check(name, small, "qops", device, _through_inductor, size)
    # Nothing is left to Inductor: no float op, and no change of layout between two fused ops.
    calls = [str(node.target) for node in graph.nodes if node.op == "call_function"]
    free = "qops.", "aten.reshape", "aten.view"
    if uses_triton(device):  # The results of walks, and those without their padding.
        free += "<built-in function getitem>", "aten.slice"
    left = [call for call in calls if not call.startswith(free)]
    # FPN's last result is a max pool of another, so it is not rounded.
    assert [call for call in left if not (name == "fpn" and re.search("pool|getitem", call))] == []


@pytest.mark.native
@pytest.mark.parametrize("name", ["lraspp", "unet"])
@pytest.mark.long
def test_frozen_network(name):
    with torch._inductor.config.patch(freezing=True):
        _check(name, True, "qops", "cpu", _rewrites_alone, (32, 48))


@needs_torchao
@pytest.mark.native
@pytest.mark.parametrize("quantizer", ["x86", "xnnpack", "16x8"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.long(but=["espcn-x86", "espcn-xnnpack"])
def test_graphs_of_other_quantizers(name, quantizer):
    _check(name, True, quantizer, "cpu", _rewrites_alone, (32, 48))


@pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.long
@pytest.mark.interpreted
def test_small_network_in_the_interpreter(name):
    _check(name, True, "qops", "cpu", _through_inductor)


@pytest.mark.native
@pytest.mark.parametrize("name", ["unet", "espcn"])
@pytest.mark.long(but=["espcn"])
def test_one_compile_serves_every_size(name):
    quantized = qops.quantize(models.build(name, True), models.calibration(name, True))
    compiled = torch.compile(quantized, backend=inductor_patterns.backend, dynamic=True)
    compiled(torch.cat(models.inputs(name, size=(16, 24))))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in [(37, 21), (64, 64), (135, 240)]:
            images = torch.cat(models.inputs(name, size=size))
            assert _sqnr(compiled(images), unfused(quantized, images)) > 40


@pytest.mark.native
def test_unsupported_layer_is_reported_and_still_runs():
    layers = (
        torch.nn.Conv2d(3, 8, 3),
        torch.nn.Softmax(1),
        torch.nn.Conv2d(8, 3, 3),
    )
    images = models.inputs("espcn", size=(16, 24))
    quantized = qops.quantize(torch.nn.Sequential(*layers), images)
    report = inductor_patterns.explain(quantized, images[0])
    assert [entry.module for entry in report.fused if entry.op == "conv2d"] == ["0", "2"]
    assert [(entry.module, entry.op) for entry in report.skipped] == [("1", "softmax")]
    compiled = torch.compile(quantized, backend=inductor_patterns.backend)
    assert _sqnr(compiled(images[0]), unfused(quantized, images[0])) > 40


def _with_both_kernels(quantized, image, target):
    """The compiled results of the CPU's kernels, and of the GPU's as PTX for `target`."""

    def compiled_result():
        torch.compiler.reset()
        return torch.compile(quantized, backend=inductor_patterns.backend, fullgraph=True)(image)

    on_cpu = compiled_result()
    with simulator.simulating(target) as driver:
        on_gpu = compiled_result()
    convolutions = quantized.graph.find_nodes(
        op="call_function", target=torch.ops.aten.conv2d.default
    )
    layers = len({node.args[1].args[0].target for node in convolutions})  # 16 bits take two nodes.
    products = ("walk_kernel", "pairs_kernel", "implicit_gemm_kernel", "_gemm_kernel")
    assert sum(launch.kernel in products for launch in driver.launches) >= layers > 0
    with simulator.simulating(target) as driver:
        assert _sqnr(quantized(image), on_gpu) > 50  # A plain call launches the same kernels.
    assert sum(launch.kernel in products for launch in driver.launches) >= layers
    return on_cpu, on_gpu


@functools.cache
def _trained(name, size):
    model = models.build(name)
    return model, quantize(model, models.calibration(name, size=size))


@pytest.mark.native
@pytest.mark.parametrize("target", simulator.USUAL)
@pytest.mark.long
def test_the_demo_upscales_a_photo_as_ptx(target):
    model, quantized = _trained("espcn", (128, 128))
    truth = models.photo("chelsea", (300, 451))[..., 80:144, 140:236].contiguous()
    small = downscale(truth)
    on_cpu, on_gpu = _with_both_kernels(quantized, small, target)
    assert psnr(on_gpu, truth) >= psnr(unfused(quantized, small), truth) - 0.1
    assert abs(psnr(on_gpu, truth) - psnr(on_cpu, truth)) < 0.01
    # The two differ by a flipped tie here and there, which is far less than int8 costs.
    assert _sqnr(on_gpu, on_cpu) > _sqnr(on_cpu, model(small)) + 10


@pytest.mark.native
@pytest.mark.parametrize("target", simulator.USUAL)
@pytest.mark.long
def test_resnet18_classifies_a_photo_as_ptx(target):
    model, quantized = _trained("resnet18", (96, 96))
    (cat,) = models.inputs("resnet18", photos=["chelsea"], size=(96, 96))
    on_cpu, on_gpu = _with_both_kernels(quantized, cat, target)
    assert on_gpu.argmax() == on_cpu.argmax() == model(cat).argmax()
    assert on_gpu.argmax() in range(281, 286)  # ImageNet's domestic cats.
    assert _sqnr(on_gpu, model(cat)) >= _sqnr(unfused(quantized, cat), model(cat)) - 1.5
    assert _sqnr(on_gpu, on_cpu) > _sqnr(on_cpu, model(cat))


@pytest.mark.cuda
@pytest.mark.skipif(INTERPRETED or not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("name", ["edsr", "unet", "resnet18"])
def test_one_cuda_graph_holds_a_whole_network(name, freezing, monkeypatch):
    quantized = quantize(models.build(name, True), models.calibration(name, True)).cuda()
    first, second = (image.cuda() for image in models.inputs(name, True))
    expected = torch.compile(quantized, backend=inductor_patterns.backend)(second)
    compiled = torch.compile(quantized, backend=inductor_patterns.backend, mode="reduce-overhead")
    with torch._inductor.config.patch(freezing=freezing):
        for _ in range(3):
            compiled(first)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (replays.append(g), replay(g)))
    # An op outside the graph would have to be recorded anew, and fail.
    monkeypatch.setattr(qops.triton, "record", None)
    qops.ops.replay.forget()
    assert torch.equal(compiled(second), expected)
    assert len(replays) == 1
