"""Rounds a new trace of a model where, and as, its calibrated trace is rounded."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from qops.graphs.nodes import packet, readers, tensor
from qops.ops.lstm import LSTM
from qops.quantizer import names, rules, tokens
from qops.quantizer.fold import fold
from qops.quantizer.nodes import (
    DEQUANTIZE_OPS,
    FOLDED,
    GAINS,
    INDICES,
    QUANTIZE_OPS,
    adds_gains,
    constants,
    unrounded,
)
from qops.quantizer.normalize import normalize, overwritten
from qops.quantizer.places import PLACE, is_literal

aten = torch.ops.aten


def _source(node: Node) -> Node:
    """The value that `node` is a rounded or observed copy of."""
    rounding = (*QUANTIZE_OPS, *DEQUANTIZE_OPS, unrounded)
    while node.op == "call_module" or packet(node) in rounding or adds_gains(node):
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
        self.matched: set[Node] = set()

    def copy(self, node: Node, source: Node | None = None) -> Node:
        """Copies `node` and what it reads: all of it, or the rounding alone onto `source`."""
        made = self.made.setdefault(source, {})
        if source is not None:
            made[_source(node)] = source
        return self.visit(made, node)

    def visit(self, made: dict[Node, Node], node: Node) -> Node:
        if node.op == "placeholder" and node not in made:  # A constant follows its device.
            return next(n for n in self.graph.find_nodes(op=node.op) if tensor(n) is not None)
        if node not in made:
            made[node] = self.graph.node_copy(node, partial(self.visit, made))
        return made[node]

    def with_gains(self, value: Node, wanted: Any = None) -> Node:
        """`value` with these gains in place of its own, for a branch that reads it otherwise."""
        if (carried := value.meta.get(GAINS)) == wanted:
            return value
        for op, gains in ((aten.div.Tensor, carried), (aten.mul.Tensor, wanted)):
            if gains:
                held, shape = self.graph.create_node("get_attr", gains[0]), [-1] + [1] * gains[1]
                factors = self.graph.call_function(aten.reshape.default, (held, shape))
                like, value = value.meta, self.graph.call_function(op, (value, factors))
                value.meta = {key: like[key] for key in ("val", "nn_module_stack") if key in like}
        return value

    def arguments(self, node: Node, twin: Node, fixed: set[Node]) -> None:
        theirs = iter(_flat(twin))

        def swap(ours: Any) -> Any:
            other = next(theirs)
            if not (isinstance(ours, Node) and isinstance(other, Node)):
                return ours
            if node.op == "output" and _source(other).meta.get(PLACE) != ours.meta.get(PLACE, ""):
                return ours
            if ours in fixed:
                return self.copy(other)
            if node in readers(ours):
                ours = self.with_gains(ours, _source(other).meta.get(GAINS))
            return self.copy(other, ours)

        node.args = torch.fx.node.map_aggregate(node.args, swap)
        if node.op != "output":
            self.matched.add(node)
        node.meta.update({GAINS: twin.meta[GAINS]} if GAINS in twin.meta else {})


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
            elif twin is not None and INDICES in twin.meta:
                made = {tokens.indices_of(twin): node.args[1]}
                node.target, node.kwargs = twin.target, {}
                node.args = torch.fx.map_arg(twin.args, partial(copier.visit, made))
            elif twin and twin.target == node.target and len(_flat(twin)) == len(_flat(node)):
                copier.arguments(node, twin, fixed)
            elif packet(node) in rules.LAYERS and node not in fixed:
                left += [names.module_path(node)] * bool(fixed.intersection(node.all_input_nodes))
            # An op that calibration never met must read true values.
            for value in node.all_input_nodes:
                if GAINS in value.meta and node not in copier.matched and node in readers(value):
                    node.replace_input_with(value, copier.with_gains(value))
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
