"""Leaves a result in float where one scale would wipe out some of its channels.

Boxes in pixels beside scores are the usual case. Behind the last layer a rounding saves little.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from qops.graphs.nodes import argument, packet
from qops.quantizer import closeness, rules
from qops.quantizer.copies import cloned, unseen
from qops.quantizer.nodes import DEQUANTIZE_OPS, QUANTIZE_OPS, unrounded

_CLEAR = 20.0  # In dB.
_FEWEST_STEPS = 6  # A channel that never gets this many steps from zero is less clear than that.


def _behind_every_layer(module: GraphModule) -> list[Node]:
    feeding: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if packet(node) in rules.LAYERS or node in feeding:
            feeding.update(node.all_input_nodes)
    found = module.graph.find_nodes(op="call_function", target=QUANTIZE_OPS[0].default)
    return [node for node in found if node not in feeding]


def _channel_axes(source: Node, rank: int) -> set[int]:
    if packet(source) in rules.CATS:
        return {argument(source, 1) % rank}
    if packet(source) in (*rules.VIEWS, *DEQUANTIZE_OPS):
        return set()
    if packet(source) in (torch.ops.aten.linear, torch.ops.aten.addmm):
        return {rank - 1}
    return {1} if rank == 4 else {1, rank - 1} if rank > 1 else set()


def _switch_off(module: GraphModule, starts: set[Node]) -> dict[Node, Any]:
    """Switches off `starts` and the roundings that follow them, and returns their targets."""
    behind, targets = set(starts), {}
    for node in module.graph.nodes:
        if node in behind or behind.intersection(node.all_input_nodes):
            behind.add(node)
            if node.target in (QUANTIZE_OPS[0].default, DEQUANTIZE_OPS[0].default):
                targets[node], node.target = node.target, unrounded
    return targets


def spare_faint_channels(module: GraphModule, batches: list[list[Any]]) -> None:
    """Switches off such roundings if a channel of the result shows it. `batches` are flat."""
    tails = set(_behind_every_layer(module))
    peaks: dict[tuple[Node, int, int], torch.Tensor] = {}

    class Watcher(torch.fx.Interpreter):
        def run_node(self, node: Node) -> Any:
            if node in tails and (value := self.env[node.all_input_nodes[0]]).numel():
                for axis in _channel_axes(node.all_input_nodes[0], value.ndim):
                    peak = value.abs().movedim(axis, 0).reshape(value.shape[axis], -1).amax(1)
                    key = node, axis, len(peak)
                    peaks[key] = torch.maximum(peak, peaks.get(key, peak))
            return super().run_node(node)

    def results(runner: torch.fx.Interpreter) -> list[Any]:
        with unseen(module):
            return [cloned(runner.run(*cloned(b), enable_io_processing=False)) for b in batches]

    rounded = results(Watcher(module)) if tails else []
    starving = {
        node
        for (node, _, _), peak in peaks.items()
        if ((peak > 0) & (peak < _FEWEST_STEPS * node.args[1])).any()  # type: ignore[operator]
    }
    if targets := _switch_off(module, starving):
        exact = results(torch.fx.Interpreter(module))
        if not closeness.faults(exact, rounded, _CLEAR, _CLEAR):
            for node, target in targets.items():
                node.target = target
