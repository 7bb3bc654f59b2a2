"""Tells what a graph computes from its weights alone apart from what depends on its inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from qops.graphs.nodes import METADATA_OPS, aten, is_random, packet
from qops.quantizer.graph.marks import CHANGING, stored_shape


def input_of(layer: Node) -> Any:
    """The activation that a convolution or a matrix product multiplies by its weight."""
    return layer.args[1] if packet(layer) is aten.addmm else layer.args[0]


def stored_weight(weight: Node) -> tuple[Node, bool]:
    """Looks through matrix transposes: returns their source, and whether `weight` is transposed."""
    is_flipped, flips = False, (aten.t, aten.mT, aten.numpy_T, aten.transpose)
    while packet(weight) in flips and len(stored_shape(weight)) == 2:
        is_flipped ^= len({dim % 2 for dim in weight.args[1:]}) != 1  # type: ignore[operator]
        weight = weight.all_input_nodes[0]
    return weight, is_flipped


def constants(graph: Graph, changing: set[Node] | None = None) -> set[Node]:
    """The nodes that depend on weights alone.

    `changing` holds the nodes that mutate or are mutated. By default they are read from `meta`.
    """
    found: set[Node] = set()
    for node in graph.nodes:
        changes = CHANGING in node.meta if changing is None else node in changing
        is_fixed = node.op in ("get_attr", "call_function") and not (changes or is_random(node))
        if is_fixed and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def evaluate(arguments: Any, fetch: Callable[[str], Any]) -> Any:
    """The values of constant nodes. `fetch` gives an attribute by its name."""

    def run(node: Any) -> Any:
        if node.op == "get_attr":
            return fetch(node.target)
        return node.target(*evaluate(node.args, fetch), **evaluate(node.kwargs, fetch))

    return torch.fx.map_arg(arguments, run)


def reading_inputs(graph: Graph) -> set[Node]:
    """The nodes that depend on the inputs' values, and not only on their sizes."""
    found = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        name = getattr(packet(node), "__name__", "")
        blind = node.target in METADATA_OPS or name.endswith("_like") or name.startswith("new_")
        if not blind and found.intersection(node.all_input_nodes):
            found.add(node)
    return found
