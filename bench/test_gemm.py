import pytest
import torch
import torch.nn.functional as F

import qops
from bench import peers
from bench.harness import CODES, RESCALED, shape_label
from bench.peers import dq, dq_weight, q

RELU = qops.Epilogue("relu")


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(2**20, 16, 8), (2**20, 3, 3), (1, 2048, 1000), (128, 768, 3072), (1024, 1024, 1024)],
)
def test_linear_relu(bench, m, k, n):
    x, (weight, bias) = bench.operand((m, k), grows=m > 1), bench.weight((n, k))
    if bench.on_cuda:
        halves = [
            t.half() for t in (dq(x.data, CODES), dq_weight(weight.data, weight.qparams), bias)
        ]
        # The activation is left out, as it could be fused for nothing.
        others = {"yardsticks": {"fp16 cuBLAS": lambda: F.linear(*halves)}}
    else:
        others = {"peers": {"oneDNN": peers.onednn_linear_relu(x, weight, bias, RESCALED)}}

    def unfused(codes, weight_codes):
        sums = F.linear(dq(codes, CODES), dq_weight(weight_codes, weight.qparams), bias)
        return q(sums.relu(), RESCALED)

    bench.op(
        "GEMM",
        f"M={len(x.data)}, K={k}, N={n}, bias and relu",
        lambda: qops.gemm(x, weight, bias, epilogue=RELU, out=RESCALED),
        unfused,
        [x.data, weight.data],
        **others,
    )


@pytest.mark.parametrize(("batch", "m", "k"), [(64, 4096, 64), (256, 2048, 13)])
def test_one_column(bench, batch, m, k):
    scale = qops.QParams(0.015 / k**0.5)
    x, column = bench.operand((batch, m, k)), bench.operand((batch, 1, k), scale)
    yardsticks = {}
    if bench.on_cuda:
        halves = dq(x.data, CODES).half(), dq(column.data, scale).half().mT
        yardsticks["fp16 cuBLAS"] = lambda: torch.bmm(*halves)
    bench.op(
        "GEMM",
        f"{shape_label(x.data)} by one column each",
        lambda: qops.gemm(x, column, out=RESCALED),
        lambda rows, columns: q(torch.bmm(dq(rows, CODES), dq(columns, scale).mT), RESCALED),
        [x.data, column.data],
        yardsticks=yardsticks,
    )
