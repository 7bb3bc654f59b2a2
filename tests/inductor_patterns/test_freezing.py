"""What the GPU's products work out from their weights: on every call, or once under `freezing`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config

from inductor_patterns import backend, eager
from qops import FLOAT, quantize
from qops.ops import prepared
from qops.triton import repack
from tests import contract
from tests.contract import unfused
from tests.inductor_patterns.harness import OUT, codes, dq, dq_weight, q, run, scales
from tests.quantizer.graphs import sqnr

pytestmark = [pytest.mark.usefixtures("_no_gradients"), pytest.mark.oldest]


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


class Layer(torch.nn.Module):
    def __init__(self, shape, dtype=torch.int8):
        super().__init__()
        self.register_buffer("weight", codes(*shape, dtype=dtype))
        self.register_buffer("scale", scales(shape[0]) / 4)

    def unrounded(self, x):
        is_signed = self.weight.dtype == torch.int8
        weight = dq_weight(self.weight, self.scale) if is_signed else dq(self.weight, 5e-4, 120)
        if weight.dim() == 2:
            return F.linear(dq(x), weight)
        return F.conv2d(dq(x), weight, padding=weight.shape[2] // 2)

    def forward(self, x):
        return q(self.unrounded(x))


# They have too many filters for a walk.
LAYERS = {
    "stem": ((130, 3, 3, 3), (1, 3, 5, 6)),
    "unsigned": ((130, 8, 3, 3), (1, 8, 5, 6), torch.uint8),
    "one_by_one": ((130, 32, 1, 1), (1, 32, 5, 6)),
    "linear": ((24, 32), (5, 32)),
}
NARROW = {"narrow": ((16, 3, 3, 3), (1, 3, 5, 6))}


def layer_and_input(name, device):
    weight, x, *dtype = (LAYERS | NARROW)[name]
    return Layer(weight, *dtype).to(device), codes(*x, device=device)


@pytest.fixture
def preparations(monkeypatch):
    """Grows with each launch that reads weights to pack or sum them, unless it is replayed."""
    made, original = [], repack._repack

    def note(*arguments):
        made.extend([arguments] * arguments[-1])
        original(*arguments)

    monkeypatch.setattr(repack, "_repack", note)
    return made


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled
def test_frozen_weights_are_prepared_when_compiling(triton_device, preparations, name):
    layer, x = layer_and_input(name, triton_device)
    with config.patch(freezing=True):
        done = run(layer, x, inductor=True)
    (call,) = [node for node in done.graphs[0].nodes if node.op == "call_function"]
    assert call.target.name().startswith("qops::_prepared_")
    assert not preparations
    contract.assert_within_step(done.result, layer.unrounded(x), OUT)


@pytest.mark.sampled
def test_a_frozen_layer_is_replayed_though_its_copy_is_a_view(triton_device, monkeypatch):
    layer, x = layer_and_input("one_by_one", triton_device)
    compiled = torch.compile(layer, backend=backend)
    with config.patch(freezing=True):
        compiled(x), compiled(x)
    monkeypatch.setattr("qops.triton.record", None)
    contract.assert_within_step(compiled(x), layer.unrounded(x), OUT)


@pytest.mark.parametrize("name", ["stem", "linear", "narrow"])
def test_otherwise_a_replay_sees_new_weights(triton_device, preparations, name):
    layer, x = layer_and_input(name, triton_device)
    compiled = torch.compile(layer, backend=backend)
    for _ in range(3):
        preparations.clear()
        layer.weight.data.copy_(codes(*layer.weight.shape))
        contract.assert_within_step(compiled(x), layer.unrounded(x), OUT)
    assert not preparations


def test_a_weight_that_is_an_input_is_not_frozen(triton_device):
    def linear(x, weight):
        return F.linear(dq(x), dq_weight(weight))

    compiled = torch.compile(linear, backend=backend, options={"freezing": True})
    for _ in range(3):
        inputs = codes(5, 32, device=triton_device), codes(24, 32, device=triton_device)
        contract.assert_within_step(compiled(*inputs), linear(*inputs), FLOAT)


@pytest.mark.sampled
def test_a_frozen_dynamic_linear(triton_device, preparations):
    x = torch.randn(5, 32, device=triton_device)
    quantized = quantize(torch.nn.Linear(32, 24).to(triton_device), [x], dynamic=True)
    with config.patch(freezing=True):
        done = run(quantized, x, inductor=True)
    assert done.fused == {"_prepared_dynamic_gemm": 1}
    assert not preparations
    contract.assert_within_step(done.result, unfused(quantized, x), FLOAT)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_both_ways_prepare_the_same(triton_device, dtype):
    weight = codes(5, 6, 3, 2, device=triton_device, dtype=dtype)
    packed, sums = repack.prepare_filters(weight, True, True)
    assert torch.equal(packed, prepared.pack_filters(weight))
    assert torch.equal(sums, prepared.sum_codes(weight))


def test_one_launch_prepares_weights_of_any_kind(triton_device):
    filters = [codes(5, 6, 3, 2), codes(3, 9, 1, 1, dtype=torch.uint8), codes(9, 2, 3, 3)]
    weights = [each.to(triton_device) for each in (codes(7, 4).T, *filters)]
    weights[3] = weights[3].contiguous(memory_format=torch.channels_last)
    packed = [None, *map(prepared.pack_filters, weights[1:], (4, 8, 8))]
    sums = [None if i == 2 else prepared.sum_codes(each) for i, each in enumerate(weights)]
    for _ in range(2):  # The second is replayed.
        found = [[t if t is None else torch.ones_like(t) for t in each] for each in (packed, sums)]
        prepared.refresh(weights, *found)
        torch.testing.assert_close(found, [packed, sums], rtol=0, atol=0)
    for wrong in (weights[1][:4], weights[1].mT, weights[1].repeat(1, 2, 1, 1), weights[1].float()):
        with pytest.raises(ValueError, match="codes have changed"):
            prepared.refresh([weights[0], wrong, *weights[2:]], *found)


# Each takes its own way to its packed weights.
MODELS = {
    "walk": lambda: (nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 3, 1)),
    "strided groups": lambda: (nn.Conv2d(3, 6, 3, 2, groups=3), nn.Conv2d(6, 4, 2, groups=2)),
    "linear": lambda: (nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 12)),
    "1-D": lambda: (nn.Flatten(2), nn.Conv1d(3, 4, 3)),
    "transposed": lambda: (nn.ConvTranspose2d(3, 4, 2, 2),),
}
WRITES = (
    torch.Tensor.neg_,
    lambda codes: codes.data.neg_(),
    lambda codes: setattr(codes, "data", -codes),
)


@pytest.mark.parametrize("name", [*MODELS, "large"])
@pytest.mark.slow
@pytest.mark.long
def test_a_plain_call_sees_new_codes(triton_device, preparations, monkeypatch, name):
    if name == "large":
        monkeypatch.setattr(eager, "_MOST_PREPARED_BYTES", 200)
    x, model = torch.rand(1, 3, 5, 6), nn.Sequential(*MODELS.get(name, MODELS["linear"])())
    quantized, x = quantize(model, [x], precision="int8").to(triton_device), x.to(triton_device)
    before = quantized(x)
    assert name != "linear" or not preparations
    assert name != "large" or len(preparations) == 1
    for write in WRITES:
        write(quantized[-1].weight_codes)
        assert sqnr(before, before := quantized(x)) < 20
        assert sqnr(unfused(quantized, x), before) > 45


@pytest.mark.native
def test_the_cpu_keeps_its_own_ops():
    layer, x = layer_and_input("stem", "cpu")
    with config.patch(freezing=True):
        done = run(layer, x, inductor=True)
    assert done.fused == {"conv2d": 1}
    contract.assert_within_step(done.result, layer.unrounded(x), OUT)
