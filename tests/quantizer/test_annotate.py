import pytest
import torch
from torch import nn

pytest.importorskip("torchao")

from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

import qops
from tests.quantizer.graphs import Net, checked, conv, nodes, norm, op, outline, reads, sqnr

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

aten = torch.ops.aten


class Head(nn.Linear):
    pass


def stack():
    blocks = nn.ModuleList(nn.Sequential(conv(), norm(), nn.ReLU()) for _ in range(2))
    return Net(lambda m, x: m.head(m.blocks[1](m.blocks[0](x)) + x), blocks=blocks, head=Head(8, 3))


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        (["blocks.0.0"], "conv2d relu Q conv2d relu Q add Q linear"),
        ("blocks", "conv2d relu conv2d relu Q add Q linear"),
        (["blocks.*.0", ":add"], "conv2d relu conv2d relu add Q linear"),
        ([nn.Linear], "Q conv2d relu Q conv2d relu add linear"),
        (["blocks.1.1"], "Q conv2d relu Q conv2d Q relu Q add Q linear"),
    ],
)
def test_skip(x, skip, expected):
    # The input's own rounding comes first wherever the add reads it as int8.
    assert outline(checked(stack(), x, skip=skip)).removeprefix("Q ") == expected.removeprefix("Q ")


def test_skipping_everything_gives_the_float_result(x):
    assert "Q" not in outline(checked(stack(), x, floor=100, skip=[Net]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": ["haed"]}, ValueError, "'haed' matches no layer.*Nearest: head"),
        ({"skip": [nn.Conv1d]}, ValueError, "'Conv1d' matches no layer.*Nearest: Conv2d"),
        ({"skip": [3]}, TypeError, "skip takes"),
        ({"observer": "median"}, ValueError, "observer must be"),
        ({"observer": "histogram", "dynamic": True}, ValueError, "observer must be"),
        ({"rules": {torch.relu: None}}, TypeError, "rules must be keyed by ops"),
        ({"rules": {aten.relu: (0,)}}, TypeError, "must be a Rule"),
        ({"rules": {aten.sin.default: qops.Rule(inputs=(1,))}}, ValueError, "position 1"),
    ],
)
def test_bad_options(x, options, error, message):
    with pytest.raises(error, match=message):
        qops.quantize(stack(), [x], **options)


@pytest.mark.parametrize("field", [{"inputs": 0}, {"output": "int8"}, {"when": "never"}])
def test_bad_rule(field):
    with pytest.raises((TypeError, ValueError), match=next(iter(field))):
        qops.Rule(**field)


@torch.library.custom_op("qops_test::blend", mutates_args=())
def blend(a: torch.Tensor, b: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return a @ weight.T + b


blend.register_fake(lambda a, b, weight: torch.empty_like(b))


def test_a_rule_observes_only_what_it_names(x):
    model = Net(lambda m, x: blend(x.sin(), x.cos(), m.w), w=torch.randn(8, 8))
    quantized = checked(model, x, rules={blend: qops.Rule(inputs=(1,), weights=(2,))})
    assert reads(nodes(quantized, "blend")[0]) == ["float", "int8", "weight"]
    assert outline(quantized) == "sin cos Q blend"


def test_rules_override_ours(x):
    rules = {aten.linear: None, aten.conv2d.default: qops.Rule(weights=(1,), output="float")}
    quantized = checked(nn.Sequential(conv(), nn.Linear(8, 3)), x, rules=rules)
    assert outline(quantized) == "conv2d linear"
    assert reads(nodes(quantized, "conv2d")[0]) == ["float", "weight", "float"]


def test_histogram_clips_a_rare_outlier():
    x = torch.randn(100_000, 4)
    x[0, 0] = 40
    scales = [
        nodes(qops.quantize(nn.Linear(4, 1), [x], observer=name), "quantize_per_tensor")[0].args[1]
        for name in ("minmax", "histogram")
    ]
    assert scales[1] < scales[0]


def prepare_qat(model, x):
    return prepare_qat_pt2e(torch.export.export(model, (x,)).module(), qops.QopsQuantizer(qat=True))


@pytest.mark.long
def test_training_rounds_nothing_between_a_layer_and_its_norm(x):
    prepared = prepare_qat(nn.Sequential(conv(), norm(), nn.ReLU(True)), x)
    watchers = [n for n in prepared.graph.nodes if str(n.target).startswith("activation_post")]
    assert sorted(op(n.args[0]) or n.args[0].op for n in watchers) == ["mul", "placeholder", "relu"]


def test_quantization_aware_training(x):
    prepared = prepare_qat(Net(lambda m, x: m.b((m.a(x) + x).relu_()), a=conv(), b=conv()), x)
    optimizer, losses = torch.optim.Adam(prepared.parameters(), 0.02), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((prepared(x) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3
    trained = prepared(x)
    converted = convert_pt2e(prepared)
    assert outline(converted) == "Q conv2d add relu Q conv2d Q"
    assert sqnr(trained, converted(x)) > 30


@pytest.mark.parametrize("order", [1, -1])
def test_composes_with_another_quantizer(order):
    model, ids = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 4)), torch.randint(9, (3, 5))
    both = ComposableQuantizer([EmbeddingQuantizer(), qops.QopsQuantizer()][::order])
    prepared = prepare_pt2e(torch.export.export(model, (ids,)).module(), both)
    prepared(ids)
    converted = convert_pt2e(prepared)
    assert reads(nodes(converted, "embedding")[0]) == ["weight", "float"]
    assert reads(nodes(converted, "linear")[0]) == ["int8", "weight", "float"]
    assert sqnr(model(ids), converted(ids)) > 30


def test_static_and_dynamic_layers_in_one_model(x):
    model = nn.Sequential(conv(), nn.ReLU(), nn.Linear(8, 4))
    both = ComposableQuantizer([qops.QopsQuantizer(dynamic=True), qops.QopsQuantizer()])
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), both)
    prepared(x)
    converted = convert_pt2e(prepared)
    assert outline(converted) == "Q conv2d relu choose_qparams Q linear"
    assert sqnr(model(x), converted(x)) > 30
