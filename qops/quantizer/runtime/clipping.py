"""Finds out whether an input is so far beyond the calibrated ranges that the result is wrong."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from qops.quantizer import closeness
from qops.quantizer.copies import cloned
from qops.quantizer.graph import names
from qops.quantizer.graph.nodes import copy_graph, is_random, written
from qops.quantizer.graph.ops import DEQUANTIZE_OPS, QUANTIZE_OPS
from qops.quantizer.graph.running import run_graph
from qops.quantizer.warning import listed

_CLIPPED = 0.03  # Of a tensor's norm, which is an error of 30 dB.
_QUANTIZE, _DEQUANTIZE = QUANTIZE_OPS[0].default, DEQUANTIZE_OPS[0].default


def _clips(quantize: Node, value: Tensor) -> bool:
    given: Any = quantize.args
    scale, zero_point, low, high = given[1:5]
    kept = value.clamp((low - zero_point) * scale, (high - zero_point) * scale)
    return bool((value - kept).norm() > _CLIPPED * value.norm())


def _entrance(graph: Graph) -> Graph:
    """The part of `graph` that comes before its first roundings, which are its results."""
    graph, behind = copy_graph(graph), set[Node]()
    firsts = []
    for node in graph.nodes:
        if not behind.isdisjoint(node.all_input_nodes) or node.target is _QUANTIZE:
            firsts += [node] * behind.isdisjoint(node.all_input_nodes)
            behind.add(node)
    graph.output_node().args = (firsts,)
    for node in reversed(list(graph.nodes)):
        if not (node.users or node.op in ("placeholder", "output")):
            graph.erase_node(node)
    return graph


def _unrounded(graph: Graph) -> Graph:
    graph = copy_graph(graph)
    for node in list(graph.nodes):
        if node.target in (_QUANTIZE, _DEQUANTIZE) and node.args[0].op != "get_attr":
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    return graph


def findings(graph: Graph, fetch: Callable[[str], Any], inputs: list[Any]) -> list[str]:
    """Looks at what the first roundings clip, which is quick, and only then at the results."""
    if any(
        is_random(node) or any(n.op == "get_attr" for n in written(node)) for node in graph.nodes
    ):
        return []  # A second run would leave a mark.
    clipped: dict[str, None] = {}

    def look(node: Node, value: Any) -> Any:
        if any(user.target is _QUANTIZE and _clips(user, value) for user in node.users):
            clipped[node.name] = None
        return value

    def results(each: Graph) -> list[Any]:
        found = run_graph(each, fetch, cloned(inputs))
        return [found[0] if len(found) == 1 else found]

    run_graph(_entrance(graph), fetch, cloned(inputs), look)
    if not (clipped and (faults := closeness.faults(results(_unrounded(graph)), results(graph)))):
        return []
    labels = [names.label(node) for node in graph.nodes if node.name in clipped]
    return [
        f"this input is beyond the ranges that calibration saw, first at {listed(labels[:4])}, and "
        f"so {faults[0]}. Calibrate on inputs like it."
    ]
