"""Runs a q/dq graph for an exporter, in a spelling that other runtimes compute rightly."""

from typing import Any

import torch
from torch.fx import Interpreter, Node

from qops.graphs.nodes import argument, aten, packet, sole_user
from qops.quantizer.graph.ops import DEQUANTIZE_OPS, LAYERS, QUANTIZE_OPS, TRANSPOSED
from qops.quantizer.graph.weights import input_of

_CLAMPS = (aten.relu, aten.relu6, aten.hardtanh)


class ForOnnx(Interpreter):
    """Runs a graph for ONNX export, with its int8 weights shifted to uint8.

    Without VNNI, ONNX Runtime's sums saturate with int8 weights, but not with uint8 ones.
    """

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is DEQUANTIZE_OPS[1].default and args[6] == torch.int8:
            codes, scales, zeros, axis, low, high, _ = args
            unsigned = (codes.to(torch.int32) + 128).to(torch.uint8)
            args = unsigned, scales, zeros + 128, axis, low + 128, high + 128, torch.uint8
        return super().call_function(target, args, kwargs)


def _xnnpack_declines(layer: Node) -> bool:
    """Whether XNNPACK has no int8 kernel for a layer whose input has a calibrated range."""
    if input_of(layer).target is not DEQUANTIZE_OPS[0].default:
        return False
    is_grouped = packet(layer) in TRANSPOSED and argument(layer, 6) > 1
    reader = sole_user(layer)
    reader = sole_user(reader) if reader and packet(reader) in _CLAMPS else reader
    is_rounded = reader is not None and reader.target is QUANTIZE_OPS[0].default
    return is_grouped or packet(layer) in (aten.conv3d, aten.conv_transpose3d) or not is_rounded


class ForExport(Interpreter):
    """Runs a graph for `torch.export`, and hides the weights of layers that XNNPACK declines.

    XNNPACK claims the dequantizes around an int8 layer before it declines the layer, and they then
    pass their codes on as values. Behind an alias, a weight does not look quantized to it. qops's
    own rewrites see through the alias.
    """

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if node.target is not DEQUANTIZE_OPS[1].default:
            return result
        layers = [user for user in node.users if packet(user) in LAYERS]
        return aten.alias.default(result) if any(map(_xnnpack_declines, layers)) else result
