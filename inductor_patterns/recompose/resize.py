"""Recognises gathers and arithmetic as an interpolation.

Neither the last node nor the shapes tell which interpolation it was, so the nodes are run on
random images, and a candidate counts only if it gives the same pixels.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from inductor_patterns import internals
from inductor_patterns.recompose.shuffle import Found
from inductor_patterns.targets import aten, is_copy
from qops.graphs.nodes import arguments, op_name, value

_GATHERS = (aten.index.Tensor, aten._unsafe_index.Tensor)
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_INDEX_ARITHMETIC = {
    *("arange", "add", "sub", "mul", "div", "clamp", "clamp_min", "clamp_max", "floor"),
    *("view", "view_copy", "unsqueeze", "unsqueeze_copy", "_to_copy", "_to_dim_order_copy", "to"),
    "scalar_tensor",
}
# Bilinear decomposes into 13 nodes that touch the image.
_MAX_IMAGE_NODES = 20
# Offsets from the traced sizes, at which a candidate is tested under dynamic shapes. The large ones
# would expose a clamp to a fixed size.
_SIZE_OFFSETS = ((0, 0), (1, 2), (2, 5), (3, 1), (7, 4), (1021, 3), (5, 1021))


@dataclass
class _Subgraph:
    """Nodes that are linear in the gathered `source`, and the size arithmetic that they read."""

    image_nodes: set[Node]
    size_nodes: set[Node]
    source: Node | None = None

    def add_sizes(self, node: Node) -> bool:
        """Collects `node` and its inputs as index arithmetic, and returns whether they all fit."""
        held = value(node)
        if isinstance(held, Tensor):
            if node.op != "call_function" or op_name(node) not in _INDEX_ARITHMETIC:
                return False
        elif not isinstance(held, int | torch.SymInt | torch.SymFloat):
            return False
        is_leaf = node in self.size_nodes or isinstance(held, int | torch.SymInt)
        if not is_leaf and not all(map(self.add_sizes, node.all_input_nodes)):
            return False
        self.size_nodes.add(node)
        return True

    def add_image(self, node: Any) -> bool:
        """Collects `node` and its inputs back to the gathers, and returns whether they all fit."""
        if not isinstance(node, Node) or len(self.image_nodes) > _MAX_IMAGE_NODES:
            return False
        if node in self.image_nodes:
            return True
        self.image_nodes.add(node)
        if node.target in _GATHERS:
            source, indices = arguments(node)
            self.source = self.source or source
            spatial = len(indices) == 4 and indices[0] is None and indices[1] is None
            fits = source is self.source and spatial and value(source).dim() == 4
            return fits and all(index and self.add_sizes(index) for index in indices[2:])
        if node.target == aten.mul.Tensor:
            weight = node.args[1]
            is_weight = isinstance(weight, Node) and self.add_sizes(weight)
            return is_weight and self.add_image(node.args[0])
        if node.target in _SUMS:
            return all(map(self.add_image, node.args[:2]))
        return is_copy(node) and self.add_image(node.args[0])

    def run(self, image: Tensor, sizes: dict[Any, int]) -> dict[Node, Any]:
        """Evaluates every node on `image`, with the values in `sizes` for the symbols."""
        assert self.source is not None
        results: dict[Node, Any] = {self.source: image}
        for node in sorted(self.image_nodes | self.size_nodes):
            if isinstance(value(node), int | torch.SymInt):
                results[node] = internals.evaluate(value(node), sizes)
                continue
            args, kwargs = map_arg((node.args, node.kwargs), results.__getitem__)
            on_cpu = {key: "cpu" if key == "device" else given for key, given in kwargs.items()}
            target: Any = node.target
            results[node] = target(*args, **on_cpu)
        return results


def _probes(subgraph: _Subgraph, last: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields random images, each with the subgraph's result for it."""
    assert subgraph.source is not None
    height, width = value(subgraph.source).shape[2:]
    ranges = internals.symbol_ranges([height, width, *map(value, subgraph.size_nodes)])
    generator = torch.Generator().manual_seed(0)
    for offsets in _SIZE_OFFSETS if ranges else _SIZE_OFFSETS[:1]:
        shifted = zip(ranges.items(), itertools.cycle(offsets))
        sizes = {symbol: min(hint + offset, most) for (symbol, (hint, most)), offset in shifted}
        shape = internals.evaluate(height, sizes), internals.evaluate(width, sizes)
        # Eager's choice of pixels can depend on the layout.
        for channels, layout in ((1, torch.contiguous_format), (4, torch.channels_last)):
            image = torch.rand(1, channels, *shape, generator=generator, device="cpu")
            image = image.contiguous(memory_format=layout)
            yield image, subgraph.run(image, sizes)[last]


def _geometries(subgraph: _Subgraph, last: Node, probe: tuple[Tensor, Tensor]) -> list[Any]:
    """Each (size, scale factors) that gives the probe's shape, the likelier first."""
    literals = internals.tree_leaves([node.args for node in subgraph.size_nodes])
    steps = {c for c in literals if isinstance(c, float) and c > 0}
    axes = []
    for before, after in zip(probe[0].shape[2:], probe[1].shape[2:], strict=True):
        guesses = [after / before, *sorted(steps), *sorted(round(1 / c, 12) for c in steps)]
        axes.append([f for f in dict.fromkeys(guesses) if int(before * f) == after])
    by_factor = [(None, list(factors)) for factors in itertools.product(*axes)]
    size = list(value(last).shape[2:])
    if all(isinstance(each, int) for each in size):
        return [(size, None), *by_factor]
    by_text = {str(value(node)): node for node in subgraph.size_nodes}
    size = [each if isinstance(each, int) else by_text.get(str(each)) for each in size]
    return by_factor if None in size else [*by_factor, (size, None)]


def _reproduces(target: Any, flags: list[bool], geometry: Any, probes: list[Any]) -> bool:
    """Whether the interpolation `target` gives the expected result for every probe."""
    size, factors = geometry
    for image, expected in probes:
        result = target(image, size and expected.shape[2:], *flags, factors)
        # A decomposed bilinear rounds its coordinates differently, and more so far from the origin.
        tolerance = (1e-5 + 2e-7 * max(image.shape)) if flags else 0
        if result.shape != expected.shape or (result - expected).abs().max() > tolerance:
            return False
    return True


def find_resize(last: Node) -> Found | None:
    """The interpolation that the nodes ending in `last` compute, or None."""
    subgraph = _Subgraph(set(), set())
    if last.target not in (*_GATHERS, *_SUMS) or not subgraph.add_image(last):
        return None
    assert subgraph.source is not None
    nodes = [subgraph.source, *subgraph.image_nodes, *subgraph.size_nodes]
    if value(last).dim() != 4 or internals.depends_on_data([value(node) for node in nodes]):
        return None
    candidates: list[tuple[Any, list[bool]]] = [
        (aten.upsample_nearest2d.vec, []),
        (aten._upsample_nearest_exact2d.vec, []),
    ]
    if last.target in _SUMS:
        candidates = [(aten.upsample_bilinear2d.vec, [align]) for align in (False, True)]
    with internals.real_tensors():
        try:
            probes = list(_probes(subgraph, last))
        except (IndexError, RuntimeError):  # It does not work for every size or channel count.
            return None
        for geometry in _geometries(subgraph, last, probes[0]) if probes[0][1].numel() else []:
            for target, flags in candidates:
                if _reproduces(target, flags, geometry, probes):
                    return target, [subgraph.source, geometry[0], *flags, geometry[1]], nodes[1:]
    return None
