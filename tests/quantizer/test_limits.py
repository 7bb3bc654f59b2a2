"""NaN, or an input far out of range, gets the float answer or an error, and never a quiet one."""

import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_patterns
import qops
from qops import QuantizationWarning
from qops.quantizer.runtime import checks
from qops.quantizer.runtime.part import parts_of
from tests.contract import unfused
from tests.quantizer.graphs import sqnr

pytestmark = [pytest.mark.filterwarnings("error::qops.QuantizationWarning"), pytest.mark.slow]

FAR = "the argument 'pixels' holds NaN or values far beyond its calibrated range"


class Photos(nn.Module):
    def __init__(self, prepare=lambda m, x: x):
        super().__init__()
        self.prepare, self.head, self.tail = prepare, nn.Conv2d(3, 8, 3), nn.Conv2d(8, 5, 3)
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1))

    def features(self, pixels):
        return self.head(self.prepare(self, pixels)).relu()

    def forward(self, pixels):
        return self.tail(self.features(pixels))


class Remembering(Photos):
    def forward(self, pixels):
        self.last = super().forward(pixels)
        return self.last


def _loaded(quantized):
    qops.save(quantized, file := io.BytesIO())
    return qops.load(file)


def _hooked(quantized):
    quantized.tail.register_forward_hook(lambda *_: None)
    return quantized


def _compiled(quantized):
    return torch.compile(quantized, backend="eager")


ROUTES = {
    "plain": lambda quantized: quantized,
    "loaded": _loaded,
    "hooked": _hooked,
    "compiled": _compiled,
    "hooked and compiled": lambda quantized: _compiled(_hooked(quantized)),
    "in a compiled function": lambda quantized: _compiled(lambda x: quantized(x) * 1),
}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def _quantized(model):
    return qops.quantize(model, torch.rand(8, 3, 12, 12).split(2))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.oldest
def test_every_call_is_checked(route):
    model, x = Photos(), torch.rand(2, 3, 12, 12)
    call, holed = ROUTES[route](_quantized(model)), x.clone()
    holed[1, 2, 11, 11] = torch.nan
    usual = call(x)
    for _ in range(2):
        with pytest.warns(QuantizationWarning, match=FAR):
            assert sqnr(model(255 * x), call(255 * x)) > 35
        with pytest.warns(QuantizationWarning, match=FAR):
            assert torch.equal(call(holed).isnan(), model(holed).isnan())
        assert torch.equal(call(x), usual)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda m, x: (x - m.mean) * 255,
        lambda m, x: (x * -2 + 1) / m.mean,
        lambda m, x: F.pad(x, (0, 2, 0, 2), mode="reflect").flip(1)[:, :, 1:],
        lambda m, x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    ],
)
@pytest.mark.long(but=["*0"])
def test_the_range_is_followed_back_to_the_argument(prepare):
    model, x = Photos(prepare), torch.rand(2, 3, 12, 12)
    quantized = _quantized(model)
    for ordinary in (x, torch.zeros_like(x), x / 50, 1.2 * x - 0.1):
        assert sqnr(unfused(quantized, ordinary), quantized(ordinary)) > 40
    with pytest.warns(QuantizationWarning, match=FAR):
        assert sqnr(model(255 * x), quantized(255 * x)) > 35


@pytest.mark.parametrize(
    "prepare",
    [lambda m, x: x / x.amax(), lambda m, x: (x * 100).sin()],
)
def test_a_model_that_tames_its_input_takes_any_number(prepare):
    model, x = Photos(prepare), 255 * torch.rand(2, 3, 12, 12)
    quantized = _quantized(model)
    assert sqnr(model(x), quantized(x)) > 25
    x[0, 0, 0, 0] = torch.nan
    with pytest.warns(QuantizationWarning, match="'pixels' holds NaN, so"):
        assert quantized(x).isnan().any()


def test_channels_that_are_not_rounded_may_have_any_range():
    model, x = Photos(lambda m, x: x[:, :3]), torch.rand(8, 4, 12, 12)
    x[:, 3] *= 1000
    assert sqnr(model(x), qops.quantize(model, [x])(x)) > 30


