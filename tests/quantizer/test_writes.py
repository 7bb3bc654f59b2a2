"""On a GPU, a write to a folded tensor takes effect at once, and usually nothing waits."""

import copy
import ctypes
import io
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import qops
from qops.quantizer.runtime import checks, writes
from qops.quantizer.runtime.part import parts_of
from qops.spec import gpus
from tests.quantizer.graphs import Net, conv, norm, sqnr

pytestmark = [pytest.mark.filterwarnings("error::qops.QuantizationWarning"), pytest.mark.slow]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(writes, "_say_once", (messages := []).append)
    return messages


@pytest.fixture
def on_a_gpu(device, monkeypatch):
    """A float body, its quantized twin and their input. The CPU is treated as a GPU too."""
    monkeypatch.setattr(checks, "ASYNCHRONOUS", (device.type,))
    body = nn.Sequential(conv(), norm(), nn.ReLU()).eval().to(device)
    x = torch.randn(2, 4, 8, 8, device=device)
    return body, qops.quantize(body, [x]), x


def _saved(body):
    torch.save(body.state_dict(), io.BytesIO())
    return body


WRITES = {
    "through data": lambda norm: norm.weight.data.mul_(0.5),
    "in place": lambda norm: norm.running_mean.add_(0.5),
    "other memory": lambda norm: setattr(norm.weight, "data", norm.bias.data),
    "after a save": lambda norm: _saved(norm).weight.data.mul_(0.5),
    "before another watch": lambda norm: writes.FoldedTensors({"": norm.weight.data.mul_(0.5)}),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.long(but=["*-through data"])
def test_on_a_busy_gpu_a_write_has_its_effect_at_once(on_a_gpu, name):
    body, quantized, x = on_a_gpu
    compiled = torch.compile(quantized, backend="eager", fullgraph=True)
    before = compiled(x)
    if x.is_cuda:
        torch.cuda._sleep(10**8)
    for each in (body, quantized):
        WRITES[name](each[1])
    found, expected = (quantized(x), compiled(x)), body(x)
    assert sqnr(expected, before) < 25
    assert min(sqnr(expected, each) for each in found) > 25


@pytest.mark.oldest
def test_a_call_waits_for_the_gpu_only_once_an_address_is_out(on_a_gpu, tmp_path):
    _, quantized, x = on_a_gpu

    def waits(model):
        model(x)
        with mock.patch.object(torch, "equal", wraps=torch.equal) as compare:
            model(x)
        return compare.called

    qops.save(quantized, tmp_path / "model.qops")
    assert not waits(quantized)
    assert not waits(torch.compile(quantized, backend="eager", fullgraph=True))
    assert waits(_saved(quantized))
    assert not waits(copy.deepcopy(quantized))
    quantized.load_state_dict(copy.deepcopy(quantized.state_dict()))
    assert not waits(quantized)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.oldest
@pytest.mark.long
def test_an_export_sees_a_write_that_no_call_has(on_a_gpu, strict):
    body, quantized, x = on_a_gpu
    before = torch.export.export(_saved(quantized), (x,), strict=strict)
    assert "batch_norm" not in str(before.graph)
    for each in (body, quantized):
        WRITES["through data"](each[1])
    assert sqnr(body(x), before.module()(x)) < 25
    warnings.filterwarnings("ignore", ".*a strict export has float layers")
    assert sqnr(body(x), torch.export.export(quantized, (x,), strict=strict).module()(x)) > 25


def test_a_capture_that_cannot_compare_takes_the_models_own_code(on_a_gpu, monkeypatch, said):
    body, quantized, x = on_a_gpu
    part, other = parts_of(quantized)[""], copy.deepcopy(quantized)
    with monkeypatch.context() as capture:
        capture.setattr(gpus, "is_capturing", lambda _: True)
        assert part.reason() is None  # Another model's new marks are no cause for doubt.
    _saved(quantized)(x), other(x)
    for each in (body, quantized):
        WRITES["through data"](each[1])
    monkeypatch.setattr(gpus, "is_capturing", lambda _: True)
    monkeypatch.setattr(writes._OnGpu, "_compare", None)
    assert sqnr(body(x), quantized(x)) > 25
    assert "capture cannot wait" in said[-1]


def test_a_write_to_an_outside_tensor_is_seen_through_an_early_address(monkeypatch, said):
    monkeypatch.setattr(checks, "ASYNCHRONOUS", ("cpu",))
    shift, x = torch.zeros(1), torch.randn(2, 4, 8, 8)
    elsewhere = ctypes.c_float.from_address(shift.data_ptr())
    model = Net(lambda m, x: m.a(x) + shift, a=conv())
    quantized = qops.quantize(model, [x])
    assert parts_of(quantized)[""].reason() is None
    assert "reads 'shift' from outside" in said[-1]
    elsewhere.value = 1.0
    assert sqnr(model(x), quantized(x)) > 25
