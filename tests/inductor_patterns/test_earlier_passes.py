"""Passes that change the graph before the rewrites see it, and leave its example values stale."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import qops
from inductor_patterns import explain
from tests.contract import unfused
from tests.inductor_patterns.harness import (
    check_close,
    codes,
    decomposed,
    dq,
    dq_weight,
    q,
    run,
    walked,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def lifts_quantizes():
    """Sets the pass that importing torchao's x86 quantizer sets, for this test alone."""
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e.inductor_passes.x86 import quant_lift_up

    with config.patch(pre_grad_custom_pass=quant_lift_up):
        yield


@pytest.mark.native
@pytest.mark.long
def test_shufflenet_fuses_behind_torchaos_pass(lifts_quantizes):
    block = pytest.importorskip("torchvision.models.shufflenetv2").InvertedResidual
    net = torch.nn.Sequential(block(8, 16, 2), block(16, 16, 1), block(16, 32, 2)).eval()
    x = torch.randn(1, 8, 12, 12)
    with torch.no_grad():
        model = qops.quantize(net, [x])
        report, done = explain(model, x), run(model, x, inductor=True)
        reference = unfused(model, x)
        noise, signal = (done.result - reference).norm(), (net(x) - reference).norm()
    assert done.fused["conv2d"] == 13
    assert sum(entry.op == "conv2d" for entry in report.fused) == 13
    assert noise < signal


def test_a_quantize_that_was_moved_above_its_views(lifts_quantizes, device):
    def model(x, weight):
        rows = x.view(1, 2, 4, 5, 5).transpose(1, 2).contiguous().view(1, 8, 5, 5)
        rounded = decomposed.quantize_per_tensor.default(rows, 0.05, 3, -128, 127, torch.int8)
        return F.conv2d(dq(rounded), dq_weight(weight))

    inputs = torch.randn(1, 200, device=device), codes(4, 8, 1, 1, device=device)
    fused = ["pointwise", walked(device, "conv2d", "_walk")]
    check_close(model, *inputs, fused=fused, inductor=True)


def test_an_activation_that_inductor_moved_into_a_cat(device):
    def model(x, weight):
        parts = [F.conv2d(dq(x), dq_weight(weight), dilation=gap, padding=gap) for gap in (1, 2)]
        return torch.relu(torch.cat(parts, 1))

    inputs = codes(1, 4, 5, 5, device=device), codes(4, 4, 3, 3, device=device)
    check_close(
        model, *inputs, fused=walked(device, {"conv2d": 2, "cat": 1}, ["_walk"]), inductor=True
    )
    report = explain(lambda *given: q(model(*given)), *inputs)
    assert ["relu" in entry.replaces for entry in report.fused] == [True, True, False]


@pytest.mark.parametrize("options", [{}, {"freezing": True}, {"use_pre_grad_passes": False}])
def test_explain_runs_the_passes_that_the_backend_runs(options):
    def hide_codes(graph):
        for node in [node for node in graph.nodes if "dequantize" in str(node.target)]:
            readers = list(node.users)
            with graph.inserting_after(node):
                hidden = graph.call_function(torch.nan_to_num, (node,))
            for reader in readers:
                reader.replace_input_with(node, hidden)

    def model(x, weight):
        return q(F.linear(dq(x), dq_weight(weight)))

    before = config.pre_grad_custom_pass
    given = {**options, "pre_grad_custom_pass": hide_codes}
    report = explain(model, codes(3, 8), codes(4, 8), options=given)
    assert report.int8_share == ("use_pre_grad_passes" in options)
    assert report.multiply_adds == 3 * 8 * 4
    assert config.pre_grad_custom_pass is before
