"""Rewrites a converted graph to work on one token at a time."""

from typing import Any

import torch
from torch.fx import Graph, Node

from qops.graphs.nodes import packet
from qops.quantizer.nodes import DEQUANTIZE_OPS, INDICES, QUANTIZE_OPS

aten = torch.ops.aten
_decomposed = torch.ops.quantized_decomposed


def scale_each_token(graph: Graph) -> None:
    """In place of one range for all, which the largest token would set."""
    for node in graph.nodes:
        if node.target is _decomposed.choose_qparams.tensor:
            node.target = _decomposed.choose_qparams_per_token_asymmetric.default
            node.args = node.args[0], torch.int8
        elif node.target is QUANTIZE_OPS[0].tensor:
            node.target = QUANTIZE_OPS[2].default
        elif node.target is DEQUANTIZE_OPS[0].tensor:
            node.target, node.args = DEQUANTIZE_OPS[2].default, (*node.args, torch.float32)


def look_up_codes(graph: Graph) -> None:
    """Has each int8 embedding dequantize the rows that it picks, and not its whole table."""
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default):
        table: Any = node.args[0]
        if packet(table) is not DEQUANTIZE_OPS[1] or table.args[3] != 0:
            continue

        def call(op: Any, *args: Any, like: Node = node) -> Node:
            with graph.inserting_before(like):
                made = graph.call_function(op, args)
            made.meta.update({k: v for k, v in like.meta.items() if k == "nn_module_stack"})
            return made

        codes = call(aten.embedding.default, table.args[0], node.args[1])
        scales = call(aten.unsqueeze.default, table.args[1], 1)
        scales = call(aten.embedding.default, scales, node.args[1])
        node.target, node.kwargs = aten.mul.Tensor, {}
        node.args, node.meta[INDICES] = (call(aten.to.dtype, codes, torch.float32), scales), True
    graph.eliminate_dead_code()


def indices_of(lookup: Node) -> Any:
    """Of a node that has `INDICES`."""
    return lookup.all_input_nodes[1].args[1]
