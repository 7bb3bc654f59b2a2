"""Gives a grouped transposed convolution a scale for each output channel.

Its weight is [in, out / groups, kH, kW], where no one axis counts the outputs. So the codes are
kept as [out, in / groups, kH, kW], and put in the op's order after they are dequantized.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from qops.graphs.nodes import argument, packet
from qops.quantizer.fold import evaluate
from qops.quantizer.nodes import DEQUANTIZE_OPS

aten = torch.ops.aten

GROUPS = "qops_groups"


def _swapped(weight: torch.Tensor, groups: int) -> torch.Tensor:
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).contiguous()


def _layers(graph: Graph) -> list[Node]:
    return [n for n in graph.nodes if packet(n) is aten.conv_transpose2d and argument(n, 6) > 1]


def weights(prepared: GraphModule) -> list[torch.Tensor | None]:
    """The float weight of each such layer, where it is observed by channel."""
    found = []
    for layer in _layers(prepared.graph):
        observer: Any = layer.args[1]
        by_channel = observer.op == "call_module" and hasattr(
            prepared.get_submodule(observer.target), "ch_axis"
        )
        found.append(evaluate(prepared, observer.args[0]) if by_channel else None)
    return found


def regroup(converted: GraphModule, floats: list[torch.Tensor | None]) -> None:
    graph = converted.graph
    for layer, weight in zip(_layers(graph), floats, strict=True):
        dequantize: Any = layer.args[1]
        if weight is None or packet(dequantize) is not DEQUANTIZE_OPS[1]:
            continue
        if dequantize.args[3] != 1 or len(dequantize.users) > 1:
            continue
        groups = argument(layer, 6)
        values = _swapped(weight, groups)
        largest = dequantize.args[5]
        scales = (values.abs().amax((1, 2, 3)) / largest).clamp_min(torch.finfo(torch.float32).eps)
        codes = (values / scales.view(-1, 1, 1, 1)).round().to(torch.int8)
        stored = codes, scales, torch.zeros_like(scales, dtype=torch.int64)
        for node, value in zip(dequantize.args, stored, strict=False):
            setattr(converted, node.target, value)
        dequantize.update_arg(3, 0)
        dequantize.meta[GROUPS] = groups
        if values.shape[:2] != (groups, 1):  # A depthwise layer's two orders are the same.
            # Ahead of the activations, so that the layer's chain stays in one piece.
            for node in reversed([*dequantize.all_input_nodes, dequantize]):
                graph.find_nodes(op="placeholder")[-1].append(node)
            with graph.inserting_before(dequantize.next):
                split = [groups, -1, *values.shape[1:]]
                node = graph.call_function(aten.reshape.default, (dequantize, split))
                node = graph.call_function(aten.transpose.int, (node, 1, 2))
                layer.update_arg(
                    1, graph.call_function(aten.reshape.default, (node, [*weight.shape]))
                )


def migrate(graph: Graph, state: dict[str, Any], prefix: str) -> None:
    """Rewrites a state dict in which the groups share their scales. No value changes."""
    for node in graph.nodes:
        if GROUPS in node.meta:
            groups = node.meta[GROUPS]
            codes, scales, zeros = (prefix + arg.target for arg in node.args[:3])
            ours = operator.attrgetter(node.args[1].target)(graph.owning_module)
            if {codes, scales, zeros} <= state.keys() and len(state[scales]) * groups == len(ours):
                state[codes] = _swapped(state[codes], groups)
                state[scales], state[zeros] = (
                    state[scales].repeat(groups),
                    state[zeros].repeat(groups),
                )
