"""Splits a layer's 16-bit input into a high and a low 8-bit one: `layer(high) + layer(low)`.

Both products are exact int8 ones, which all of our kernels and all other runtimes support. An int16
q and dq would run in float in XNNPACK and TensorRT, and needs a later opset in ONNX.
"""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from qops.graphs.nodes import packet, readers
from qops.quantizer.graph.marks import GAINS, LOW_BYTE, MODULES, SHAPE, STANDS_FOR, mark
from qops.quantizer.graph.ops import DEQUANTIZE_OPS, LAYERS, PRODUCTS
from qops.quantizer.graph.weights import input_of

aten = torch.ops.aten


def _add(before: Node, like: Node, op: Any, *args: Any) -> Node:
    """Inserts a call of `op` with the metadata of `like`, tagged as work for the low byte."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args)
    node.meta = {key: like.meta[key] for key in (MODULES, SHAPE, GAINS) if key in like.meta}
    node.meta[LOW_BYTE] = True
    return node


def _own_weight(weight: Any) -> Any:
    """Duplicates a weight's dequantize, since ExecuTorch's delegates need one for each reader."""
    if weight.op == "get_attr":
        return weight
    source = weight.args[0] if packet(weight) in DEQUANTIZE_OPS else _own_weight(weight.args[0])
    with weight.graph.inserting_after(weight):
        twin = weight.graph.call_function(weight.target, (source, *weight.args[1:]))
    twin.meta = weight.meta | {LOW_BYTE: True}
    return twin


def _without_bias(layer: Node, x: Node) -> Node:
    """A copy of `layer` that reads `x` and has no bias, so that the sum has the bias once."""
    if packet(layer) is aten.addmm:
        return _add(layer, layer, aten.mm.default, x, _own_weight(layer.args[2]))
    rest = () if packet(layer) in PRODUCTS else (None, *layer.args[3:])
    twin = _add(layer, layer, layer.target, x, _own_weight(layer.args[1]), *rest)
    twin.kwargs = layer.kwargs
    return twin


def split(high: Node, layers: Container[Node]) -> list[Node]:
    """Adds a mark for the remainder that the mark `high` leaves, and returns `[high, low]`.

    A reader among `layers`, which have int8 weights, runs once for each byte. Any other reader is
    given `high + low`.
    """
    source, users, place = high.all_input_nodes[0], readers(high), high.next
    low = _add(place, high, mark, _add(place, high, aten.sub.Tensor, source, high))
    for user in users:
        is_layer = user in layers and packet(user) in LAYERS and input_of(user) is high
        if not is_layer or (packet(user) is aten.addmm and user.kwargs):
            user.replace_input_with(high, _add(user, high, aten.add.Tensor, high, low))
            continue
        later = list(user.users)
        total = _add(user.next, user, aten.add.Tensor, user, _without_bias(user, low))
        total.meta[STANDS_FOR] = user.meta.get(STANDS_FOR, user.name)
        for each in later:
            each.replace_input_with(user, total)
    return [high, low]
