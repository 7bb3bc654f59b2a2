"""Rewrites that keep a float graph's results and make it safe to put observers in."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from qops.graphs.mutation import written
from qops.graphs.nodes import argument, packet, readers, tensor_of
from qops.quantizer.legacy.planner import rules

aten = torch.ops.aten

_DROPOUTS = (aten.dropout, aten.dropout_, aten.feature_dropout, aten.feature_dropout_)


def is_idle_dropout(node: Node) -> bool:
    return packet(node) in _DROPOUTS and not argument(node, 2)


def _overwritten_groups(graph: Graph) -> list[list[Node]]:
    """The nodes that share each piece of memory that some op writes to, in graph order."""
    groups: dict[StorageWeakRef, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        value = node.meta.get("val")
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, torch.Tensor) and part.layout == torch.strided:
                groups[StorageWeakRef(part.untyped_storage())].append(node)
    targets = {target for node in graph.nodes for target in written(node)}
    return [group for group in groups.values() if targets.intersection(group)]


def overwritten(graph: Graph) -> set[Node]:
    """The nodes whose memory changes after they are computed, or that change it."""
    return {node for group in _overwritten_groups(graph) for node in group}


def _out_of_place(node: Node) -> Any:
    namespace, name, overload = str(node.target).split(".")
    op = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    if namespace != "aten" or not name.endswith("_") or op is None:
        return None
    pointwise = torch.Tag.pointwise in op.tags or op.overloadpacket in rules.ACTIVATIONS
    dtypes = {t.dtype for t in map(tensor_of, node.all_input_nodes) if t is not None}
    return op if pointwise and len(dtypes) == 1 else None


def _remove_mutation(graph: Graph) -> None:
    """Respells in-place ops where nothing can see the write except through their result."""
    for group in _overwritten_groups(graph):
        writers = {user for node in group for user in node.users if node in written(user)}
        seen_elsewhere = any(node.op != "call_function" for node in group) or any(
            node < writer < user for writer in writers for node in group for user in readers(node)
        )
        if not seen_elsewhere and all(map(_out_of_place, writers)):
            for writer in writers:
                writer.target = _out_of_place(writer)


def _read_after_writes(graph: Graph) -> None:
    """Gives each reader of overwritten memory its own alias, made just before it reads.

    torchao puts an observer directly behind the producer, where it would miss later writes.
    """
    changing = overwritten(graph)
    for node in [node for node in graph.nodes if node in changing and tensor_of(node) is not None]:
        for user in readers(node):
            is_view = user in changing and packet(user) in (*rules.VIEWS, aten.alias)
            if user.op == "call_function" and not written(user) and not is_view:
                _insert_alias(node, user)


def _insert_alias(value: Node, user: Node) -> None:
    with user.graph.inserting_before(user):
        alias = user.graph.call_function(aten.alias.default, (value,))
    alias.meta["val"] = value.meta["val"]
    user.replace_input_with(value, alias)


def normalize(graph: Graph) -> None:
    """Drops idle dropouts, and gives in-place ops, views and clamps their general spelling."""
    for node in list(graph.nodes):
        if is_idle_dropout(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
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
