import pytest
import torch
import torch.nn.functional as F
from torch._decomp import get_decompositions

from inductor_patterns import fuse
from tests import contract
from tests.inductor_patterns.harness import OUT, check_exact, codes, dq, export, fused_ops, q

pytestmark = pytest.mark.slow

aten = torch.ops.aten


def _decomposed(function, *inputs, dynamic=False):
    table = torch.export.default_decompositions()
    table.update(get_decompositions([aten.upsample_nearest2d, aten.upsample_bilinear2d]))
    program = export(function, *inputs, dynamic=dynamic).run_decompositions(table)
    whole = ("pixel_", "upsample")
    assert not any(name in str(node.target) for node in program.graph.nodes for name in whole)
    return program


def _inputs(dynamic):
    return [codes(2, 4, *size) for size in ([(6, 8), (10, 4), (14, 22)] if dynamic else [(6, 8)])]


@pytest.mark.parametrize(
    ("op", "dynamic"),
    [(F.pixel_shuffle, False), (F.pixel_shuffle, True), (F.pixel_unshuffle, False)],
)
def test_shuffles(op, dynamic):
    inputs = _inputs(dynamic)
    fused = fuse(_decomposed(lambda x: q(op(dq(x), 2)), inputs[0], dynamic=dynamic))
    assert fused_ops(fused.graph) == {op.__name__: 1}
    for x in inputs:
        contract.assert_exact(fused.module()(x), op(dq(x), 2), OUT)


def test_hand_written_shuffle_under_compile():
    def model(x):
        return q(dq(x).view(1, 2, 2, 2, 3, 5).permute(0, 1, 4, 2, 5, 3).reshape(1, 2, 6, 10))

    check_exact(model, codes(1, 8, 3, 5), fused=["pixel_shuffle"])


@pytest.mark.parametrize(
    ("resize", "dynamic"),
    [
        ({"mode": "nearest", "scale_factor": 2}, True),
        ({"mode": "nearest", "scale_factor": (1.3, 1.7)}, False),
        ({"mode": "nearest", "size": (7, 13)}, False),
        ({"mode": "nearest-exact", "size": (7, 13)}, False),
        ({"mode": "nearest-exact", "scale_factor": 1.7}, True),
        ({"mode": "bilinear", "scale_factor": (1.3, 1.7)}, False),
        ({"mode": "bilinear", "scale_factor": 1.7}, True),
        ({"mode": "bilinear", "size": (7, 13)}, False),
        ({"mode": "bilinear", "size": (7, 13)}, True),
        ({"mode": "bilinear", "scale_factor": 2, "align_corners": True}, True),
    ],
    ids=str,
)
@pytest.mark.long(but=["*nearest*size*"])
def test_interpolations_keep_their_parameters(resize, dynamic):
    inputs = _inputs(dynamic)
    program = _decomposed(lambda x: q(F.interpolate(dq(x), **resize)), inputs[0], dynamic=dynamic)
    fused = fuse(program)
    assert fused_ops(fused.graph) == {"upsample": 1}
    assert not any("arange" in node.name for node in fused.graph.nodes)
    check = contract.assert_within_step if resize["mode"] == "bilinear" else contract.assert_exact
    for x in inputs:
        check(fused.module()(x), F.interpolate(dq(x), **resize), OUT)


def _gather(rows):
    def gather(x):
        columns = (torch.arange(2 * x.shape[3]) * 0.5).long()
        return x[:, :, rows(torch.arange(2 * x.shape[2]), x.shape[2]).long()[:, None], columns]

    return gather


LOOK_ALIKES = {
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "antialiased": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True),
    "shifted": _gather(lambda i, size: (i * 0.5 - 1).clamp(min=0)),
    "right only for small images": _gather(lambda i, size: (i * 0.5).clamp(max=100)),
    "other permutation": lambda x: (
        x.view(2, 1, 2, 2, *x.shape[2:]).permute(0, 1, 4, 3, 5, 2).reshape(2, 1, 2 * x.shape[2], -1)
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
@pytest.mark.long(but=["shifted", "right only*"])
def test_look_alikes_are_left_alone(name):
    inputs = _inputs(True)
    program = export(lambda x: q(LOOK_ALIKES[name](dq(x))), inputs[0], dynamic=True)
    program = program.run_decompositions()
    fused = fuse(program)
    assert set(fused_ops(fused.graph)) <= {"pointwise"}
    for x in inputs:
        assert torch.equal(fused.module()(x), program.module()(x))
