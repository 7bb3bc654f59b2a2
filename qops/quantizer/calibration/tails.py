"""Leaves a result in float where one scale would wipe out some of its channels.

Boxes in pixels beside scores are the usual case. Behind the last layer a rounding saves little.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from qops.graphs.nodes import argument, packet
from qops.quantizer import closeness
from qops.quantizer.conversion.apply import apply
from qops.quantizer.copies import cloned, tensors, unseen
from qops.quantizer.graph import ops
from qops.quantizer.graph.nodes import ROUNDS
from qops.quantizer.graph.running import run_graph
from qops.quantizer.recipe import Layer, Uses
from qops.quantizer.tracing.capture import Captured, device_of

_CLEAR = 20.0  # In dB.
_FEWEST_STEPS = 6  # A channel that never gets this many steps from zero is less clear than that.


def _behind_every_layer(graph: Graph) -> set[Node]:
    feeding: set[Node] = set()
    for node in reversed(graph.nodes):
        if packet(node) in ops.LAYERS or node in feeding:
            feeding.update(node.all_input_nodes)
    return set(graph.find_nodes(op="call_function", target=ops.QUANTIZE_OPS[0].default)) - feeding


def _channel_axes(source: Node, rank: int) -> set[int]:
    if packet(source) in ops.CATS:
        return {argument(source, 1) % rank}
    if packet(source) in (*ops.VIEWS, *ops.DEQUANTIZE_OPS):
        return set()
    if packet(source) in (torch.ops.aten.linear, torch.ops.aten.addmm):
        return {rank - 1}
    return {1} if rank == 4 else {1, rank - 1} if rank > 1 else set()


def _uses_from(graph: Graph, starts: set[Node]) -> set[str]:
    """Those that `starts` round, and the rounded ones that follow."""
    behind = set(starts)
    for node in graph.nodes:
        behind |= {node} if behind.intersection(node.all_input_nodes) else set()
    return {name for node in behind for name in node.meta.get(ROUNDS, ())}


def spare_faint_channels(
    captured: Captured, layers: Mapping[str, Layer], uses: Uses, batches: list[list[Any]]
) -> Uses:
    """`uses` without such roundings, if a channel of the result shows it. `batches` are flat."""
    held, device = tensors(captured.model), device_of((tuple(batches), {}))
    held = {name: value for name, value in held.items() if name not in layers}
    derived: dict[str, Any] = {}
    peaks: dict[tuple[Node, int, int], torch.Tensor] = {}

    def note_peaks(node: Node, value: Any) -> Any:
        for user in (
            tails.intersection(node.users) if torch.is_tensor(value) and value.numel() else ()
        ):
            for axis in _channel_axes(node, value.ndim):
                peak = value.abs().movedim(axis, 0).reshape(value.shape[axis], -1).amax(1)
                key = user, axis, len(peak)
                peaks[key] = torch.maximum(peak, peaks.get(key, peak))
        return value

    def results(graph: Graph) -> list[Any]:
        with unseen(captured.model):
            found = (run_graph(graph, (held | derived).get, cloned(b), note_peaks) for b in batches)
            return [cloned(each) for each in found]

    graph = apply(captured.trace, uses, layers, held, derived, device)
    rounded = results(graph) if (tails := _behind_every_layer(graph)) else []
    starving = {
        node
        for (node, _, _), peak in peaks.items()
        if ((peak > 0) & (peak < _FEWEST_STEPS * node.args[1])).any()  # type: ignore[operator]
    }
    if dropped := _uses_from(graph, starving):
        fewer = {name: use for name, use in uses.items() if name not in dropped}
        exact = results(apply(captured.trace, fewer, layers, held, derived, device))
        return fewer if closeness.faults(exact, rounded, _CLEAR, _CLEAR) else uses
    return uses
