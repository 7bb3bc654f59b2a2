import pytest
import torch
from torch import nn

import qops
from qops import QParams, QTensor
from tests.contract import assert_same_layout, dequantize
from tests.ops.cases import lay_out

pytestmark = [pytest.mark.filterwarnings("ignore:LSTM with projections"), pytest.mark.oldest]


class Case:
    """Random arguments, and an `nn.LSTM` that holds the values of their weights."""

    def __init__(self, device, length, batch, inputs, cells, *, zero_points=False, **options):
        torch.manual_seed(0)
        self.model = model = nn.LSTM(inputs, cells, **options).requires_grad_(False).to(device)
        self.x = torch.randn(length, batch, inputs, device=device)
        if model.batch_first:
            self.x = self.x.transpose(0, 1).contiguous()
        count = model.num_layers * (1 + model.bidirectional)
        widths = model.proj_size or cells, cells
        self.state = tuple(torch.randn(count, batch, n, device=device) for n in widths)
        self.biases = [each for each in model.parameters() if each.dim() == 1]
        self.weights = []
        for matrix in (each for each in model.parameters() if each.dim() == 2):
            codes = torch.randint_like(matrix, -128, 128, dtype=torch.int8)
            scale = (0.5 + torch.rand(len(matrix), device=device)) / (127 * cells**0.5)
            zero_point = codes[:, 0] // 8 if zero_points else 0
            self.weights.append(QTensor(codes, QParams(scale, zero_point)))
            matrix.copy_(dequantize(self.weights[-1]))

    def __call__(self, **changes):
        arguments = {key: getattr(self, key) for key in ("x", "state", "weights", "biases")}
        options = {key: getattr(self.model, key) for key in ("bidirectional", "batch_first")}
        output, state = qops.lstm(**{**arguments, **options, **changes})
        return output, *state

    def rounded_reference(self):
        """The documented arithmetic, step by step in float64."""

        def product(rows, name):
            largest = rows.float().abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
            codes = (rows.float() * (torch.full_like(largest, 127) / largest)).round()
            matrix = getattr(model, f"weight_{name}").double()
            return (codes.double() * largest / 127) @ matrix.T + getattr(model, f"bias_{name}", 0)

        model, states = self.model, zip(*self.state, strict=True)
        x, last = self.x.transpose(0, 1) if model.batch_first else self.x, []
        for layer in range(model.num_layers):
            results = []
            for backwards in range(1 + model.bidirectional):
                name, (h, c), steps = f"l{layer}" + "_reverse" * backwards, next(states), {}
                for t in sorted(range(len(x)), reverse=backwards):
                    gates = product(x[t], f"ih_{name}") + product(h, f"hh_{name}")
                    i, f, g, o = gates.chunk(4, -1)
                    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                    h = o.sigmoid() * c.tanh()
                    h = steps[t] = product(h, f"hr_{name}") if model.proj_size else h
                results.append(torch.stack([steps[t] for t in range(len(x))]))
                last.append((h, c))
            x = torch.cat(results, -1)
        state = map(torch.stack, zip(*last, strict=True))
        return x.transpose(0, 1) if model.batch_first else x, *state

    def check(self):
        before, results = [each.clone() for each in self.state], self()
        output, state = self.model(self.x, self.state)
        references = (output, *state), self.rounded_reference()
        for result, eager, exact in zip(results, *references, strict=True):
            assert_same_layout(result, eager)
            assert sqnr(eager, result) > 30
            # Only a rare tie, which fp32 flips, keeps this from being the precision of fp32.
            assert sqnr(exact, result) > 60
        assert all(map(torch.equal, before, self.state))


def sqnr(truth, value):
    return 20 * torch.log10(truth.norm() / (truth - value).norm())


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 1, 1, 1), {}),
        ((3, 2, 16, 32), {"bias": False}),
        ((2, 17, 131, 67), {"zero_points": True}),
        ((3, 2, 5, 12), {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ((2, 3, 9, 20), {"proj_size": 7, "bidirectional": True, "zero_points": True}),
        ((2, 1, 8, 136), {"proj_size": 132, "num_layers": 2}),
    ],
    ids=["least", "no_bias", "odd", "deep", "projected", "wide_projection"],
)
def test_values(provider, sizes, options):
    Case(provider, *sizes, **options).check()


@pytest.mark.native
@pytest.mark.parametrize(
    "sizes", [(100, 1, 33, 64), (11, 7, 64, 15), (3, 48, 4, 17), (2, 97, 8, 8), (3, 1, 5, 261)]
)
def test_around_a_block_of_rows(provider, sizes):
    Case(provider, *sizes, num_layers=3, bidirectional=True).check()


