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


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Conv(F.conv2d), Conv(F.conv_transpose2d))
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
