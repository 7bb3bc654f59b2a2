"""Each op, lowered by each route and run in the real runtime."""

from collections import Counter

import pytest
import torch

from tests.partition.cases import CASES, FREE_SIZES, MORE_CASES, check_all, inputs, together
from tests.partition.harness import export, lower

pytestmark = pytest.mark.slow

# `to_edge` takes these apart, so that they run outside the delegate.
TAKEN_APART = ("1×1 with prelu", "depthwise", "depthwise with gains", "max pool")
SURVIVE_DECOMPOSITION = [name for name in CASES if name not in TAKEN_APART]
# Symbolic sizes make lowering slow, so these stand for the rest.
COMPUTE_SIZES = ["shuffle", "unshuffle", "bilinear to a computed size", "linear"]


def lowered(names, route, batch, free_sizes=None):
    cases = {name: (CASES | MORE_CASES)[name] for name in names}
    pte, report = lower(export(together(cases), *batch, free_sizes=free_sizes), route)
    assert pte.ops == Counter(case.op for case in cases.values()), report
    assert Counter(entry.op for entry in report.fused) == pte.ops
    assert not report.skipped
    assert pte.backends == {"QopsBackend": 1}
    assert not pte.kernels & {"quantize_per_tensor", "dequantize_per_tensor"}
    check_all(cases, pte(*batch), *batch)
    return cases, pte


@pytest.mark.parametrize(
    ("route", "layout", "names"),
    [
        ("alone", torch.contiguous_format, CASES),
        ("before xnnpack", torch.channels_last, CASES),
        ("decomposed", torch.channels_last, SURVIVE_DECOMPOSITION),
        ("alone", torch.channels_last, MORE_CASES),
        ("before xnnpack", torch.contiguous_format, MORE_CASES),
    ],
    ids=["alone", "before xnnpack", "decomposed", "more alone", "more before xnnpack"],
)
@pytest.mark.long(but=["*alone"])
def test_every_op(route, layout, names):
    lowered(names, route, inputs(layout=layout))


@pytest.mark.parametrize(
    ("route", "layout", "more"),
    [
        ("alone", torch.channels_last, ["nearest by fractions", "strided groups"]),
        ("decomposed", torch.contiguous_format, ["nearest-exact"]),
    ],
    ids=["alone", "decomposed"],
)
@pytest.mark.long
def test_dynamic_sizes(route, layout, more):
    cases, pte = lowered([*COMPUTE_SIZES, *more], route, inputs(layout=layout), FREE_SIZES)
    for sizes in [(4, 4, 1), (14, 4, 2), (128, 66, 999)]:
        batch = inputs(*sizes, layout)
        check_all(cases, pte(*batch), *batch)
