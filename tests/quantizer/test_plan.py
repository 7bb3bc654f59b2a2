import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qops
from tests.quantizer.graphs import Net, checked, conv, followed, nodes, outline, reads, sqnr


def up(x, mode):
    return F.interpolate(x, scale_factor=2, mode=mode)


def case(expected, function):
    return pytest.param(function, expected, id=expected.replace(" ", "-"))


@pytest.mark.parametrize("inplace", [False, True])
def test_every_activation_joins_its_layer(x, inplace):
    kinds = {
        "relu": nn.ReLU(inplace),
        "hardtanh": nn.ReLU6(inplace),
        "relu6": Net(lambda _, y: F.relu6(y, inplace)),
        "leaky_relu": nn.LeakyReLU(0.1, inplace),
        "prelu": nn.PReLU(4),
        "sigmoid": Net(lambda _, y: y.sigmoid_() if inplace else y.sigmoid()),
        "hardsigmoid": nn.Hardsigmoid(inplace),
        "hardswish": nn.Hardswish(inplace),
        "silu": nn.SiLU(inplace),
        "gelu": nn.GELU(),
        "tanh": Net(lambda _, y: y.tanh_() if inplace else y.tanh()),
    }
    model = nn.Sequential(*(layer for kind in kinds.values() for layer in (conv(), kind)))
    expected = " ".join(f"conv2d {name} Q" for name in kinds)
    assert outline(checked(followed(model, x), x)) == f"Q {expected} linear"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        case("Q conv2d mul add relu Q", lambda m, x: (m.a(x) * 0.2).add_(x).relu_()),
        case("Q conv2d Q conv2d add Q", lambda m, x: m.a(x) + m.b(x)),
        case("Q conv2d relu Q add Q", lambda m, x: m.a(x).relu() + x),
        case("Q conv2d Q add Q", lambda m, x: torch.add(m.a(x), x, alpha=2)),
        case("Q conv2d hardtanh Q", lambda m, x: F.dropout(m.a(x), training=False).clamp(0, 1)),
        case("Q conv2d pixel_shuffle relu Q", lambda m, x: F.pixel_shuffle(m.a(x), 2).relu()),
        case("Q conv2d Q pixel_shuffle Q", lambda m, x: F.pixel_shuffle(m.a(x), 2)),
        case(
            "Q conv2d Q upsample_nearest2d Q conv2d Q upsample_nearest2d add Q",
            lambda m, x: m.b(up(m.a(x), "nearest")) + up(x, "nearest"),
        ),
        case(
            "Q upsample_bilinear2d upsample_bilinear2d cat Q",
            lambda m, x: torch.cat([up(x, "bilinear"), up(x, "bilinear")], 1),
        ),
        case("Q upsample_bilinear2d Q", lambda m, x: up(x, "bilinear")),
        case("Q conv2d Q cat Q avg_pool2d Q", lambda m, x: F.avg_pool2d(torch.cat([m.a(x), x]), 2)),
        case(
            "Q mean Q conv2d sigmoid Q mul Q",
            lambda m, x: x * m.a(x.mean((-1, -2), keepdim=True)).sigmoid(),
        ),
        case("Q conv2d Q mean Q", lambda m, x: m.a(x).mean(1)),
        case("Q hardswish Q", lambda m, x: F.hardswish(x)),
        case("mul Q conv2d Q", lambda m, x: m.a(x * 2)),
        case("Q add mul Q conv2d Q", lambda m, x: m.a((x + x) * 2)),
        case("Q conv2d add Q sin Q", lambda m, x: (m.a(x) + x).sin()),
    ],
)
def test_where_values_are_rounded(x, function, expected):
    model = followed(Net(function, a=conv(), b=conv()), x)
    assert outline(checked(model, x, precision="int8")) == f"{expected} linear"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        case("Q conv2d add", lambda m, x: m.a(x) + x),
        case("Q conv2d pixel_shuffle", lambda m, x: F.pixel_shuffle(m.a(x), 2)),
        case("Q conv2d cat avg_pool2d", lambda m, x: F.avg_pool2d(torch.cat([m.a(x), x]), 2)),
        case("Q conv2d upsample_bilinear2d", lambda m, x: up(m.a(x), "bilinear")),
        case("Q conv2d sigmoid mul", lambda m, x: x * m.a(x).sigmoid()),
    ],
)
def test_nothing_behind_the_last_layer_is_rounded(x, function, expected):
    quantized = checked(Net(function, a=conv()), x, precision="int8")
    assert outline(quantized) == expected
    assert quantized(x).unique().numel() > min(256, quantized(x).numel() - 8)


