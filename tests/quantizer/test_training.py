"""Checkpoints of quantization-aware training. Version 1 is from release 0.1.0."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import inductor_patterns
from qops.quantizer.planning.checkpoints import KEY
from tests.quantizer.graphs import sqnr
from tests.quantizer.training import Trainee, prepared, train

pytestmark = [pytest.mark.slow, pytest.mark.oldest]


def stored(version, stem="plain"):
    return torch.load(Path(__file__).with_name(f"training_v{version}.pt"))[stem]


def answer(model, x):
    with torch.no_grad():
        return convert_pt2e(model)(x)


def test_training_takes_the_current_rules():
    x = torch.rand(2, 3, 8, 8)
    train(model := prepared(x), x, 2)
    with torch.no_grad():
        report = inductor_patterns.explain(convert_pt2e(model), x)
    assert {"group_norm", "lookup"} <= {each.op for each in report.fused}


@pytest.mark.parametrize("version", [1, 2])
# torchao takes half a minute to prepare a batch norm.
@pytest.mark.parametrize("stem", ["plain", pytest.param("batch norm", marks=pytest.mark.long)])
def test_a_stored_checkpoint_gives_its_answers(version, stem):
    fixture = stored(version, stem)
    model = prepared(x := fixture["x"], stem)
    model.load_state_dict(fixture["checkpoint"])
    assert sqnr(fixture["converted"], answer(model, x)) > 60


def test_training_goes_on_from_an_old_checkpoint_and_its_next_one_loads():
    fixture = stored(1)
    holder = nn.ModuleDict({"net": copy.deepcopy(prepared(x := fixture["x"]))})
    optimizer = torch.optim.Adam(holder.parameters(), 0.02)
    holder.load_state_dict({f"net.{key}": value for key, value in fixture["checkpoint"].items()})
    losses = train(holder["net"], x, 20, optimizer)
    assert losses[0] == pytest.approx(fixture["next_loss"], rel=1e-3)
    assert losses[-1] < losses[0]
    assert set(optimizer.param_groups[0]["params"]) == set(holder.parameters())
    (again := prepared(x)).load_state_dict(holder["net"].state_dict())
    assert torch.equal(answer(again, x), answer(holder["net"], x))


def test_float_weights_alone_keep_the_current_rules():
    model = prepared(torch.rand(2, 3, 8, 8))
    code, plan = model.code, model.state_dict()[KEY]
    model.load_state_dict(Trainee().state_dict(), strict=False)
    assert model.code == code
    assert torch.equal(model.state_dict()[KEY], plan)


def test_a_converted_model_holds_no_plan():
    train(model := prepared(x := torch.rand(2, 3, 8, 8)), x, 1)
    assert KEY not in convert_pt2e(model).state_dict()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"version": 3, "placements": {}}, "newer qops"),
        ({"version": 2, "placements": {"other": [[], [], 0, ""]}}, "another model"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(record, message):
    fixture = stored(2)
    plan = torch.tensor([*json.dumps(record).encode()], dtype=torch.uint8)
    with pytest.raises(RuntimeError, match=message):
        prepared(fixture["x"]).load_state_dict(fixture["checkpoint"] | {KEY: plan})


def test_an_edited_graph_is_not_replaced():
    model = prepared(stored(1)["x"])
    (node,) = model.graph.find_nodes(op="call_function", target=torch.ops.aten.mish.default)
    node.target = torch.ops.aten.silu.default
    with pytest.raises(RuntimeError, match="straight after"):
        model.load_state_dict(stored(1)["checkpoint"])
