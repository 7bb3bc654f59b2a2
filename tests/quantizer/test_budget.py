"""An accuracy budget keeps the layers in float that it needs, and no others."""

import io

import pytest
import torch
from torch import nn

import inductor_patterns
import qops
from qops.quantizer.evaluation import mixed_precision
from qops.quantizer.watching import Visit
from tests.quantizer.graphs import sqnr

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*far from the float:qops.QuantizationWarning"),
    pytest.mark.slow,
]


class Brittle(nn.Module):
    """`small` takes the difference of two values that are nearly the same."""

    def __init__(self, branches=False):
        super().__init__()
        self.first, self.wide = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)
        self.small, self.branches = nn.Conv2d(2, 16, 5, bias=False), branches
        self.small.weight.data[:, 1] = -self.small.weight.data[:, 0]

    def forward(self, x):
        if self.branches and x.mean() > 10:
            return x
        close = 100 * x[:, :1].sin() + x[:, 1:].cos()
        return self.wide(self.first(x).relu()).sin() + self.small(close).sin()


def data(count=6):
    return [torch.randn(2, 3, 10, 10) for _ in range(count)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.long(but=["False"])
def test_an_sqnr_keeps_the_one_layer_that_loses_it(branches, logged, recwarn):
    model, batches = Brittle(branches), data()
    assert qops.compare(model, qops.quantize(model, batches, precision="int8"), batches).sqnr < 20
    quantized = qops.quantize(model, iter(batches), min_sqnr=30, precision="int8")
    assert qops.compare(model, quantized, batches).sqnr >= 30
    ((name, share),) = quantized.qops_float_layers
    work = 36 * 16 * 50, 64 * 16 * 27 + 36 * 16 * 144
    assert (name, share) == ("small", pytest.approx(work[0] / sum(work)))
    assert f"{share:.1%} of the work: 'small'" in logged.getvalue()
    report = inductor_patterns.explain(quantized, batches[0])
    assert report.int8_share == pytest.approx(1 - share)


def test_a_metric_and_what_can_be_done_with_the_result():
    model, (x, *batches) = Brittle(), data()

    def metric(each):
        return -(each(x) - model(x)).abs().mean()

    quantized = qops.quantize(model, batches, metric=metric, max_drop=0.01, precision="int8")
    assert metric(quantized) >= -0.01
    names = [name for name, _ in quantized.qops_float_layers]
    assert names == ["small"]
    other = qops.quantize(model, 2 * x, skip=names)
    other.load_state_dict(quantized.state_dict())
    qops.save(quantized, file := io.BytesIO())
    loaded = qops.load(file)
    assert loaded.qops_float_layers == quantized.qops_float_layers
    assert all(torch.equal(each(x), quantized(x)) for each in (other, loaded))


def test_a_budget_beyond_what_sixteen_bits_give():
    model, batches = Brittle(), data()
    quantized = qops.quantize(model, batches, min_sqnr=43)
    report = qops.compare(model, quantized, batches)
    assert report.sqnr >= 43
    assert [name for name, _ in quantized.qops_float_layers] == ["small"]
    assert 16 in [layer.bits for layer in report.layers]


@pytest.mark.parametrize("by_metric", [False, True])
def test_a_budget_widens_before_it_keeps_a_layer_in_float(by_metric):
    model, batches = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(3))), data()
    x = torch.cat(batches)
    least = sqnr(model(x), qops.quantize(model, batches)(x)) + 3
    metric = {"metric": lambda m: min(sqnr(model(x), m(x) + 1e-9), least), "max_drop": 0}
    quantized = qops.quantize(model, batches, **(metric if by_metric else {"min_sqnr": least}))
    assert sqnr(model(x), quantized(x)) >= least
    assert quantized.qops_float_layers == []
    assert 16 in [layer.bits for layer in qops.compare(model, quantized, batches).layers]


def test_a_budget_that_holds_changes_nothing():
    model, batches = Brittle(), data()
    quantized = qops.quantize(model, batches, min_sqnr=-10)
    assert quantized.qops_float_layers == []
    assert torch.equal(quantized(batches[0]), qops.quantize(model, batches)(batches[0]))


def test_a_dynamic_model():
    model, x = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64)), torch.randn(9, 8)
    model[0].weight[:, 0], x[:, 0] = 0, 200
    quantized = qops.quantize(model, x, dynamic=True, min_sqnr=30)
    assert [name for name, _ in quantized.qops_float_layers] == ["0"]
    assert sqnr(model(x), quantized(x)) >= 30


def test_a_budget_that_cannot_be_met_warns():
    scores = iter([1.0] + [0.0] * 100)
    with pytest.warns(qops.QuantizationWarning) as caught:
        qops.quantize(Brittle(), data(2), metric=lambda _: next(scores), max_drop=0.5)
    assert "not met: its metric drops by 1, more than max_drop=0.5" in str(caught[0].message)


def test_the_kept_batches_are_bounded_and_spread(monkeypatch):
    monkeypatch.setattr(mixed_precision, "_MOST_BYTES", 40)
    kept = mixed_precision.Budget(10, None, None)
    for index in range(100):
        kept.sample(Visit("", ((torch.tensor(float(index)),), {})))
    assert [int(visit.call[0][0]) for visit in kept.visits] == list(range(0, 100, 16))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_sqnr": "30"}, "min_sqnr must be a finite number"),
        ({"min_sqnr": torch.inf}, "min_sqnr must be a finite number"),
        ({"metric": len}, "metric and max_drop"),
        ({"max_drop": 1}, "metric and max_drop"),
        ({"metric": 1, "max_drop": 1}, "metric must be a function"),
        ({"metric": len, "max_drop": -1}, "max_drop must not be negative"),
        ({"metric": lambda _: None, "max_drop": 1}, "what metric returns"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qops.quantize(nn.Linear(2, 2), torch.randn(3, 2), **options)


def test_each_result_meets_the_budget():
    class Two(Brittle):
        def forward(self, x):
            return 1000 * self.first(x), self.small(100 * x[:, :1].sin() + x[:, 1:].cos())

    model, batches = Two(), data()
    quantized = qops.quantize(model, batches, min_sqnr=30, precision="int8")
    assert [name for name, _ in quantized.qops_float_layers] == ["small"]
    assert sqnr(model(batches[0]), quantized(batches[0])) >= 30