def test_a_result_with_a_large_mean_keeps_its_order():
    model, x = nn.Linear(16, 64), torch.randn(500, 16)
    nn.init.constant_(model.bias, -100)
    assert (qops.quantize(model, [x])(x).argmax(1) == model(x).argmax(1)).float().mean() > 0.95


def test_a_result_may_exceed_those_of_calibration():
    model = Net(lambda m, x: m.a(x).sigmoid() * x.shape[-1], a=conv())
    quantized, x = qops.quantize(model, [torch.rand(2, 4, 8, 8)]), torch.rand(2, 4, 8, 80)
    assert sqnr(model(x), quantized(x)) > 40


def test_data_movement_and_views_round_nothing(x):
    def move(m, x):
        y = F.max_pool2d(up(F.pixel_unshuffle(m.a(x), 2), "nearest-exact"), 2)
        y = F.pad(F.pixel_shuffle(y, 2), (1, 1, 1, 1)).chunk(2, 1)[1]
        return y.permute(0, 2, 3, 1).flatten(1)[:, 3:]

    quantized = checked(followed(Net(move, a=conv()), x), x)
    _, *rest = nodes(quantized, "quantize_per_tensor")
    assert len(rest) >= 9
    assert len({node.args[1:] for node in rest}) == 1


@pytest.mark.parametrize(
    ("name", "product", "axis"),
    [
        ("linear", lambda m, x: F.linear(x, m.w.t(), m.b), 0),
        ("mm", lambda m, x: torch.mm(x, m.w), 1),
        ("addmm", lambda m, x: torch.addmm(m.b, x, m.w), 1),
        ("matmul", lambda m, x: x @ m.w, 1),
        ("bmm", lambda m, x: torch.bmm(x[None], m.w[None]), 2),
    ],
)
def test_weights_are_int8_per_output_channel(name, product, axis):
    model = Net(product, w=nn.Parameter(torch.randn(6, 5)), b=nn.Parameter(torch.randn(5)))
    quantized = checked(model, torch.randn(7, 6))
    (layer,) = nodes(quantized, name)
    assert [kind for kind in reads(layer) if kind != "float"] == ["int8", "weight"]
    (weight,) = nodes(quantized, "dequantize_per_channel")
    codes, scales, zeros = (quantized.get_buffer(arg.target) for arg in weight.args[:3])
    assert (codes.dtype, scales.shape, weight.args[3]) == (torch.int8, (5,), axis)
    assert not zeros.any()
    assert ("w" in quantized.state_dict()) == (name == "bmm")  # Its own code reads `w[None]`.


def test_a_float_reader_gets_the_unrounded_value(x):
    def fork(m, x):
        y = m.a(x)
        return m.b(y), y.sin(), y

    quantized = checked(Net(fork, a=conv(), b=conv()), x)
    first, second = nodes(quantized, "conv2d")
    assert reads(second) == ["int8", "weight", "float"]
    assert nodes(quantized, "sin")[0].args[0] is first
    assert quantized(x)[2].unique().numel() > 256


def test_masks_indices_and_biases_are_not_observed():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.keys = nn.Embedding(9, 8), nn.Linear(8, 8)
            self.bias = nn.Parameter(torch.randn(8))

        def forward(self, ids, mask):
            x = self.table(torch.cat([ids + ids, ids], 1))
            keys = self.keys(x * (x > -1).float()) + self.bias.expand(1, x.shape[1], 8)
            return (x @ keys.mT * 0.1 + mask).softmax(-1)

    model, inputs = Attention(), (torch.randint(4, (2, 3)), torch.full((6, 6), -torch.inf).triu(1))
    quantized = qops.quantize(model, [inputs])
    rounded = [node.args[0].name for node in nodes(quantized, "quantize_per_tensor")]
    assert not {"ids", "mask", "cat", "to", "bias", "expand"} & set(rounded)
    assert reads(nodes(quantized, "matmul")[0]) == ["int8", "int8"]
    torch.testing.assert_close(quantized(*inputs), model(*inputs), atol=0.02, rtol=0)


def write_to_slice(m, x):
    y = m.a(x)
    before = m.b(y)
    y[:, :2] = 3
    return m.b(y) + before


def write_through_view(m, x):
    y = m.a(x)
    y[:, :2].relu_()
    return m.b(y)


def write_seen_by_view(m, x):
    y = m.a(x)
    view = y.transpose(2, 3)
    y += x
    return m.b(view)


def write_to_input(m, x):
    return m.a(x.relu_()) + x


@pytest.mark.parametrize(
    "function", [write_to_slice, write_through_view, write_seen_by_view, write_to_input]
)
def test_writes_reach_every_later_reader(x, function):
    quantized = checked(Net(function, a=conv(), b=conv()), x)
    assert all(reads(node)[:2] == ["int8", "weight"] for node in nodes(quantized, "conv2d"))
