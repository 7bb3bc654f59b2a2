"""The whole path on each device: quantizing, moving, and every way to call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_patterns
import qops
from qops.quantizer.floats import without_tf32
from tests.contract import unfused
from tests.quantizer.graphs import sqnr

pytestmark = pytest.mark.slow

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _no_gradients():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


class WithConstants(nn.Module):
    """It makes and keeps tensors on the CPU wherever it runs, as SwinIR does."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 12, 3, padding=1)
        self.norm, self.mean = nn.BatchNorm2d(16), torch.full((1, 3, 1, 1), 0.4, device="cpu")
        self.gain = torch.tensor(0.5, device="cpu")

    def forward(self, x):
        mask = torch.zeros(x.shape[2:], device="cpu")
        mask[:2] = 1
        y = self.norm(self.first(x - self.mean.to(x.device)) * self.gain).relu() + mask.to(x.device)
        return F.pixel_shuffle(self.last(y) * torch.tensor(0.1, device="cpu"), 2)


def example(device):
    return WithConstants().eval().to(device), torch.rand(4, 3, 16, 16, device=device)


def test_constants_on_the_cpu(device):
    model, x = example(device)
    quantized = qops.quantize(model, [x])
    assert [route.reason for route in inductor_patterns.explain(quantized, x).routes] == [None]
    assert sqnr(model(x), quantized(x)) > 30
    assert qops.compare(model, quantized, x).sqnr > 30


def test_another_default_device(device):
    """Whatever qops makes without naming its device would be `meta`, and could not be read."""
    model, x = example(device)
    with torch.device("meta" if device.type == "cpu" else device):
        quantized = qops.quantize(model, [x])
        found = quantized(x)
    assert sqnr(model(x), found) > 30


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_file_runs_where_it_is_moved(device, dtype, tmp_path):
    model, x = example("cpu")
    qops.save(qops.quantize(model, [x]), tmp_path / "model.qops")
    loaded = qops.load(tmp_path / "model.qops").to(device, dtype)
    assert sqnr(model(x), loaded(x.to(device, dtype)).float().cpu()) > 30


def test_a_moved_model_takes_any_batch_and_size(device, recwarn):
    """PyTorch's shape functions ask about batches of 16, and 2.11's whether a pool divides."""
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.MaxPool2d(7, 3), nn.Conv2d(8, 8, 1))
    quantized = copy.deepcopy(qops.quantize(model, [torch.rand(2, 3, 16, 16)])).to(device)
    for accelerator in quantized.qops_part.accelerators:
        accelerator.known.clear()  # As in a file of another release.
    x = torch.rand(17, 3, 17, 18, device=device)
    assert [route.reason for route in inductor_patterns.explain(quantized, x).routes] == [None]
    assert quantized.qops_part.accelerators[0].run_fused([x]) is not None


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
@pytest.mark.parametrize("rounds", [False, True])
def test_tf32_is_put_back(monkeypatch, rounds, precision):
    def settings():
        return torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", rounds)
    with without_tf32():  # It also undoes the next line.
        torch.set_float32_matmul_precision(precision)
        with without_tf32():
            assert settings() == (False, "highest")
        assert settings()[1] == precision
    assert settings() == (rounds, "highest")


@pytest.mark.cuda
@needs_gpu
def test_the_reference_is_true_and_on_the_callers_stream():
    (model, x), stream, seen = example("cuda"), torch.cuda.Stream(), set()

    def drive(twin):
        seen.add((torch.backends.cudnn.allow_tf32, torch.cuda.current_stream()))
        twin(x)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        quantized = qops.quantize(model, drive)
        assert sqnr(model(x), quantized(x)) > 30
    assert seen == {(False, stream)}
    assert torch.backends.cudnn.allow_tf32


def small_upscaler():
    layers = nn.Conv2d(3, 26, 3, padding=1), nn.SiLU(), nn.Conv2d(26, 12, 3, padding=1)
    x = torch.rand(1, 3, 40, 56, device="cuda")
    return qops.quantize(nn.Sequential(*layers, nn.PixelShuffle(2)).cuda(), [x]), x


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_a_side_stream_waits_for_nothing_else(compiles):
    quantized, x = small_upscaler()
    call = torch.compile(quantized, backend=inductor_patterns.backend) if compiles else quantized
    expected, stream = call(x.flip(3)), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # A launch on the default stream would run now, before its input has been written.
        torch.cuda._sleep(10**8)
        found = call(x.flip(3))
    stream.synchronize()
    assert torch.equal(found, expected)


@pytest.mark.cuda
@needs_gpu
def test_a_plain_call_is_captured_in_a_cuda_graph():
    quantized, x = small_upscaler()
    expected, graph = quantized(x.flip(3)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = quantized(x)
    x.copy_(x.flip(3))
    graph.replay()
    assert torch.equal(found, expected)
    assert sqnr(unfused(quantized, x), found) > 40


@pytest.mark.cuda
@needs_gpu
def test_swinir_quantizes_on_the_gpu():
    build = pytest.importorskip("spandrel.architectures.SwinIR").SwinIR
    sizes = {"embed_dim": 24, "depths": [2], "num_heads": [2], "window_size": 4, "img_size": 16}
    model = build(upscale=2, upsampler="pixelshuffledirect", **sizes).eval().cuda()
    x = torch.rand(2, 3, 16, 16, device="cuda")
    assert sqnr(model(x), qops.quantize(model, [x])(x)) > 25
