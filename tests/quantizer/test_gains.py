"""Gains for the channels of an activation, and weights that are rounded to fit their inputs."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_patterns
import qops
from qops.quantizer.calibration import calibrator, gptq
from qops.quantizer.graph.marks import GAINS
from tests.contract import unfused
from tests.quantizer.graphs import nodes, sqnr
from tests.quantizer.stored import Mobile

pytestmark = [pytest.mark.filterwarnings("ignore::qops.QuantizationWarning"), pytest.mark.slow]


def images(count=4, height=12):
    return torch.randn(count, 3, height, 10)


def gains_of(model):
    return [value for name, value in model.named_buffers() if name.endswith("_gains")]


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model = Mobile().eval()
    return model, qops.quantize(model, [images() for _ in range(8)])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.long
def test_faint_channels_survive(pair, monkeypatch):
    model, quantized = pair
    monkeypatch.setattr(calibrator, "_PROBES", 0)
    plain, x = qops.quantize(model, [images() for _ in range(8)], precision="int8"), images()
    assert "gains" not in plain.code
    assert not gains_of(plain)
    assert sqnr(model(x), quantized(x)) > sqnr(model(x), plain(x)) + 10


@pytest.mark.native
def test_the_gains_fuse(pair):
    _, quantized = pair
    x = images()
    report = inductor_patterns.explain(quantized, x)
    replaced = [each.replaces for each in report.fused if each.op == "conv2d"]
    assert ("conv2d", "silu", "mul", "quantize_per_tensor") in map(tuple, replaced)
    assert report.int8_share == 1
    assert sqnr(unfused(quantized, x), torch.compile(quantized, backend="qops")(x)) > 35


def test_a_branch_that_calibration_never_took_reads_true_values(pair):
    model, quantized = pair
    x = images(height=11)
    assert sqnr(model(x), quantized(x)) > 20
    for model_of in (lambda: quantized, lambda: pickle.loads(pickle.dumps(quantized))):
        truth, found = model(x, features=True)[1], model_of()(x, features=True)[1]
        assert min(sqnr(truth[:, c], found[:, c]) for c in range(6)) > 15


def test_submodules_and_the_comparison_see_true_values(pair):
    model, quantized = pair
    for name in ("squeeze", "head", "depthwise.0", "project.0"):
        assert sqnr(model.get_submodule(name).weight, quantized.get_submodule(name).weight) > 20
    torch.testing.assert_close(quantized.squeeze.bias, model.squeeze.bias)
    layers = qops.compare(model, quantized, images()).layers
    assert min(min(each.sqnr, each.cumulative) for each in layers) > 15


@pytest.mark.long
def test_a_state_dict_carries_the_gains(pair):
    model, quantized = pair
    other, x = qops.quantize(model, images(2)), images()
    other.load_state_dict(quantized.state_dict())
    assert torch.equal(other(x), quantized(x))
    assert torch.equal(other.head.weight, quantized.head.weight)


def test_some_gains_missing_is_an_error(pair):
    state = pair[1].state_dict()
    del state["depthwise.0.qops_recipe"]
    with pytest.raises(RuntimeError, match=r"depthwise\.0\.qops_recipe"):
        qops.quantize(pair[0], images(2)).load_state_dict(state)


class Unfit(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.first, self.last = read, Mobile().stem, Mobile().depthwise

    def forward(self, x):
        y = self.first(x).relu()
        return self.read(y, self.last)


@pytest.mark.parametrize(
    "read",
    [
        lambda y, layer: layer(y) + y.sqrt(),
        lambda y, layer: layer(y + 1),
        lambda y, layer: layer(y * y),
        lambda y, layer: layer(y.flip(1)),
        lambda y, layer: layer(F.pad(y, (1, 1, 1, 1), value=3.0)),
        lambda y, layer: layer(y.clamp_max(6)),
        lambda y, layer: torch.cat([layer(y), y], 1),
    ],
)
def test_a_reader_that_cannot_take_gains_out_gets_none(read):
    model, x = Unfit(read).eval(), images()
    quantized = qops.quantize(model, [images() for _ in range(4)], dynamic_shapes=False)
    assert sqnr(model(x), quantized(x)) > 10
    assert GAINS not in nodes(quantized, "conv2d")[0].meta


@pytest.mark.parametrize(
    "read",
    [
        lambda y, layer: layer(y),
        lambda y, layer: layer(y) + layer(2 * y),
        lambda y, layer: layer(F.max_pool2d(y, 2) * 0.5),
        lambda y, layer: layer(F.interpolate(y, scale_factor=2, mode="bilinear")),
        lambda y, layer: layer(F.pad(y, (1, 1, 1, 1), mode="reflect")),
    ],
)
def test_gains_pass_through_what_keeps_channels_apart(read):
    model, x = Unfit(read).eval(), images()
    quantized = qops.quantize(model, [images() for _ in range(4)], dynamic_shapes=False)
    assert gains_of(quantized)[0].max() > 8
    assert sqnr(model(x), quantized(x)) > 25


def test_a_bias_is_stored_with_its_gains_and_reads_without():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), Mobile().depthwise).eval()
    model[0].weight *= torch.logspace(1, -1, 8).view(-1, 1, 1, 1)
    quantized, other = (
        qops.quantize(model, [images() for _ in range(4)]),
        qops.quantize(model, images(2)),
    )
    assert gains_of(quantized)[0].max() > 4
    assert not nodes(quantized, "mul")
    other.load_state_dict(quantized.state_dict())
    torch.testing.assert_close(other[0].bias, model[0].bias)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8), (8, 12, 12)),
        (lambda: nn.Conv2d(8, 12, (3, 2), 2, dilation=2, groups=2), (8, 12, 12)),
        (lambda: nn.Conv2d(8, 8, 3, padding="same"), (8, 12, 12)),
        (lambda: nn.Linear(48, 16), (40, 48)),
    ],
)
def test_weights_are_rounded_to_fit_inputs_that_correlate(layer, shape, monkeypatch):
    def inputs():
        return torch.rand(8, 1, *[1] * (len(shape) - 1)) + 0.05 * torch.randn(8, *shape)

    def error():
        quantized = qops.quantize(model, data)
        step = model.weight.flatten(1).abs().amax(1) / 127
        assert ((quantized.weight - model.weight).flatten(1).abs() <= 1.001 * step[:, None]).all()
        return (
            torch.func.functional_call(model, {"weight": quantized.weight.clone()}, x) - model(x)
        ).norm()

    model, data, x = layer(), [inputs() for _ in range(8)], inputs()
    fitted = error()
    monkeypatch.setattr(gptq, "LONGEST_SUM", 0)
    assert fitted < 0.7 * error()


class Awkward(nn.Module):
    """Keeps state, picks samples by index, and pads by a size."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Mobile().stem, Mobile().depthwise
        self.last = nn.Parameter(torch.randn(2, 8, 3, 3))
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x, picks):
        y = self.second(self.first(x).relu())
        self.mean.copy_(y.mean())
        return F.conv2d(y, self.last, padding=x.shape[2] // 8)[picks]


@pytest.mark.parametrize("picks", [[0, 1, 0], [3, 2, 1, 0]])
def test_the_gradients_leave_no_mark_and_may_fail(picks):
    model, picks = Awkward().eval(), torch.tensor(picks)
    quantized = qops.quantize(model, [(images(), picks) for _ in range(4)])
    assert not any(each.requires_grad for each in quantized.buffers())
    x = images()
    assert sqnr(model(x, picks), quantized(x, picks)) > 10