@pytest.mark.parametrize("form", [{"dtype": torch.half}, {"memory_format": torch.channels_last}])
def test_other_forms_of_the_input(form):
    x = torch.rand(2, 3, 12, 12).to(**form)
    quantized = _quantized(Photos()).to(x.dtype)
    quantized(x)
    x[1, 1, 5, 5] = torch.inf
    with pytest.warns(QuantizationWarning, match=FAR):
        assert not quantized(x).isfinite().all()


def _exported(quantized, x, **options):
    torch.export.save(torch.export.export(quantized, (x,), **options), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


IN_GRAPH = {
    "exported": _exported,
    "exported strictly": lambda quantized, x: _exported(quantized, x, strict=True),
    "hooked and exported": lambda quantized, x: _exported(_hooked(quantized), x),
    "computed in a compiled function": lambda quantized, _: _compiled(lambda x: quantized(x * 1)),
    "fused": lambda quantized, _: torch.compile(lambda x: quantized(x + 0.01), backend="qops"),
    "a compiled method": lambda q, _: _compiled(lambda x: q.tail(q.features(x))),
}


@pytest.mark.parametrize("route", IN_GRAPH)
@pytest.mark.long(but=["exported", "computed in a compiled function"])
def test_a_graph_checks_what_no_guard_can(route):
    model, x = Photos(), torch.rand(2, 3, 12, 12)
    call, holed = IN_GRAPH[route](_quantized(model), x), x.clone()
    holed[1, 2, 11, 11] = torch.nan
    for bad in (255 * x, holed):
        assert sqnr(model(x), call(x)) > 25
        with pytest.raises(RuntimeError, match=r"('pixels'|'head') holds NaN or values far beyond"):
            call(bad)


@pytest.mark.long
@pytest.mark.parametrize("route", ["exported", "computed in a compiled function"])
def test_a_graph_checks_bytes_too(route):
    model, dark = Photos(lambda m, x: x.float() / 255), torch.randint(20, (8, 3, 12, 12)).byte()
    call = IN_GRAPH[route](qops.quantize(model, [dark]), dark)
    assert sqnr(model(dark), call(dark)) > 25
    with pytest.raises(RuntimeError, match=FAR):
        call(12 * dark)


def test_a_method_raises_an_error():
    quantized, x = _quantized(model := Photos()), torch.rand(2, 3, 12, 12)
    assert sqnr(model.features(x), quantized.features(x)) > 30
    with pytest.raises(ValueError, match="the input of 'head' holds NaN or values far beyond"):
        quantized.features(255 * x)


def test_each_part_checks_its_own_input():
    model, x = Remembering(), 255 * torch.rand(2, 3, 12, 12)
    with pytest.warns(QuantizationWarning, match="do not trace whole"):
        quantized = _quantized(model)
    with pytest.warns(QuantizationWarning, match="the argument 'input' of '(head|tail)'"):
        assert sqnr(model(x), quantized(x)) > 35


class InParts(Photos):
    def forward(self, pixels):
        self.last = self.tail(self.head(pixels.to(self.head.weight) * 2).relu())
        return self.last


@pytest.mark.parametrize("route", ["compiled", "exported", "loaded and compiled"])
@pytest.mark.long(but=["compiled"])
def test_a_graph_checks_the_part_that_reads_the_input(route):
    model, x = InParts(), torch.rand(2, 3, 12, 12)
    with pytest.warns(QuantizationWarning, match="do not trace whole"):
        quantized = _quantized(model)
    if route.startswith("loaded"):
        qops.save(quantized, file := io.BytesIO())
        quantized = qops.load(file, InParts())
    assert {path for path, part in parts_of(quantized).items() if part.is_entrance} == {"head"}
    call = _exported(quantized, x) if route == "exported" else _compiled(quantized)
    assert sqnr(model(x), call(x)) > 25
    with pytest.raises(RuntimeError, match="of 'head' holds NaN or values far beyond"):
        call(255 * x)


@pytest.mark.long
def test_an_export_still_writes_to_its_argument():
    model, x = Photos(lambda m, x: x.sub_(m.mean)), torch.rand(2, 3, 12, 12)
    call, ours, theirs = _exported(_quantized(model), x.clone()), x.clone(), x.clone()
    assert sqnr(model(theirs), call(ours)) > 25
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("route", ["fused", "fused and frozen"])
@pytest.mark.long
def test_fuse_keeps_the_assertion_and_drops_the_copy(route):
    model, x = Photos(), torch.rand(2, 3, 12, 12)
    program = torch.export.export(_quantized(model), (x,))
    fused = inductor_patterns.fuse(program, freeze=route != "fused")
    assert "index_select" in str(program.graph)
    assert "index_select" not in str(fused.graph)
    assert sqnr(model(x), fused.module()(x)) > 25
    with pytest.raises(RuntimeError, match=FAR):
        fused.module()(255 * x)


@pytest.mark.parametrize("kind", ["floats", "hooked", "bytes", "NaN alone"])
@pytest.mark.long(but=["floats"])
def test_onnx_runtime_refuses_it_too(kind):
    runtime = pytest.importorskip("onnxruntime")
    prepare = {"bytes": lambda m, x: x.float() / 255, "NaN alone": lambda m, x: x.sin()}
    model, x = Photos(prepare.get(kind, lambda m, x: x)), torch.rand(2, 3, 12, 12)
    x, holed = (20 * x).byte() if kind == "bytes" else x, x.clone()
    holed[1, 1, 5, 5] = torch.nan
    quantized = qops.quantize(model, [x])
    exported = torch.onnx.export(_hooked(quantized) if kind == "hooked" else quantized, (x,))
    session = runtime.InferenceSession(exported.model_proto.SerializeToString())
    assert sqnr(model(x), torch.from_numpy(session.run(None, {"pixels": x.numpy()})[0])) > 25
    for bad in {"bytes": [12 * x], "NaN alone": [holed]}.get(kind, [12 * x, holed]):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"pixels": bad.numpy()})