@pytest.mark.native
@pytest.mark.parametrize("batch", [1, 2, 50])
def test_threads_change_nothing(provider, three_threads, batch):
    case = Case(provider, 9, batch, 128, 96, bidirectional=batch < 50)
    results = case()
    torch.set_num_threads(1)
    assert_same(results, case())


def test_any_strides(provider):
    case = Case(provider, 2, 3, 12, 8)
    expected = case()
    for layout in ("strided", "transposed"):
        results = case(
            x=lay_out(case.x, layout),
            state=[lay_out(each, layout) for each in case.state],
            weights=[each.with_data(lay_out(each.data, layout)) for each in case.weights],
            biases=[lay_out(each, "strided") for each in case.biases],
        )
        assert_same(results, expected)


def test_sequences_do_not_affect_each_other(provider):
    case = Case(provider, 2, 5, 8, 8)
    expected = case()
    case.x[:, 1] *= 1e30
    case.x[1, 2, 3], case.x[0, 3, 0] = torch.nan, -torch.inf
    case.x[:, 4] = case.state[0][:, 4] = 0
    results = case()
    assert_same([each[:, 0] for each in results], [each[:, 0] for each in expected])
    assert results[0].isnan().all(2).tolist() == [[0, 0, 0, 1, 0], [0, 0, 1, 1, 0]]
    assert results[0][:, [0, 1, 4]].isfinite().all()


@pytest.mark.native
def test_a_weight_that_changes_is_read_again(provider):
    case = Case(provider, 2, 1, 8, 8)
    case.check()
    case.weights[1].data.data.bitwise_not_()
    case.model.weight_hh_l0.copy_(dequantize(case.weights[1]))
    case.check()


def test_no_steps_or_no_sequences(provider):
    case = Case(provider, 0, 2, 4, 3)
    output, *state = case()
    assert output.shape == (0, 2, 3)
    assert_same(state, case.state)
    assert [each.shape[:2] for each in Case(provider, 5, 0, 4, 3)()] == [(5, 0), (1, 0), (1, 0)]


def test_it_has_no_gradient(device):
    case = Case(device, 1, 1, 4, 4)
    results = case(x=case.x.requires_grad_(), state=[s.requires_grad_() for s in case.state])
    assert not any(each.requires_grad for each in results)


@pytest.mark.native
def test_opcheck(device):
    case = Case(device, 3, 2, 4, 6, proj_size=5, bidirectional=True, batch_first=True)
    weights = [each.data for each in case.weights], [each.qparams.scale for each in case.weights]
    arguments = case.x, *case.state, *weights, [None] * 6, case.biases, True, True
    torch.library.opcheck(torch.ops.qops.lstm.default, arguments)


def test_bad_arguments():
    case = Case("cpu", 3, 2, 4, 6)
    x, (h, c), (first, second) = case.x, case.state, case.weights
    scale = first.qparams.scale
    long = QTensor(torch.zeros(24, 32_769, dtype=torch.int8), first.qparams)
    for message, changes in [
        ("x must be float32", {"x": x.double()}),
        ("x must have 3 dimensions", {"x": x[0]}),
        ("x must have features", {"x": x[..., :0]}),
        ("state must be the pair", {"state": (h,)}),
        ("h must have shape", {"state": (h[:, :1], c[:, :1])}),
        ("h must have shape", {"bidirectional": True}),
        ("h must be on cpu", {"state": (h.to("meta"), c)}),
        ("c must have h's shape", {"state": (h, c[..., :5])}),
        ("c must be float32", {"state": (h, c.half())}),
        ("weights must hold 2", {"weights": [first]}),
        (r"weights\[0\] must have shape \[24, 4\]", {"weights": [second, first]}),
        (r"weights\[0\] must be a QTensor", {"weights": [first.data, second]}),
        (r"weights\[0\] sums", {"x": torch.zeros(3, 2, 32_769), "weights": [long, second]}),
        ("biases must hold 2", {"biases": case.biases[:1]}),
        (r"biases\[1\] must have shape", {"biases": [scale, scale[:1]]}),
        *(
            (rf"weights\[0\]{text}", {"weights": [QTensor(first.data.to(q.dtype), q), second]})
            for text, q in [
                (" must be int8", QParams(scale, 0, torch.uint8)),
                (" must be a QTensor whose scale", QParams(0.1)),
                ("'s scale must have shape", QParams(scale[:5])),
                ("'s zero point", QParams(scale, 3)),
                ("'s zero point", QParams(scale, scale)),
            ]
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{message}"):
            case(**changes)
