"""Adds and removes nodes, and keeps their example values and module metadata correct."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from inductor_patterns import internals
from inductor_patterns.internals import OpOverload
from qops.graphs.nodes import dim_order, has_format, value_key, values
from qops.ops.layout import format_of

# Keys in a node's `meta`.
PREPARES = "qops_prepares"  # Marks a helper node of a rewrite, which is not an op of the model.
REARRANGED = "qops_rearranged"  # Marks a node that only rearranges a stored tensor.


def is_stored(node: Node) -> bool:
    """Whether `node` is a graph input or attribute, or a rewrite's rearrangement of one."""
    return node.op in ("placeholder", "get_attr") or REARRANGED in node.meta


def set_argument(node: Node, name: str, given: Any) -> None:
    assert isinstance(node.target, OpOverload)
    names = [each.name for each in internals.schema_of(node.target).arguments]
    node.update_arg(names.index(name), given)


def insert(
    before: Node, target: Callable[..., Any], *args: Any, result: Any = None, **kwargs: Any
) -> Node:
    """Inserts a call before the node `before`, and gives it that node's module and annotations.

    `result` is the call's example value. By default it is computed from those of the arguments.
    """
    if result is None:
        fakes = values((args, kwargs))
        with internals.fake_mode_of(fakes):
            result = target(*fakes[0], **fakes[1])
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    for key in ("nn_module_stack", "stack_trace", "torch_fn", "custom"):
        if key in before.meta:
            node.meta[key] = before.meta[key]
    sources = node.all_input_nodes or [before]
    node.meta[value_key(sources[0])] = result
    return node


def with_strides_of(eager: torch.Tensor, node: Node, before: Node) -> Node:
    """Inserts a copy of `node` that has the strides of the tensor `eager`.

    The copy is made of ATen ops, so that Inductor can fuse it into its reader.
    """
    aten = torch.ops.aten
    if has_format(eager, format_of(eager)):
        return insert(before, aten.clone.default, node, memory_format=format_of(eager))
    order = dim_order(eager)
    if order == [0, 2, 3, 4, 1]:
        return insert(before, aten.clone.default, node, memory_format=torch.channels_last_3d)
    permuted = insert(before, aten.permute.default, node, order)
    dense = insert(before, aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return insert(before, aten.permute.default, dense, [order.index(i) for i in range(len(order))])


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erases those of `nodes` that have no users, last first, so that whole dead chains go."""
    for node in sorted(set(nodes), reverse=True):
        if not node.users and not internals.is_erased(node):
            node.graph.erase_node(node)
