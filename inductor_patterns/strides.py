"""Corrects example values whose strides, from PyTorch's shape functions, differ from eager's."""

from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.targets import aten
from qops.graphs.mutation import storage_id
from qops.graphs.nodes import same_strides, value, value_key, values
from qops.ops.layout import format_of

# In eager on the CPU these ops keep a channels-last input's layout, unlike their shape functions.
_MISJUDGED = (aten.roll.default, aten.channel_shuffle.default, aten.group_norm.default)


def _eager(node: Node, changed: set[Node]) -> Any:
    """The example value of `node` with eager's strides. `changed` holds the nodes fixed so far."""
    args, kwargs = values((node.args, node.kwargs))
    with internals.fake_mode_of(value(node)):
        if node.target in _MISJUDGED and args[0].device.type == "cpu":
            return torch.empty_like(value(node), memory_format=format_of(args[0]))
        is_repeatable = torch.Tag.inplace_view not in node.target.tags  # type: ignore[union-attr]
        if is_repeatable and not changed.isdisjoint(node.all_input_nodes):
            with suppress(RuntimeError, ValueError):  # Then eager fails too.
                return node.target(*args, **kwargs)  # type: ignore[operator]
    return value(node)


def correct_strides(graph: Graph) -> None:
    """Corrects the example values in place. Each keeps its storage, which `Writes` tracks."""
    changed: set[Node] = set()
    for node in graph.nodes:
        old = value(node)
        is_plain = isinstance(node.target, internals.OpOverload) and torch.is_tensor(old)
        if not is_plain or (node.target not in _MISJUDGED and not changed):
            continue
        if internals.depends_on_data(old) or same_strides(new := _eager(node, changed), old):
            continue
        if storage_id(new) != storage_id(old):
            with internals.fake_mode_of(old):
                new = old.as_strided(new.shape, new.stride())
        node.meta[value_key(node)] = new
        changed.add(node)
