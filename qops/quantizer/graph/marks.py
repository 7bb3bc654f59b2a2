"""The quantizer's keys in a node's `meta`, and the marks that show where a value is quantized."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from qops.graphs.nodes import readers, tensor_of

aten = torch.ops.aten

# Keys of a node's `meta` that a trace keeps. They are plain data, unlike export's fake tensors.
MODULES = "nn_module_stack"
SHAPE = "qops_shape"  # The shape of the node's result, with None for dynamic sizes.
USES = "qops_uses"  # The recipe's name for the node's use of each of its `tensor_inputs`.
CHANGING = "qops_changing"  # The node mutates a tensor, or its own result is mutated.
KEPT_META = (MODULES, SHAPE, USES, CHANGING)

# Keys that planning and conversion add.
SKIPPED = "qops_skipped"  # The node stays in float.
GAINS = "qops_gains"  # The `Gains` that the node's result has been multiplied by.
STANDS_FOR = "qops_stands_for"  # The name of the float graph's node whose value it gives.
LOW_BYTE = "qops_low_byte"  # The node computes, multiplies or adds the low byte of a 16-bit value.
ROUNDS = "qops_rounds"  # On a mark or a q: the names of the uses that it rounds.


def mark(value: torch.Tensor) -> torch.Tensor:
    """An identity op that shows where a value is quantized, until q and dq take its place."""
    return value


def is_mark(node: Any) -> bool:
    return isinstance(node, Node) and node.target is mark


def add_mark(value: Node, users: Iterable[Node]) -> Node:
    """Puts a mark between `value` and `users`."""
    graph, place = value.graph, value
    while place.next.op == "placeholder":
        place = place.next
    with graph.inserting_after(place):
        node = graph.call_function(mark, (value,))
    node.meta = {key: value.meta[key] for key in (MODULES, SHAPE) if key in value.meta}
    for user in users:
        user.replace_input_with(value, node)
    # Move size queries to the mark too, or they would keep the float value alive.
    if readers(value) == [node]:
        for user in [user for user in value.users if user > node]:
            user.replace_input_with(value, node)
    return node


def adds_gains(node: Node) -> bool:
    """Whether `node` is a multiplication that the quantizer inserted to change a value's gains."""
    factor = node.args[1] if node.target is aten.mul.Tensor else None
    return isinstance(factor, Node) and factor.op == "get_attr" and GAINS in str(factor.target)


def stored_shape(node: Node) -> list[int | None]:
    return node.meta.get(SHAPE, [])


def tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if SHAPE in source.meta]


def uses_of(node: Node) -> dict[Node, str]:
    """Maps each tensor input of `node` to the recipe's name for that use, if it has one."""
    return dict(zip(tensor_inputs(node), node.meta.get(USES, ()), strict=False))


def traced_shape(node: Node) -> list[int | None] | None:
    """The shape that `node` had while tracing, or None if it is not a tensor. Adds no guard."""
    if (value := tensor_of(node)) is None:
        return node.meta.get(SHAPE)
    return [n.node.hint if isinstance(n, torch.SymInt) else n for n in value.shape]


def copy_graph(graph: Graph, kept: Iterable[str] = KEPT_META) -> Graph:
    """A copy whose nodes have the same names, and only the `kept` keys of their `meta`."""
    twin, made = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), made.__getitem__)
        made[node] = twin.create_node(node.op, node.target, args, kwargs, node.name)
        made[node].name = node.name
        made[node].meta = {key: node.meta[key] for key in kept if key in node.meta}
    return twin
