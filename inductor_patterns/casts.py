"""On the GPU, folds casts from and to half precision into the fused ops beside them."""

import torch
from torch.fx import Graph, Node

from inductor_patterns.editing import erase_unused, set_argument
from inductor_patterns.mutation import Writes
from inductor_patterns.respell import spread
from inductor_patterns.targets import CASTS
from qops.graphs.nodes import same_strides, value, value_key
from qops.ops.dynamic import DYNAMIC_GEMM
from qops.ops.providers import uses_triton
from qops.ops.schema import OPS
from qops.spec.values import HALVES

_OPS = {op.overload: op for op in OPS}
# The arguments that a fused op can read in half precision.
_OPERANDS = ("x", "factor", "residual", "addend")


def _widens(node: Node, writes: Writes) -> bool:
    """Whether `node` casts half precision to float32, with no later write to either tensor."""
    if node.target not in CASTS or value(node).dtype != torch.float32:
        return False
    source = node.all_input_nodes[0]
    is_half = value(source).dtype in HALVES and value(source).device == value(node).device
    return is_half and not (writes.is_written(source) or writes.is_written(node))


def _read_halves(node: Node, writes: Writes) -> None:
    """Makes the fused op `node` read half-precision operands directly, skipping their casts."""
    for name, given in zip(_OPS[node.target].names, node.args, strict=False):
        takes_halves = name in _OPERANDS and (node.target, name) != (DYNAMIC_GEMM.overload, "x")
        if takes_halves and isinstance(given, Node) and _widens(given, writes):
            set_argument(node, name, given.all_input_nodes[0])
            erase_unused([given])


def _write_halves(node: Node) -> None:
    """Makes the fused op `node` write half precision, if its only user is such a cast."""
    cast, *others = node.users
    if others or cast.target not in CASTS or value(node).dtype != torch.float32:
        return
    before, after = value(node), value(cast)
    if after.dtype in HALVES and after.device == before.device and same_strides(before, after):
        set_argument(node, "out_dtype", after.dtype)
        node.meta[value_key(node)] = after
        cast.replace_all_uses_with(node)
        erase_unused([cast])


def absorb_casts(graph: Graph) -> None:
    fused = [n for n in graph.nodes if n.target in _OPS and uses_triton(value(n).device)]
    if fused := [node for node in fused if node.users]:
        spread(fused, CASTS)
        writes = Writes(graph)
        for node in fused:
            _read_halves(node, writes)
            _write_halves(node)
