"""Readies a float graph for calibration: folds it, plans it, and marks each value to round."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from qops.graphs.nodes import argument, operands, packet, readers
from qops.quantizer.conversion.folding import fold
from qops.quantizer.copies import device_of_model
from qops.quantizer.graph import names, ops
from qops.quantizer.graph.marks import ROUNDS, SHAPE, SKIPPED, add_mark, stored_shape, uses_of
from qops.quantizer.graph.weights import constants, stored_weight
from qops.quantizer.options import Options
from qops.quantizer.planning import rules
from qops.quantizer.planning.plan import Observed, behind_the_layers, plan
from qops.quantizer.tracing.capture import Captured


@dataclass(eq=False)
class Weight:
    """A constant that is quantized.

    Attributes:
        uses: The ops that read it, each with the recipe's name for that use.
        replaces: The name of the parameter or buffer that the codes replace. It is None if the
            weight is computed, or if some op also reads it in float.
    """

    node: Node
    axis: int
    groups: int
    uses: dict[Node, str]
    replaces: str | None = None


class MarkedGraph:
    """A captured graph with norms folded into its layers, and a mark at each value to quantize.

    Attributes:
        affines: The per-channel scale and shift that has been folded into each layer.
        leaders: Maps each mark to the first mark that shares its scale, as across a view.
        private: Maps each convolution or linear layer that has an unshared weight to that weight.
        writers: The ops whose kernels write int8 codes.
        unmatched: The entries of `skip` that name nothing here.
        every_use: The names of all uses in the graph, quantized or not.
    """

    def __init__(self, captured: Captured, options: Options) -> None:
        self.captured, self.graph = captured, captured.graph
        graph = self.graph
        self.every_use = {name for node in graph.nodes for name in uses_of(node).values()}
        # Match only modules before folding, since "block:add_1" counts the ops that are left after.
        modules = [s for s in options.skip if isinstance(s, type) or ":" not in s]
        kept = set().union(*(names.matches(graph, s) for s in modules))
        self.affines = fold(
            graph, captured.fetch, kept.__contains__, device_of_model(captured.model)
        )
        found = {selector: names.matches(graph, selector) for selector in options.skip}
        self.unmatched = [selector for selector, nodes in found.items() if not nodes]
        self.known = names.known(graph)
        skipped = {node for node in graph.nodes if SKIPPED in node.meta}.union(*found.values())
        table = (own := rules.custom(options.rules)) + rules.table(options.dynamic)
        skipped |= behind_the_layers(graph, table, own)
        planned = plan(graph, table, skipped, options.dynamic, rounds_results=False)
        self.writers = {node for node, op in planned.items() if op.output}
        self.weights = self._find_weights(planned)
        self.leaders = self._mark(planned)
        fixed = constants(graph)
        self.private = {
            user: weight
            for weight in self.weights
            for user in weight.uses
            if len(weight.uses) == 1 and packet(user) in ops.TRAILING and weight.axis == 0
            if user.args[1] is weight.node and fixed.issuperset(operands(user, (2,)))
            # No other argument, such as the padding, is computed at run time.
            if set(user.args[:3]).issuperset(user.all_input_nodes)
        }

    def _find_weights(self, planned: dict[Node, Observed]) -> list[Weight]:
        found: dict[tuple[Node, int, int], Weight] = {}
        for node, op in planned.items():
            for given in op.weights:
                stored, is_flipped = stored_weight(given)
                axis = op.rule.axis % len(stored_shape(given))
                groups = argument(node, 6) if packet(node) in ops.TRANSPOSED else 1
                key = stored, 0 if groups > 1 else 1 - axis if is_flipped else axis, groups
                found.setdefault(key, Weight(*key, {})).uses[node] = uses_of(node)[given]
        for weight in found.values():
            is_held = (
                weight.node.op == "get_attr"
                and weight.node.target not in self.captured.trace.constants
            )
            if is_held and _final_readers(weight.node) <= weight.uses.keys():
                weight.replaces = str(weight.node.target)
        # If each use of a shared weight has a norm folded into it, each also gets its own codes.
        shared = [
            w for w in found.values() if len(w.uses) > 1 and w.uses.keys() <= self.affines.keys()
        ]
        own = [
            Weight(w.node, w.axis, w.groups, {user: name})
            for w in shared
            for user, name in w.uses.items()
        ]
        return [*found.values(), *own]

    def _mark(self, planned: dict[Node, Observed]) -> dict[Node, Node]:
        """Inserts the marks that the plan asks for, and returns `leaders`."""
        users, sharing = defaultdict[Node, dict[Node, None]](dict), dict[Node, Node]()
        for node, op in planned.items():
            for value in op.inputs:
                users[value][node] = None
            if op.output:
                users[node] |= dict.fromkeys(readers(node))
                if op.rule.output == "shared":
                    sharing[node] = sharing.get(op.inputs[0], op.inputs[0])
        values = [n for n in self.graph.nodes if users.get(n) and SHAPE in n.meta]
        rounds = {value: [uses_of(user)[value] for user in users[value]] for value in values}
        marks = {value: add_mark(value, users[value]) for value in values}
        for value, mark in marks.items():
            mark.meta[ROUNDS] = rounds[value]
        return {mark: marks.get(sharing.get(value, value), mark) for value, mark in marks.items()}


def _final_readers(weight: Node) -> set[Node]:
    """The readers of `weight` and of its transposes."""
    found: set[Node] = set()
    for user in readers(weight):
        found |= _final_readers(user) if stored_weight(user)[0] is not user else {user}
    return found


class Run(torch.fx.Interpreter):
    """Runs a marked graph in float, on inputs that are given flat."""

    def __init__(self, marked: MarkedGraph) -> None:
        super().__init__(marked.captured.model, graph=marked.graph)
        self.marked, self.extra_traceback = marked, False

    def fetch_attr(self, target: str) -> Any:
        return self.marked.captured.fetch(target)

    def run_node(self, node: Node) -> Any:
        value, affine = super().run_node(node), self.marked.affines.get(node)
        return affine(value) if affine else value
