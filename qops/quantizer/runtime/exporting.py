"""Spells a q/dq graph or a single layer for export, so that other runtimes compute it rightly.

XNNPACK claims the dequantizes around an int8 layer before it declines the layer, and they then pass
their codes on as values. Behind an alias, a weight does not look quantized to it. qops's own
rewrites see through the alias.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Interpreter, Node, traceback

from qops import routes
from qops.graphs.nodes import argument, aten, packet, sole_user
from qops.quantizer import internals
from qops.quantizer.graph.marks import MODULES, copy_graph
from qops.quantizer.graph.ops import DEQUANTIZE_OPS, LAYERS, QUANTIZE_OPS, TRANSPOSED
from qops.quantizer.graph.weights import input_of
from qops.quantizer.runtime.checks import Limit
from qops.quantizer.runtime.stored import Stored

_CLAMPS = (aten.relu, aten.relu6, aten.hardtanh)
# XNNPACK claims every op that is attributed to an `nn.Linear`, so ours are given this module stack.
_NO_LAYER = {"L__self__": ("", "torch.nn.Module")}


def is_being_exported(x: Tensor) -> bool:
    """PyTorch's flag alone is also set while another thread exports."""
    return torch.compiler.is_exporting() and not internals.holds_values(x)


@contextmanager
def _outside_layers() -> Iterator[None]:
    """Has export attribute the ops that run inside to no layer."""
    like = Graph().placeholder("like")
    like.meta[MODULES] = dict(_NO_LAYER)
    with traceback.preserve_node_meta(), traceback.set_current_meta(like):
        yield


@internals.run_while_compiling
def _wants_gates() -> bool:
    return not routes.IS_UNCHECKED.get()


def checked(limit: Limit, x: Tensor, in_place: bool = False) -> Tensor:
    """`x`, with a check of it in the graph, if one is being compiled or exported."""
    if torch.compiler.is_dynamo_compiling():
        if torch.compiler.is_exporting():
            return limit.gated(x, in_place) if _wants_gates() else x
        limit.check_in_compiled_code(x)
    elif is_being_exported(x) and _wants_gates():
        with _outside_layers():
            return limit.gated(x, in_place)
    return x


def _for_onnx(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `op`. If it dequantizes an int8 weight, the codes are first shifted to uint8.

    Without VNNI, ONNX Runtime's sums saturate with int8 weights, but not with uint8 ones.
    """
    if op is DEQUANTIZE_OPS[1].default and args[6] == torch.int8:
        codes, scales, zeros, axis, low, high, _ = args
        unsigned = (codes.to(torch.int32) + 128).to(torch.uint8)
        args = unsigned, scales, zeros + 128, axis, low + 128, high + 128, torch.uint8
    return op(*args, **kwargs)


class ForOnnx(Interpreter):
    """Runs a graph for ONNX export."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return _for_onnx(target, *args, **kwargs)


def exported_weight(stored: Stored, is_flipped: bool) -> Tensor:
    """The dequantized weight of a layer that is exported alone, and so has a float result."""
    if torch.onnx.is_in_onnx_export():
        return stored.dequantized(is_flipped, _for_onnx)
    if not stored.input or stored.input.span != "calibration":
        return stored.dequantized(is_flipped)
    with _outside_layers():
        return aten.alias.default(stored.dequantized(is_flipped))


def _xnnpack_declines(layer: Node) -> bool:
    """Whether XNNPACK has no int8 kernel for a layer whose input has a calibrated range."""
    if input_of(layer).target is not DEQUANTIZE_OPS[0].default:
        return False
    is_grouped = packet(layer) in TRANSPOSED and argument(layer, 6) > 1
    reader = sole_user(layer)
    reader = sole_user(reader) if reader and packet(reader) in _CLAMPS else reader
    is_rounded = reader is not None and reader.target is QUANTIZE_OPS[0].default
    return is_grouped or packet(layer) in (aten.conv3d, aten.conv_transpose3d) or not is_rounded


def for_export(graph: Graph) -> Graph:
    """A copy of `graph` that hides the weights of the layers that XNNPACK declines."""
    graph = copy_graph(graph)
    for weight in graph.find_nodes(op="call_function", target=DEQUANTIZE_OPS[1].default):
        weight.meta.pop(MODULES, None)  # `unflatten` would take it for a second call of its layer.
        layers = [user for user in weight.users if packet(user) in LAYERS]
        if any(map(_xnnpack_declines, layers)):
            with graph.inserting_after(weight):
                alias = graph.call_function(aten.alias.default, (weight,))
            alias.meta[MODULES] = dict(_NO_LAYER)
            for layer in layers:
                layer.replace_input_with(weight, alias)
    return graph