def test_a_whole_graph_names_the_argument_in_its_error():
    compiled = torch.compile(_quantized(Photos()), backend="eager", fullgraph=True)
    compiled(x := torch.rand(2, 3, 12, 12))
    with pytest.raises(RuntimeError, match=FAR):
        compiled(255 * x)


def test_explain_gives_the_reason():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantizationWarning)
        report = inductor_patterns.explain(_quantized(Photos()), 255 * torch.rand(2, 3, 12, 12))
    assert FAR in report.routes[0].reason


LATER = {
    "plain": ROUTES["plain"],
    "compiled": _compiled,
    "computed in a compiled function": lambda q: IN_GRAPH["computed in a compiled function"](q, 0),
    "fused": lambda quantized: IN_GRAPH["fused"](quantized, 0),
    "a compiled method": lambda quantized: IN_GRAPH["a compiled method"](quantized, 0),
}


@pytest.mark.parametrize("route", LATER)
@pytest.mark.parametrize("fault", [255, torch.nan])
@pytest.mark.long(but=["*255-plain", "*nan-computed*"])
def test_on_cuda_a_later_call_warns(device, route, fault, monkeypatch):
    """The CPU is treated as a GPU too."""
    monkeypatch.setattr(checks, "ASYNCHRONOUS", (device.type,))
    call = LATER[route](_quantized(Photos()).to(device))
    x = torch.rand(2, 3, 12, 12, device=device)
    usual = call(x)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        for each in (x, fault * x, x, x, x):
            call(each).cpu()
    assert [n for n in notes if "a recent call's result was wrong, since" in str(n.message)]
    assert torch.equal(call(x), usual)


def test_a_first_layer_still_checks_after_its_weight_is_written():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))
    quantized = qops.quantize(model, [x := torch.rand(4, 3, 8, 8)])
    quantized[0].weight.data *= 0.5
    with pytest.raises(ValueError, match="the input of '0'"):
        quantized[0](255 * x)
