import pytest
import torch
from torch import nn

import inductor_patterns
import qops
from tests.inductor_patterns.harness import check_declined, codes, dq_weight, fused_ops, run, scales
from tests.quantizer.graphs import Net, sqnr

pytestmark = [
    pytest.mark.native,
    pytest.mark.filterwarnings("ignore:LSTM with projections"),
    pytest.mark.slow,
]


def tagger():
    pytest.importorskip("torchao")
    lstm = nn.LSTM(16, 24, 2, bidirectional=True, batch_first=True, proj_size=20)
    return Net(lambda m, x: m.head(m.lstm(x)[0]), lstm=lstm, head=nn.Linear(40, 8)).eval()


@torch.no_grad()
def test_one_compilation_serves_every_length(device):
    model, graphs = tagger().to(device), []
    quantized = qops.quantize(model, (torch.randn(1, 5, 16, device=device),), dynamic=True)
    options = {"post_grad_custom_post_pass": lambda graph: graphs.append(fused_ops(graph))}
    compiled = torch.compile(
        quantized, backend=inductor_patterns.backend, options=options, fullgraph=True, dynamic=True
    )
    for batch, length in [(3, 5), (3, 6), (9, 70)]:
        x = torch.randn(batch, length, 16, device=device)
        assert sqnr(model(x), compiled(x)) > 30
    assert graphs == [{"lstm": 1, "dynamic_gemm": 1}]


@torch.no_grad()
def test_explain_lists_it():
    model, x = tagger(), torch.randn(2, 5, 16)
    report = inductor_patterns.explain(qops.quantize(model, (x,), dynamic=True), x)
    assert [(entry.op, entry.replaces) for entry in report.fused] == [
        ("lstm", ("lstm",)),
        ("dynamic_gemm", ("linear",)),
    ]
    assert not report.skipped


@torch.no_grad()
def test_a_graph_from_convert_pt2e():
    model, x = tagger(), torch.randn(2, 2, 16)
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    exported = torch.export.export(model, (x,)).module()
    prepared = prepare_pt2e(exported, qops.QopsQuantizer(dynamic=True))
    prepared(x)
    quantized = convert_pt2e(prepared)
    compiled = run(quantized, x)
    program = inductor_patterns.fuse(torch.export.export(quantized, (x,)))
    assert compiled.fused == fused_ops(program.graph) == {"lstm": 1, "dynamic_gemm": 1}
    assert sqnr(model(x), compiled.result) > 30
    assert torch.equal(program.module()(x), compiled.result)


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (lambda weight, scale: dq_weight(weight), "not quantized per channel"),
        (lambda weight, scale: weight / 200, "its weight is not quantized"),
        (lambda weight, scale: dq_weight(weight, scale[:4], axis=1), "along axis 1"),
    ],
    ids=["per_tensor", "float", "per_column"],
)
def test_other_weights_are_declined(second, reason):
    def model(x, h, weight, scale):
        weights = [dq_weight(weight, scale), second(weight, scale)]
        return torch.ops.aten.lstm.input(x, [h, h], weights, False, 1, 0.0, False, False, False)

    inputs = torch.randn(2, 3, 4), torch.randn(1, 3, 4), codes(16, 4), scales(16)
    check_declined(model, *inputs, op="lstm", reason=reason)
