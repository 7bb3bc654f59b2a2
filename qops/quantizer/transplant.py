"""Rounds a new trace of a model where, and as, its calibrated trace is rounded."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from qops.ops.lstm import LSTM
from qops.quantizer import names, rules
from qops.quantizer.fold import fold
from qops.quantizer.nodes import (
    DEQUANTIZE_OPS,
    FOLDED,
    QUANTIZE_OPS,
    constants,
    packet,
    tensor,
    unrounded,
)
from qops.quantizer.normalize import normalize, overwritten
from qops.quantizer.places import PLACE, is_literal


def _source(node: Node) -> Node:
    """The value that `node` is a rounded or observed copy of."""
    while node.op == "call_module" or packet(node) in (*QUANTIZE_OPS, *DEQUANTIZE_OPS, unrounded):
        node = node.all_input_nodes[0]
    return node


def _flat(node: Node) -> list[Any]:
    found: list[Any] = []
    torch.fx.node.map_aggregate(node.args, found.append)
    return found


class _Copier:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.made: dict[Node | None, dict[Node, Node]] = {}

    def copy(self, node: Node, source: Node | None = None) -> Node:
        """Copies `node` and what it reads: all of it, or the rounding alone onto `source`."""
        made = self.made.setdefault(source, {})
        if source is not None:
            made[_source(node)] = source

        def visit(each: Node) -> Node:
            if each.op == "placeholder" and each not in made:  # A constant follows its device.
                return next(n for n in self.graph.find_nodes(op=each.op) if tensor(n) is not None)
            if each not in made:
                made[each] = self.graph.node_copy(each, visit)
            return made[each]

        return visit(node)

    def arguments(self, node: Node, twin: Node, fixed: set[Node]) -> None:
        theirs = iter(_flat(twin))

        def swap(ours: Any) -> Any:
            other = next(theirs)
            if not (isinstance(ours, Node) and isinstance(other, Node)):
                return ours
            if node.op == "output" and _source(other).meta.get(PLACE) != ours.meta.get(PLACE, ""):
                return ours
            return self.copy(other, None if ours in fixed else ours)

        node.args = torch.fx.node.map_aggregate(node.args, swap)


def transplant(
    module: GraphModule, calibrated: Graph, holds: Callable[[str], bool]
) -> tuple[dict[str, Any], list[str]]:
    """Rewrites the graph of the float `module` to read the attributes that `calibrated` reads.

    Returns the attributes that only this trace needs, and the layers that stay in float.
    """
    graph = module.graph
    twins = {node.meta[PLACE]: node for node in calibrated.nodes if PLACE in node.meta}
    fold(module, keep={node for node in graph.nodes if node.meta.get(PLACE) in twins})
    normalize(graph)
    attributes = graph.find_nodes(op="get_attr")
    fixed = constants(graph, overwritten(graph))
    copier, left = _Copier(graph), []
    for node in list(graph.nodes):
        twin = calibrated.output_node() if node.op == "output" else twins.get(node.meta.get(PLACE))
        with graph.inserting_before(node):
            if twin is not None and twin.target is LSTM:
                x, state, *_, bidirectional, batch_first = node.args
                weights = torch.fx.map_arg(twin.args[3:7], copier.copy)
                node.target, node.args = LSTM, (x, *state, *weights, bidirectional, batch_first)
            elif twin and twin.target == node.target and len(_flat(twin)) == len(_flat(node)):
                copier.arguments(node, twin, fixed)
            elif packet(node) in rules.LAYERS and node not in fixed:
                left += [names.module_path(node)] * bool(fixed.intersection(node.all_input_nodes))
    graph.owning_module = None  # It lacks what the graph now reads.
    graph.eliminate_dead_code(lambda node: node.op == "call_module" or node.is_impure())
    own = {}
    for node in attributes:
        if node.users and (
            is_literal(node.target) or not holds(node.target) or FOLDED in node.meta
        ):
            value = operator.attrgetter(node.target)(module)
            node.target = f"_own_{node.target.replace('.', '_')}"
            own[node.target] = value
    return own, list(dict.fromkeys(left))
