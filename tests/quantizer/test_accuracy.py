import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qops
from tests.contract import unfused
from tests.quantizer.graphs import Net, conv, followed, norm, outline, sqnr

pytestmark = pytest.mark.slow


def sensitive():
    """Layer 4 reads one channel that is 300 times larger than those it needs."""
    model = nn.Sequential(*(layer for _ in range(4) for layer in (conv(), nn.ReLU(True))))
    with torch.no_grad():
        model[2].weight[0] *= 300
        model[4].weight[:, 0] /= 300
        for layer in model[::2]:
            layer.bias.zero_()
    return model


def test_finds_the_layer_whose_skipping_restores_accuracy(x, tmp_path):
    model = sensitive()
    quantized = qops.quantize(model, [x], precision="int8")
    report = qops.compare(model, quantized, x.split(1)[::-1])
    assert [layer.name for layer in report.layers] == ["0", "2", "4", "6"]
    assert report.worst.name == "4"
    assert all(layer.sqnr > 30 for layer in report.layers if layer is not report.worst)
    assert report.layers[-1].cumulative == pytest.approx(report.sqnr)
    assert report.sqnr == pytest.approx(sqnr(model(x), unfused(quantized, x)), abs=0.01)
    assert report.sqnr < 15
    assert [line.split()[0] for line in str(report).splitlines() if "worst" in line] == ["4"]
    assert sqnr(model(x), qops.quantize(model, [x], skip=[report.worst.name])(x)) > 30

    pytest.importorskip("matplotlib")
    report.save_chart(tmp_path / "chart.svg")
    assert "Worst layer: 4" in (tmp_path / "chart.svg").read_text()


@pytest.mark.long
def test_each_name_skips_its_own_layer(x):
    def forward(m, x):
        y = m.n(m.a(m.a(x)))
        return m.c(F.pixel_shuffle(m.block(y) * y, 2))

    block = Net(lambda m, x: m.b(x).relu() + x, b=conv())
    model = Net(forward, a=conv(), n=norm(), block=block, c=conv(1))
    report = qops.compare(model, qops.quantize(model, [x]), x)
    names = [layer.name for layer in report.layers]
    inner = ["block.b", "block:add", ":mul", ":pixel_shuffle"]
    assert names == ["a:conv2d", "a:conv2d_1", *inner, "c"]
    assert min(layer.sqnr for layer in report.layers) > 30
    for name in ("a:conv2d_1", "block.b", ":pixel_shuffle"):
        rest = qops.compare(model, qops.quantize(model, [x], skip=[name]), x).layers
        assert [layer.name.partition(":conv")[0] for layer in rest].count("a") == 2 - ("a:" in name)
        assert name not in [layer.name for layer in rest]


def test_a_row_covers_its_residual_add_and_folded_constants(x):
    model = Net(lambda m, x: (m.a(x) + m.k + x).relu(), a=conv(), k=torch.randn(4, 1, 1))
    (layer,) = qops.compare(model, qops.quantize(model, [x]), x).layers
    assert layer.ops == "conv2d+add+relu"
    assert layer.sqnr > 35
    skipping = qops.quantize(followed(model, x), [x], skip=["0:add"])
    assert outline(skipping) == "Q conv2d add Q relu Q linear"


def test_a_skipped_norm_is_not_counted_as_error(x):
    model = nn.Sequential(conv(), norm())
    assert qops.compare(model, qops.quantize(model, [x], skip=["1"]), x).worst.sqnr > 35


def test_dynamic_layers():
    model = Net(lambda m, x: m.b(m.a(x)[0]), a=nn.LSTM(8, 8), b=nn.Linear(8, 4))
    x = torch.randn(5, 2, 8)
    report = qops.compare(model, qops.quantize(model, x, dynamic=True), x)
    assert [(layer.name, layer.ops) for layer in report.layers] == [("a", "lstm"), ("b", "linear")]
    assert all(30 < layer.sqnr < 70 for layer in report.layers)


def test_bad_arguments(x):
    model = nn.Sequential(conv())
    quantized = qops.quantize(model, [x])
    with pytest.raises(ValueError, match="quantized_model must be"):
        qops.compare(quantized, model, x)
    with pytest.raises(ValueError, match="float_model lacks"):
        qops.compare(conv(), quantized, x)
    with pytest.raises(ValueError, match="inputs is empty"):
        qops.compare(model, quantized, [])


def test_compare_with_a_layer_that_ends_in_integers(x):
    def forward(m, x):
        return m.a(x), F.interpolate(x[:, :1].abs(), size=(4, 4)).to(torch.bool), x.argmax(1)

    model = Net(forward, a=conv())
    assert qops.compare(model, qops.quantize(model, [x]), x).layers[0].sqnr > 30
