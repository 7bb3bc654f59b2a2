"""The quantized model is the user's own: what is done to it, or by it, works as in float."""

import copy
import io
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qops
from inductor_patterns import explain
from tests.contract import unfused
from tests.inductor_patterns.harness import run
from tests.quantizer.graphs import Net, conv, kernels_in, norm, sqnr

pytestmark = [
    pytest.mark.filterwarnings("error::qops.QuantizationWarning"),
    pytest.mark.filterwarnings("ignore:these modules do not trace"),
    pytest.mark.slow,
]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Detector(nn.Module):
    floor = -100.0

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(conv(), norm(), nn.ReLU()), conv()
        self.threshold, self.options, self.label = -100.0, {"gains": [1.0]}, "unread"
        self.mean = torch.zeros(4, 1, 1)

    def features(self, x):
        return self.body(x - self.mean)

    def forward(self, x):
        y = self.head(self.features(x)) * self.options["gains"][0]
        return y.clamp_min(max(self.threshold, self.floor, getattr(self, "late", -100.0)))


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    model = Detector().eval()
    return model, qops.quantize(model, [torch.randn(8, 4, 8, 8)])


@pytest.fixture
def pair(detector):
    return copy.deepcopy(detector)


def test_no_class_changes(pair):
    model, quantized = pair
    assert [type(each) for each in quantized.modules()] == [type(each) for each in model.modules()]
    assert isinstance(quantized.head.weight, torch.Tensor)
    assert {"head.weight_codes", "head.weight_scales", "head.bias"} < quantized.state_dict().keys()


def replace_head(model):
    torch.manual_seed(1)
    model.head = nn.Conv2d(4, 2, 1)


