"""Under Inductor's `freezing`, moves the GPU's weight preparation into foldable nodes.

Summing and packing a weight's codes become nodes of their own, which Inductor constant-folds. If a
weight turns out not to be constant, those nodes simply run on every call.
"""

from typing import Any

from torch.fx import Graph, Node

from inductor_patterns.editing import insert
from inductor_patterns.internals import statically_known_true
from qops.graphs.nodes import value
from qops.ops.conv import CONV2D
from qops.ops.dynamic import DYNAMIC_GEMM
from qops.ops.gemm import GEMM
from qops.ops.prepared import pack_filters, sum_codes, taking_prepared
from qops.ops.providers import uses_triton
from qops.ops.schema import OPERAND
from qops.ops.walk import FEEDERS

# For each op, its private variant that takes the weight's sums and packed copy as arguments.
_CONVOLUTIONS = {op.overload: taking_prepared(op) for op in (CONV2D, FEEDERS[CONV2D.overload])}
_TWINS = _CONVOLUTIONS | {op.overload: taking_prepared(op) for op in (GEMM, DYNAMIC_GEMM)}


def _prepare(node: Node, most_bytes: int) -> None:
    twin = _TWINS[node.target]
    place = twin.position("weight")
    weight: Any = node.args[place]
    codes, convolves = value(weight), node.target in _CONVOLUTIONS
    # A GEMM's batched "weight" is really an activation, so it is not prepared.
    is_weight = convolves or codes.dim() == 2
    is_large = statically_known_true(codes.numel() > most_bytes)
    if is_weight and uses_triton(codes.device) and not is_large:
        packed = insert(node, pack_filters, weight) if convolves else None
        end = place + len(OPERAND.fields)
        arguments = *node.args[:end], insert(node, sum_codes, weight), packed, *node.args[end:]
        node.replace_all_uses_with(insert(node, twin.overload, *arguments, result=value(node)))
        node.graph.erase_node(node)


def prepare_weights(graph: Graph, most_bytes: int = 2**62) -> None:
    """Leaves the ops whose weights have more than `most_bytes` to prepare those themselves."""
    for node in [node for node in graph.nodes if node.target in _TWINS]:
        _prepare(node, most_bytes)
