"""Decides, for each use of each value, whether it is rounded."""

import operator
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch.fx import Graph, Node

from qops.graphs.mutation import overwritten, written
from qops.graphs.nodes import METADATA_OPS, operands, packet, readers
from qops.ops.families import FAMILIES
from qops.quantizer.graph.ops import CASTS, LAYERS, VIEWS
from qops.quantizer.graph.weights import constants
from qops.quantizer.planning import rules
from qops.quantizer.planning.chains import find_chains
from qops.quantizer.planning.functions import inner_values
from qops.quantizer.planning.rules import Rule

aten = torch.ops.aten


@dataclass
class Observed:
    """The inputs and weights of one op that are quantized, and whether its output is."""

    rule: Rule
    inputs: list[Node]
    weights: list[Node]
    output: bool = False


def _is_float32(node: Node) -> bool:
    value = node.meta.get("val")
    parts = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(t, torch.Tensor) and t.dtype == torch.float32 for t in parts)


def _is_activation(node: Node, constant: set[Node]) -> bool:
    """False for biases and masks: constants and integers, also behind views and casts."""
    while _is_float32(node) and node not in constant:
        if packet(node) not in (*CASTS, *VIEWS):
            return True
        node = node.all_input_nodes[0]
    return False


@dataclass
class _Planner:
    """The state of `plan`, which calls these steps in turn.

    Attributes:
        rounds_results: Whether the model's own outputs may be quantized.
        ops: The ops that run in int8, as far as the steps have decided.
        fused: The edges (value, reader) that lie inside one kernel, and so get no observer.
    """

    graph: Graph
    dynamic: bool
    rounds_results: bool
    ops: dict[Node, Observed] = field(default_factory=dict)
    fused: set[tuple[Node, Node]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.changing = overwritten(self.graph)
        self.constant = constants(self.graph, self.changing)

    def consider(self, node: Node, rule: Rule) -> None:
        """Records the arguments that `rule` names, if the op can run on them in int8."""
        named = operands(node, rule.inputs + rule.weights)
        if node in self.constant or written(node):
            return
        if rule.when != "always" and not all(_is_activation(a, self.constant) for a in named):
            return
        if rule.when == "between" and node in self.changing:
            return
        inputs = [arg for arg in operands(node, rule.inputs) if _is_float32(arg)]
        weights = []
        for arg in filter(_is_float32, operands(node, rule.weights)):
            is_matrix = arg.meta["val"].ndim > 1
            if arg in self.constant and is_matrix:
                weights.append(arg)
            elif arg not in self.constant and self.dynamic:
                return
            elif packet(node) in LAYERS or arg not in self.constant:
                inputs.append(arg)  # Any other constant vector is a bias, as in an LSTM's list.
        if inputs or weights or isinstance(rule, rules.Unrounded):
            self.ops[node] = Observed(rule, inputs, weights)

    def reads_int8(self, value: Node, user: Node) -> bool:
        return user in self.ops and value in self.ops[user].inputs

    def wanted(self, node: Node) -> list[bool]:
        """For each reader of `node`, whether it takes a quantized value.

        The graph's output does so only with `rounds_results`, and if it is the only reader.
        """
        users = readers(node)
        to_caller = self.rounds_results and len(users) == 1
        return [self.reads_int8(node, u) or (u.op == "output" and to_caller) for u in users]

    def drop_steep(self) -> None:
        """Leaves steep functions, such as `exp`, in float unless they are inside a lookup table."""
        inner = inner_values(self.ops, self.changing)
        self.ops = {
            n: op
            for n, op in self.ops.items()
            if n in inner or not isinstance(op.rule, rules.Inner)
        }

    def drop_unread(self) -> None:
        """Leaves in float the cheap ops whose result would go straight back to float."""
        for node in reversed(list(self.ops)):
            when, wanted = self.ops[node].rule.when, self.wanted(node)
            returned = self.rounds_results and any(user.op == "output" for user in node.users)
            if (when == "read" and not any(wanted) and not returned) or (
                when == "between" and not all(wanted)
            ):
                del self.ops[node]

    def fuse(self, barred: set[Node]) -> None:
        for chain in find_chains(list(self.ops), barred | self.changing).values():
            self.fused.update(pairwise(chain))

    def place(self) -> None:
        """Chooses the outputs to round, and drops the observers inside chains."""
        inside = {value for value, _ in self.fused}
        ends = {user for _, user in self.fused}
        int8: set[Node] = set()
        in_tables = inner_values(self.ops, inside | ends | self.changing)
        for node in self.graph.nodes:
            if node in ends and packet(node) is aten.batch_norm:
                self.ops[node] = Observed(Rule(), [], [])
            if (op := self.ops.get(node)) is None:
                continue
            if op.rule.when == "between" and node not in ends and not int8.issuperset(op.inputs):
                del self.ops[node]
                continue
            if node in in_tables and op.rule.output != "float":
                self.fused.update((node, user) for user in readers(node))
                int8.add(node)
                continue
            exact = op.rule.output == "shared" and bool(op.inputs)
            roundable = _is_float32(node) and node not in inside and node not in self.changing
            if op.rule.output != "float" and not self.dynamic and roundable:
                op.output = exact or (op.rule.output == "own" and all(self.wanted(node)))
            if op.output:
                int8.add(node)
        for node, op in self.ops.items():
            op.inputs = [arg for arg in op.inputs if (arg, node) not in self.fused]


def _rule_for(node: Node, table: rules.Table) -> Rule | None:
    if node.op != "call_function":
        return None
    for ops, rule in table:
        if (node.target in ops or packet(node) in ops) and (not rule.where or rule.where(node)):
            return rule
    return None


def behind_the_layers(graph: Graph, table: rules.Table, own: rules.Table) -> set[Node]:
    """The ops after the last layers. An op with a rule in `own`, the user's, counts as a layer.

    Quantizing those ops would save next to nothing, and all of the noise would reach the output.
    """

    def is_layer(node: Node) -> bool:
        rule = _rule_for(node, table)
        return _rule_for(node, own) is not None or bool(rule and rules.multiplies(node, rule))

    ahead: set[Node] = set()
    for node in reversed(graph.nodes):
        if is_layer(node) or not ahead.isdisjoint(readers(node)):
            ahead.add(node)
    return set(graph.nodes) - ahead if ahead else set()


def coordinates(graph: Graph, table: rules.Table) -> set[Node]:
    """The ops that compute image coordinates, such as `grid_sample`'s grid, back to the layers.

    They stay in float, since 256 levels cannot address a large image.
    """
    positions = {target: family.coordinates for family in FAMILIES for target in family.targets}
    pending = [each for n in graph.nodes for each in operands(n, positions.get(n.target, ()))]
    found: set[Node] = set()
    while pending:
        rule = _rule_for(node := pending.pop(), table)
        is_layer = rule and rules.multiplies(node, rule)
        # Stop at layers and at size queries, whose inputs are not coordinates.
        if not (is_layer or node in found or node.target in METADATA_OPS):
            found.add(node)
            pending += node.all_input_nodes
    return found


def plan(
    graph: Graph, table: rules.Table, skip: set[Node], dynamic: bool, rounds_results: bool = True
) -> dict[Node, Observed]:
    """What to observe around each op that runs in int8, in graph order."""
    planner = _Planner(graph, dynamic, rounds_results)
    # A float layer keeps its activation, or its result would be rounded twice in a row.
    layers = [node for node in graph.nodes if node in skip and packet(node) in LAYERS]
    skip = skip.union(*find_chains(layers).values())
    skip |= coordinates(graph, table)
    for node in graph.nodes:
        rule = _rule_for(node, table)
        if rule is None or node in skip:
            continue
        planner.consider(node, rule)
        if node.target is operator.getitem and node.args[0] not in planner.ops:
            planner.ops.pop(node, None)
    if not dynamic:
        planner.drop_steep()
        planner.drop_unread()
        in_float = set(graph.nodes) - set(planner.ops)
        planner.fuse(skip | {node for node in in_float if packet(node) is not aten.batch_norm})
    planner.place()
    return {node: planner.ops[node] for node in graph.nodes if node in planner.ops}
