"""Rewrites that keep a float graph's results and make it safe to put observers in."""

from typing import Any

import torch
from torch.fx import Graph, Node

from qops.graphs.mutation import Writes, out_of_place, overwritten, written
from qops.graphs.nodes import argument, packet, readers, tensor_of
from qops.quantizer import internals
from qops.quantizer.graph import ops

aten = torch.ops.aten

_DROPOUTS = (aten.dropout, aten.dropout_, aten.feature_dropout, aten.feature_dropout_)


def is_idle_dropout(node: Node) -> bool:
    return packet(node) in _DROPOUTS and not argument(node, 2)


def _pointwise_twin(node: Node) -> Any:
    """The out-of-place form of an elementwise op on tensors of one dtype, or else None."""
    if (op := out_of_place(node.target)) is node.target:
        return None
    pointwise = torch.Tag.pointwise in op.tags or op.overloadpacket in ops.ACTIVATIONS
    dtypes = {t.dtype for t in map(tensor_of, node.all_input_nodes) if t is not None}
    return op if pointwise and len(dtypes) == 1 else None


def _remove_mutation(graph: Graph) -> None:
    """Makes in-place ops out-of-place where the write is visible only through their result."""
    for group in Writes(graph).overwritten_groups():
        writers = {user for node in group for user in node.users if node in written(user)}
        seen_elsewhere = any(node.op != "call_function" for node in group) or any(
            node < writer < user for writer in writers for node in group for user in readers(node)
        )
        if not seen_elsewhere and all(map(_pointwise_twin, writers)):
            for writer in writers:
                writer.target = _pointwise_twin(writer)


def _read_after_writes(graph: Graph) -> None:
    """Gives each reader of overwritten memory its own alias, made just before it reads.

    torchao puts an observer directly behind the producer, where it would miss later writes.
    """
    changing = overwritten(graph)
    for node in [node for node in graph.nodes if node in changing and tensor_of(node) is not None]:
        for user in readers(node):
            is_view = user in changing and packet(user) in (*ops.VIEWS, aten.alias)
            if user.op == "call_function" and not written(user) and not is_view:
                _insert_alias(node, user)


def _insert_alias(value: Node, user: Node) -> None:
    with user.graph.inserting_before(user):
        alias = user.graph.call_function(aten.alias.default, (value,))
    alias.meta["val"] = value.meta["val"]
    user.replace_input_with(value, alias)


def _is_a_weight_as_it_is(node: Node) -> bool:
    """Whether `node` returns a stored tensor unchanged, as a no-op `weight.to(x.dtype)` does."""
    if packet(node) not in (*ops.CASTS, aten.detach, aten.contiguous):
        return False
    before, after = tensor_of(source := node.all_input_nodes[0]), tensor_of(node)
    is_same = (
        before is not None
        and after is not None
        and before.untyped_storage() is after.untyped_storage()
    )
    return source.op == "get_attr" and is_same


def normalize(graph: Graph) -> None:
    """Drops no-ops, and turns in-place ops out-of-place, view to reshape and clamp to hardtanh."""
    for node in list(graph.nodes):
        if node.target is internals.ASSERT_METADATA:
            graph.erase_node(node)
        elif is_idle_dropout(node) or _is_a_weight_as_it_is(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target is aten.type_as.default and node.args[1].op == "get_attr":
            node.target, node.args = aten.to.dtype, (node.args[0], node.meta["val"].dtype)
    _remove_mutation(graph)
    _read_after_writes(graph)
    changing = overwritten(graph)
    for node in graph.nodes:
        if node.target is aten.view.default and node not in changing:
            # Tracing drops a contiguous() that did nothing for the example's layout.
            node.target = aten.reshape.default
        elif node.target in (aten.clamp.default, aten.clip.default):
            x, low, high = (argument(node, i) for i in range(3))
            numbers = isinstance(low, int | float) and isinstance(high, int | float)
            if numbers and low <= high and x.meta["val"].is_floating_point():
                node.target, node.args, node.kwargs = aten.hardtanh.default, (x, low, high), {}
