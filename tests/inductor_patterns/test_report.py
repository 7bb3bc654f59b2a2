import torch
import torch.nn.functional as F
from torch import nn

from inductor_patterns import explain
from tests.inductor_patterns.harness import codes, dq, dq_weight, q, run


class Conv(nn.Module):
    def __init__(self, convolve):
        super().__init__()
        self.convolve = convolve
        self.register_buffer("weight", codes(4, 4, 1, 1))

    def forward(self, x):
        return q(F.relu(self.convolve(dq(x), dq_weight(self.weight))))


def unbatched(x, weight):
    return F.conv_transpose2d(x[0], weight)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Conv(F.conv2d), Conv(unbatched))
        self.heads = nn.ModuleDict({"main": nn.PixelShuffle(2)})

    def forward(self, x):
        x = self.body(x)
        torch._dynamo.graph_break()
        return self.heads["main"](dq(x))


def test_entries_name_their_modules_across_a_graph_break():
    report = explain(Net(), codes(1, 4, 3, 5))
    assert [(entry.module, entry.op) for entry in report.fused] == [
        ("body.0", "conv2d"),
        ("heads.main", "pixel_shuffle"),
    ]
    assert report.fused[0].replaces == ("conv2d", "relu", "quantize_per_tensor")
    assert [(entry.module, entry.op) for entry in report.skipped] == [
        ("body.1", "conv_transpose2d")
    ]
    assert f"conv_transpose2d: {report.skipped[0].reason}" in str(report)


def test_float_model_is_told_to_quantize():
    report = explain(nn.Conv2d(1, 1, 1), torch.ones(1, 1, 2, 2))
    assert not report.fused
    assert not report.skipped
    assert "qops.quantize" in str(report)


def test_explaining_often_neither_stops_nor_uses_up_recompiles():
    model, x = Conv(F.conv2d), codes(1, 4, 3, 5)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert all(explain(model, x).fused for _ in range(3))
        graphs = []
        torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert graphs


def test_compiled_model_is_explained_as_the_original():
    model, x = Conv(F.conv2d), codes(1, 4, 3, 5)
    assert run(model, x).fused == {"conv2d": 1}
    assert explain(torch.compile(model), x) == explain(model, x)


def test_every_float_op_is_listed_costliest_first():
    weights = torch.rand(2, 4, 1, 1), torch.rand(8, 4, 3, 3)

    def model(x, *, weight):
        y = dq(q(F.conv2d(dq(x), dq_weight(weight)))).cumsum(1).sin()
        return [F.conv2d(y, each).view(-1).softmax(0) for each in weights]

    report = explain(model, codes(1, 4, 5, 5), weight=codes(4, 4, 1, 1))
    assert [(entry.op, entry.multiply_adds) for entry in report.skipped] == [
        *[("conv2d", 9 * 288), ("conv2d", 25 * 8)],
        *[("cumsum", 0), ("sin", 0), ("softmax", 0), ("softmax", 0)],
    ]
    assert report.int8_share == 400 / (400 + 2592 + 200)
    assert "In int8: 12.5% of 3,192 multiply-adds" in str(report)


def test_what_follows_a_float_op_is_listed_with_it():
    report = explain(Conv(unbatched), codes(1, 4, 3, 5))
    assert report.skipped[0].followers == ("relu",)
    assert "relu" in str(report)


def test_work_in_loops_and_outside_the_graphs_counts():
    layer, matrix = Conv(F.conv2d), torch.rand(5, 7)
    outside = torch.compiler.disable(lambda x: x @ matrix)

    def model(x):
        for _ in range(3):
            x = layer(x)
            outside(x.float())
        return x

    report = explain(model, codes(1, 4, 3, 5))
    assert (report.int8_multiply_adds, report.multiply_adds) == (3 * 240, 3 * (240 + 420))
    assert (report.skipped[0].op, report.skipped[0].multiply_adds) == ("mm", 3 * 420)
