"""Works out which inputs quantization would turn into a plausible but wrong result.

Such an input holds NaN, or values far outside the calibrated range of the first quantize op that it
reaches.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qops.graphs.nodes import argument, packet, readers
from qops.quantizer.graph import ops
from qops.quantizer.graph.marks import stored_shape
from qops.quantizer.graph.weights import constants, evaluate, input_of
from qops.quantizer.internals import pytree
from qops.quantizer.runtime.checks import Limit, Range
from qops.quantizer.tracing.signature import Form, Like

aten = torch.ops.aten

_QUANTIZE = ops.QUANTIZE_OPS[0].default
# The range of a slice says nothing about the rest of the tensor, so these ops are not followed.
_PIECES = (aten.slice, aten.select, aten.narrow, aten.chunk, aten.split, aten.split_with_sizes)
# The ops whose results have about the same range as their inputs.
_KEEP_RANGE = {
    *(*ops.VIEWS, *ops.CASTS, *ops.CATS, *ops.NEAREST, *ops.BILINEAR, aten.upsample_bicubic2d),
    *(aten.pad, aten.constant_pad_nd, aten.pixel_unshuffle, aten.flip, aten.stack, aten.repeat),
}.difference(_PIECES, [aten.unbind])
_INVERSES: dict[Any, Any] = {
    aten.add: torch.sub,
    aten.sub: torch.add,
    aten.mul: torch.div,
    aten.div: torch.mul,
}


def _is_a_crop(node: Node) -> bool:
    """Whether `node` is a slice that keeps everything, or that only crops a spatial axis."""
    if packet(node) is not aten.slice:
        return False
    rank, whole = len(stored_shape(node)), node.args[2:] == (0, sys.maxsize)
    return whole or (rank > 3 and argument(node, 1) % rank > 1)


def _back_to_inputs(
    node: Node, ends: Range, fixed: set[Node], fetch: Callable[[str], Any]
) -> Iterator[tuple[Node, Range]]:
    """Maps the range `ends` of `node` back to the graph's inputs, and yields each with its range.

    It follows only ops that move values, or that scale or shift them by constants.
    """
    sources: Any = []
    if node.op == "placeholder":
        yield node, ends
    elif packet(node) in _KEEP_RANGE or _is_a_crop(node):
        sources = node.args[0] if isinstance(node.args[0], Sequence) else node.args[:1]
    elif packet(node) in _INVERSES and len(node.args) == 2 and not node.kwargs:
        x, other = node.args
        if x in fixed and packet(node) in (aten.add, aten.mul):
            x, other = other, x
        if other in fixed or not isinstance(other, Node):
            given = torch.as_tensor(evaluate(other, fetch), device="cpu").double().reshape(-1, 1)
            found = _INVERSES[packet(node)](given.new_tensor(ends), given)
            sources, ends = [x] if found.isfinite().all() else [], (found.min(), found.max())
    for source in sources:
        if isinstance(source, Node) and source not in fixed:
            yield from _back_to_inputs(source, (float(ends[0]), float(ends[1])), fixed, fetch)


def _first_roundings(graph: Graph, fetch: Callable[[str], Any]) -> dict[Node, list[Any]]:
    """For each quantize op that leads back to graph inputs, the `(input, range)` pairs."""
    fixed, found = constants(graph), {}
    for node in graph.find_nodes(op="call_function", target=_QUANTIZE):
        if node not in fixed:
            x, scale, zero_point, low, high = node.args[:5]
            ends = (low - zero_point) * scale, (high - zero_point) * scale
            found[node] = list(_back_to_inputs(x, ends, fixed, fetch))
    return {node: pairs for node, pairs in found.items() if pairs}


class Limits:
    """The limits on a module's arguments, as worked out from its q/dq graphs.

    Attributes:
        limits: For each checked tensor, its argument's name, its index among that argument's
            leaves, and its `Limit`.
        entrances: The names of the codes buffers of the first layers, which read an argument.
    """

    def __init__(
        self,
        path: str,
        graphs: list[tuple[Form, Graph, Callable[[str], Any]]],
        device: torch.device,
    ) -> None:
        ranges = defaultdict[tuple[str, int], list[Range]](list)
        self.entrances: set[str] = set()
        for form, graph, fetch in graphs:
            places = [
                (name, index)
                for name, spec in zip(form.names, form.specs, strict=True)
                for index in range(spec.num_leaves if spec else 1)
            ]
            place_of = dict(zip(graph.find_nodes(op="placeholder"), places, strict=True))
            rounds = any(packet(node) in ops.QUANTIZE_OPS for node in graph.nodes)
            for (node, place), like in zip(place_of.items(), form.inputs.values(), strict=True):
                is_float = isinstance(like, Like) and like.dtype.is_floating_point
                if rounds and is_float and readers(node):
                    ranges.setdefault(place, [])
            for quantize, pairs in _first_roundings(graph, fetch).items():
                self.entrances.update(_weights_fed_by(quantize))
                for node, ends in pairs:
                    ranges[place_of[node]].append(ends)
        inside = f" of {path!r}" if path else ""
        self.limits = [
            (name, index, Limit(f"the argument {name!r}{inside}", found, device))
            for (name, index), found in ranges.items()
        ]

    def paired(self, named: dict[str, Any]) -> Iterator[tuple[Limit, Tensor]]:
        """Yields each limit with the tensor that it applies to, given a call's named arguments."""
        for name, index, limit in self.limits:
            value = named.get(name)
            leaves = [value] if isinstance(value, Tensor) else pytree.tree_leaves(value)
            if index < len(leaves) and isinstance(leaves[index], Tensor):
                yield limit, leaves[index]


def _weights_fed_by(quantize: Node) -> Iterator[str]:
    """The names of the codes buffers of the layers whose input comes from `quantize`."""
    for values in quantize.users:
        for layer in values.users:
            if packet(layer) in ops.LAYERS and input_of(layer) is values:
                for weight in layer.all_input_nodes:
                    if packet(weight) is ops.DEQUANTIZE_OPS[1]:
                        yield str(weight.all_input_nodes[0].target)
