"""Finds convex regions of fused ops: those that no path leaves and then enters again."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.regions.links import is_link
from inductor_patterns.targets import is_fused
from qops.graphs.nodes import value, values
from qops.ops.lstm import LSTM
from qops.ops.providers import uses_triton
from qops.ops.schema import OPS
from qops.spec.values import NATIVE_DTYPES

_LAYERS = {LSTM, *(op.overload for op in OPS if op.is_native)}


@dataclass
class Region:
    """The nodes that become one native program. Each list is in graph order."""

    layers: list[Node] = field(default_factory=list)
    links: list[Node] = field(default_factory=list)  # The views and copies between its layers.
    readers: list[Node] = field(default_factory=list)  # Non-layers that depend on its layers.


def is_layer(node: Node) -> bool:
    """Whether the native library can run `node`. The `getitem`s of an LSTM count with the LSTM."""
    if node.target is operator.getitem:
        return node.all_input_nodes[0].target is LSTM and is_layer(node.all_input_nodes[0])
    if not is_fused(node) or node.target not in _LAYERS:
        return False
    given = internals.tree_leaves(values((node.args, node.kwargs)))
    tensors = [each for each in given if isinstance(each, torch.Tensor)]
    return (
        all(t.device.type == "cpu" and t.dtype in NATIVE_DTYPES for t in tensors)
        and not uses_triton(tensors[0].device)
        and not any(isinstance(each, torch.SymFloat | torch.SymBool) for each in given)
        and not internals.depends_on_data((given, value(node)))
    )


def _stays_in_place(node: Node) -> bool:
    """Whether `node` may write to a tensor or draw random numbers, so no op may move past it."""
    if isinstance(node.target, internals.OpOverload):
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags
        return is_random or internals.schema_of(node.target).is_mutable
    is_plain = node.target is operator.getitem or not internals.has_fakes(value(node))
    is_call = node.op not in ("placeholder", "get_attr")
    return is_call and (isinstance(node.target, internals.HigherOrderOperator) or not is_plain)


def find_regions(graph: Graph, takes: Callable[[Node], bool]) -> list[Region]:
    """Groups the nodes that `takes` accepts into regions, greedily and in graph order.

    A region ends at a node with side effects, or at a layer whose input an outside op computed from
    the region's own results.
    """
    regions = [Region()]
    inside: set[Node] = set()  # The current region's layers, and views and copies of them.
    after: set[Node] = set()  # The outside nodes that depend on the current region.
    for node in graph.nodes:
        sources, taken = node.all_input_nodes, takes(node)
        waits = not after.isdisjoint(sources)
        if waits if taken else _stays_in_place(node):
            regions.append(Region())
            inside, after, waits = set(), set(), False
        if taken:
            regions[-1].layers.append(node)
            inside.add(node)
        elif waits or not inside.isdisjoint(sources):
            regions[-1].readers.append(node)
            (inside if not waits and is_link(node) else after).add(node)

    for region in regions:
        needed = set(region.layers)
        for node in reversed(region.readers):
            if not needed.isdisjoint(node.users):
                region.links.insert(0, node)
                needed.add(node)
    return [region for region in regions if region.layers]
