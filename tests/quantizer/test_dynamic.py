import io

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import qops
from tests.contract import unfused
from tests.quantizer.graphs import Net, nodes, outline, reads, sqnr

pytestmark = pytest.mark.oldest

ROUNDING = "choose_qparams_per_token_asymmetric quantize_per_token"


def saved_size(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return file.tell()


def test_linear_finds_its_range_at_run_time():
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64))
    quantized = qops.quantize(model, (torch.zeros(1, 128),), dynamic=True)
    assert outline(quantized) == " relu ".join([f"{ROUNDING} linear"] * 2)
    assert all(reads(n) == ["int8", "weight", "float"] for n in nodes(quantized, "linear"))
    compiled = torch.compile(quantized, backend="eager", fullgraph=True)
    for x in (torch.randn(1, 128), 1000 * torch.randn(32, 128)):
        assert sqnr(model(x), compiled(x)) > 30
    assert saved_size(model) > 3 * saved_size(quantized)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5},
        {"proj_size": 48},
    ],
)
def test_lstm_stores_only_its_weights_as_int8(options, state):
    model = nn.LSTM(64, 96, **options).eval()

    def inputs(batch, length):
        x = torch.randn((batch, length, 64) if model.batch_first else (length, batch, 64))
        return (x, tuple(map(torch.randn_like, model(x)[1]))) if state else (x,)

    quantized = qops.quantize(model, inputs(1, 5), dynamic=True)
    (lstm,) = nodes(quantized, "lstm")
    assert lstm.target is torch.ops.qops.lstm.default
    assert "Q" not in outline(quantized)
    stored = [quantized.get_buffer(weight.target).dtype for weight in lstm.args[3]]
    assert stored == [torch.int8 for p in model.parameters() if p.ndim == 2]
    for args in (inputs(1, 1), inputs(3, 40), inputs(2, 1)):
        assert sqnr(model(*args), quantized(*args)) > 30
    assert saved_size(model) > 3 * saved_size(quantized)


def test_lstm_takes_any_length_after_export_and_loading():
    model = nn.LSTM(8, 16, 2, batch_first=True).eval()
    x = torch.randn(2, 5, 8)
    quantized = qops.quantize(model, (x,), dynamic=True)
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(quantized, (x,), dynamic_shapes=(free,))
    torch.export.save(program, file := io.BytesIO())
    loaded, x = torch.export.load(file).module(), torch.randn(3, 21, 8)
    torch.testing.assert_close(loaded(x), unfused(quantized, x), rtol=0, atol=0)
    assert sqnr(model(x), loaded(x)) > 30


def test_lstm_follows_its_device_and_its_state_dict(device):
    first, second, x = nn.LSTM(8, 8), nn.LSTM(8, 8), torch.randn(4, 8)
    quantized = qops.quantize(first, (x,), dynamic=True).to(device)
    for model in (first, second):
        quantized.load_state_dict(qops.quantize(model, (x,), dynamic=True).state_dict())
        assert sqnr(model(x)[0], quantized(x.to(device))[0].cpu()) > 30


def test_a_skipped_lstm_stays_float():
    model = Net(lambda m, x: m.b(m.a(x)[0])[0], a=nn.LSTM(4, 8), b=nn.LSTM(8, 8))
    quantized = qops.quantize(model, torch.randn(3, 2, 4), dynamic=True, skip=["a"])
    assert [node.target.namespace for node in nodes(quantized, "lstm")] == ["aten", "qops"]


def test_other_recurrent_layers_stay_float_at_any_length():
    model = Net(lambda m, x: m.b(m.a(x)[0]), a=nn.GRU(4, 8, batch_first=True), b=nn.Linear(8, 2))
    quantized = qops.quantize(model, torch.randn(1, 3, 4), dynamic=True)
    assert set(reads(nodes(quantized, "gru")[0])) == {"float"}
    x = torch.randn(2, 11, 4)
    assert sqnr(model(x), quantized(x)) > 30


def test_packed_sequences_are_declined():
    x = torch.randn(3, 2, 4)
    inner = Net(lambda m, x: m.a(pack_padded_sequence(x, [3, 2]))[1], a=nn.LSTM(4, 4))
    packed = pack_padded_sequence(x, [3, 2])
    for model, example in [(inner, x), (inner.a, packed), (inner.a, (packed,))]:
        with pytest.raises(ValueError, match="packed sequences"):
            qops.quantize(model, example, dynamic=True)