CHANGES = {
    "an attribute": lambda m: setattr(m, "threshold", 0.2),
    "a class's attribute": lambda m: setattr(m, "floor", 0.2),
    "a new attribute": lambda m: setattr(m, "late", 0.2),
    "an item": lambda m: m.options["gains"].__setitem__(0, 0.5),
    "a tensor attribute": lambda m: m.mean.data.add_(0.5),
    "a submodule": replace_head,
    "an appended module": lambda m: m.body.append(nn.Tanh()),
    "a submodule's attribute": lambda m: setattr(m.head, "stride", (2, 2)),
    "a submodule's forward": lambda m: setattr(m.head, "forward", torch.tanh),
    "a weight's data": lambda m: setattr(m.head.weight, "data", m.head.weight.data * 0.5),
    "a weight in place": lambda m: m.head.weight.data.mul_(0.5),
    "a view of a weight": lambda m: m.head.weight[1].zero_(),
    "a weight's item": lambda m: m.head.weight.__setitem__(1, 0.1),
    "an initializer": lambda m: nn.init.constant_(m.head.weight, 0.1),
    "a new weight": lambda m: setattr(m.head, "weight", nn.Parameter(torch.ones(4, 4, 3, 3))),
    "a bias": lambda m: m.head.bias.data.add_(0.1),
    "a folded norm": lambda m: m.body[1].weight.data.mul_(0.5),
    "a norm's statistics": lambda m: m.body[1].running_mean.add_(0.5),
    "training": lambda m: m.body[1].weight.data.mul_(0.1) is m.train(),
    "a hook": lambda m: m.body.register_forward_hook(lambda _, args, y: y / 2),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.long(
    but=["an attribute", "a submodule", "a hook", "a weight*", "a folded norm", "training"]
)
def test_a_change_has_its_effect(pair, x, name):
    model, quantized = pair
    compiled = torch.compile(quantized, backend="eager", fullgraph=True)
    before = compiled(x)
    for each in pair:
        CHANGES[name](each)
    expected = model(x)
    assert before.shape != expected.shape or sqnr(expected, before) < 25
    for call in (quantized, compiled, copy.deepcopy(quantized)):
        assert sqnr(expected, call(x)) > 25
    assert kernels_in(quantized, x)


@pytest.mark.parametrize("name", ["an attribute", "a submodule", "a weight in place", "a hook"])
@pytest.mark.slow
def test_a_change_is_saved_and_exported(pair, x, name):
    model, quantized = pair
    for each in pair:
        CHANGES[name](each)
    qops.save(quantized, file := io.BytesIO())
    assert sqnr(model(x), qops.load(file)(x)) > 25
    assert sqnr(model(x), torch.export.export(quantized, (x,)).module()(x)) > 25


def test_the_trace_serves_until_something_that_it_read_changes(pair, x):
    _, quantized = pair
    quantized.label, quantized.extra = "changed", nn.Linear(2, 2)
    assert kernels_in(quantized, x) == ["program"]
    assert "by a calibrated trace" in str(explain(quantized, x))
    quantized.threshold = 0.5
    assert kernels_in(quantized, x).count("conv2d") == 2
    report = explain(quantized, x)
    assert "layer by layer, since 'threshold' has changed" in str(report)
    assert (report.int8_share, report.routes[0].is_traced) == (1, False)
    quantized.threshold = -100.0
    assert kernels_in(quantized, x) == ["program"]


def test_a_method_and_a_submodule_run_kernels(pair, x):
    model, quantized = pair
    assert kernels_in(quantized.features, x).count("conv2d") == 1
    assert sqnr(model.features(x), quantized.features(x)) > 30
    assert sqnr(model.head(model.features(x)), quantized.head(model.features(x))) > 30
    assert run(quantized.features, x).fused["conv2d"] == 1


def test_unfused_runs_no_kernel(pair, x):
    _, quantized = pair
    with qops.unfused():
        assert not kernels_in(quantized, x) + kernels_in(quantized.features, x)
    assert sqnr(unfused(quantized, x), quantized(x)) > 45


@pytest.mark.parametrize("is_early", [False, True])
def test_a_hook_is_called_once_with_true_values(x, is_early):
    model, seen = nn.Sequential(conv(), nn.ReLU(), conv()), []

    def hook(module, args, result):
        seen.append((args[0], result))

    quantized = None if is_early else qops.quantize(model, [x])
    model[2].register_forward_hook(hook)
    quantized = qops.quantize(model, [x]) if is_early else quantized
    if not is_early:
        quantized[2].register_forward_hook(hook)
    assert all(type(each) is torch.Tensor for pair in seen for each in pair)
    seen.clear()
    model(x), quantized(x)
    assert len(seen) == 2
    assert sqnr(*seen) > 30
    quantized[2]._forward_hooks.clear()
    assert kernels_in(quantized, x) == ["program"]


def test_the_models_own_hooks_run_around_its_trace(x):
    model = nn.Sequential(conv())
    model.register_forward_pre_hook(lambda _, args: (3 * args[0],))
    model.register_forward_hook(lambda _, args, y: y + 1)
    quantized = qops.quantize(model, [x])
    assert kernels_in(quantized, x) == ["program"]
    assert sqnr(model(x), quantized(x)) > 30


class Streaming(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.a, self.effect = conv(), effect
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, state):
        self.effect(self, state, y := self.a(x + state["tail"]))
        return y + self.total


EFFECTS = {
    "a dict": lambda m, state, y: state.update(tail=y / 4),
    "an argument": lambda m, state, y: state["tail"].copy_(y / 4),
    "an attribute": lambda m, state, y: setattr(m, "seen", y),
    "a size": lambda m, state, y: setattr(m, "seen", y.shape[2]),
    "a buffer": lambda m, state, y: m.total.copy_(y.abs().mean()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", EFFECTS)
def test_side_effects_stay(x, name, dtype):
    model, x = Streaming(EFFECTS[name]).to(dtype), x.to(dtype)
    quantized = qops.quantize(model, [(1.5 * x, {"tail": x / 2})])
    states = [{"tail": torch.zeros_like(x)} for _ in range(2)]
    for _ in range(3):
        assert sqnr(model(x, states[0]).float(), quantized(x, states[1]).float()) > 25
    assert kernels_in(quantized, x, copy.deepcopy(states[1]))
    seen = [torch.as_tensor(getattr(each, "seen", 1)).float() for each in (model, quantized)]
    assert sqnr(*seen) > 25


def test_a_weight_that_each_call_changes_stays_float(x):
    def forward(m, x):
        m.a.weight.data *= 0.9
        return m.b(m.a(x))

    model = Net(forward, a=conv(), b=conv())
    with pytest.warns(qops.QuantizationWarning, match="'a' stays in float"):
        quantized = qops.quantize(model, [x])
    for _ in range(3):
        with pytest.warns(qops.QuantizationWarning, match="'a' stays in float"):
            assert sqnr(model(x), quantized(x)) > 30


def test_a_weight_that_each_call_masks_is_rounded_once(x):
    def forward(m, x):
        m.a.weight.data *= m.mask
        return m.a(x)

    model = Net(forward, a=conv(), mask=torch.ones(3, 3).tril())
    quantized = qops.quantize(model, [x])
    assert "conv2d" in kernels_in(quantized, x[0])
    assert kernels_in(quantized, x) == ["program"]
    assert min(sqnr(model(each), quantized(each)) for each in (x, x[0])) > 30


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = conv()

    def forward(self, batch, step):
        return self.a(batch["pixels"] * (1 - step / 100))


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_any_argument_runs_in_int8_at_once(x, kind, monkeypatch):
    model = Timed()
    quantized = qops.quantize(model, [(kind(pixels=x), step) for step in range(12)])
    monkeypatch.setattr(torch.export, "export", None)
    for given in [(UserDict(pixels=x), 1), ({"pixels": x}, 37), ({"pixels": x}, 0.5)]:
        assert kernels_in(quantized, *given)
        assert sqnr(model(*given), quantized(*given)) > 30


def test_calls_beyond_the_last_trace_still_set_the_layers_ranges(x):
    model = Timed()
    quantized = qops.quantize(model, [({"pixels": x}, -step) for step in [*range(10), 900]])
    assert sqnr(model({"pixels": x}, -900), quantized({"pixels": x}, -900)) > 30


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_half_model_that_returns_float32(x, when):
    model = Net(lambda m, x: (m.a(x).float() * 1e6, m.a(x)), a=conv())
    quantized = qops.quantize(model.half() if when == "before" else model, [x]).half()
    results = quantized(x.half())
    assert [each.dtype for each in results] == [torch.float32, torch.float16]
    assert sqnr(model.half()(x.half())[0], results[0]) > 30


def test_a_bfloat16_layer_behind_a_float32_one(x):
    model = Net(lambda m, x: m.b(m.a(x).bfloat16()), a=conv(), b=conv().bfloat16())
    quantized = qops.quantize(model, [x])
    assert quantized(x).dtype == torch.bfloat16
    assert kernels_in(quantized, x) == ["pointwise", "conv2d"] * 2
    assert sqnr(model(x).float(), quantized(x).float()) > 30


def test_constants_on_another_branch(x):
    def forward(m, x):
        taps = torch.tensor([1.0, 2.0, 1.0]) if x.shape[0] > 1 else torch.tensor([-1.0, 0.0, 1.0])
        return F.conv2d(m.a(x), taps.expand(4, 1, 1, 3), groups=4) * (m.k if len(x) > 1 else -m.k)

    model = Net(forward, a=conv(), k=torch.rand(4, 1, 1))
    qops.save(quantized := qops.quantize(model, [x]), file := io.BytesIO())
    for each in (quantized, qops.load(file)):
        assert min(sqnr(model(given), each(given)) for given in (x, x[:1])) > 30


def test_a_builtin_as_a_dtype_leaves_sizes_free(x):
    model = Net(lambda m, x: m.a(x) + torch.arange(x.shape[3], dtype=int), a=conv())
    quantized, other = qops.quantize(model, [x]), torch.randn(3, 4, 5, 11)
    assert "program" in kernels_in(quantized, other)
    assert sqnr(model(other), quantized(other)) > 30


@pytest.mark.long
def test_a_transformer_encoder_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, mask = torch.randn(2, 6, 8), torch.arange(6) >= torch.tensor([[6], [4]])
    quantized = qops.quantize(model, [{"src": x, "src_key_padding_mask": mask}])
    for given in ({"src_key_padding_mask": mask}, {}):
        assert sqnr(model(x, **given)[~mask], quantized(x, **given)[~mask]) > 25
        assert explain(quantized, x, **given).int8_share > 0.8


def test_calibration_may_drive_the_model(x):
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = conv(), nn.Sequential(conv(), nn.ReLU(), conv())

        def decode(self, codes):
            return {"sample": self.decoder(codes / 2)}

        def forward(self, x):
            return self.encoder(x)

    model, given = Coder(), []

    def drive(each):
        given.append(each)
        each.decode(each(x))

    quantized = qops.quantize(model, drive)
    assert [type(each) for each in given] == [Coder]
    assert kernels_in(quantized.decode, model(x)) == kernels_in(quantized, x) == ["program"]
    assert sqnr(model.decode(model(x)), quantized.decode(quantized(x))) > 30
    assert qops.quantize(model, drive, min_sqnr=20).qops_float_layers == []
    with pytest.raises(ValueError, match="calibration did not call the model"):
        qops.quantize(model, lambda each: None)


def test_reordered_lines_take_the_same_state_dict(x):
    def first(m, x):
        a, b = F.max_pool2d(m.a(x).relu() * x, 2), F.max_pool2d(m.b(30 * x).relu() * x, 2)
        return m.c(a), m.d(b)

    def second(m, x):
        b, a = F.max_pool2d(m.b(30 * x).relu() * x, 2), F.max_pool2d(m.a(x).relu() * x, 2)
        d = m.d(b)
        return m.c(a), d

    one, other = (
        qops.quantize(Net(forward, **{name: conv() for name in "abcd"}), [x])
        for forward in (first, second)
    )
    other.load_state_dict(one.state_dict())
    torch.testing.assert_close(other(x), one(x), rtol=0, atol=0)


def test_a_weight_whose_name_looks_generated_is_the_model_s_own():
    weights = nn.ParameterList([torch.randn(6, 8)])
    model = Net(
        lambda m, x: torch.nn.functional.linear(x, m.grounded_maps[0]), grounded_maps=weights
    )
    quantized = qops.quantize(model, [x := torch.rand(9, 8)])
    qops.save(quantized, file := io.BytesIO())
    assert sqnr(model(x), qops.load(file, model)(x)) > 30
    assert quantized.qops_float_layers == []


GAIN, SETTINGS, FLAGS, SHIFT = (
    1.0,
    {"gain": 1.0, "other": 0},
    SimpleNamespace(gain=1.0),
    torch.zeros(1),
)


def _helper(x):
    return x * SETTINGS["gain"] * FLAGS.gain


@pytest.mark.parametrize("change", ["global", "item", "attribute", "tensor", "write", "closure"])
@pytest.mark.oldest
def test_a_variable_outside_the_model_has_its_effect(x, monkeypatch, change):
    factor = 1.0
    monkeypatch.setitem(globals(), "SHIFT", torch.zeros(1))
    model = Net(lambda m, x: _helper(m.a(x)) * GAIN * factor + SHIFT, a=conv())
    quantized = qops.quantize(model, [x], dynamic_shapes=False)
    compiled = torch.compile(quantized, backend="eager", fullgraph=True)
    monkeypatch.setitem(SETTINGS, "other", 1)
    before = compiled(x)
    assert explain(quantized, x).routes[0].is_traced
    if change == "closure":
        factor = 2.0
    else:
        {
            "global": lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
            "item": lambda: monkeypatch.setitem(SETTINGS, "gain", 2.0),
            "attribute": lambda: monkeypatch.setattr(FLAGS, "gain", 2.0),
            "tensor": lambda: monkeypatch.setitem(globals(), "SHIFT", torch.ones(1)),
            "write": lambda: SHIFT.add_(1),
        }[change]()
    assert sqnr(model(x), before) < 15
    for call in (quantized, compiled):
        assert sqnr(model(x), call(x)) > 25


def test_a_small_write_to_a_large_folded_tensor_has_its_effect():
    model = Net(lambda m, x: m.a(x) + m.table[77:81].view(4, 1, 1), a=conv())
    model.register_buffer("table", torch.zeros(100_000))
    quantized = qops.quantize(model, [x := torch.randn(2, 4, 8, 8)], dynamic_shapes=False)
    for each in (model, quantized):
        each.table.data[78] = 5
    assert sqnr(model(x), quantized(x)) > 25
