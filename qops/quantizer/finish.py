"""Readies a converted graph for compilers and for any device."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule

from qops.graphs.nodes import SIZE_OPS, packet, tensor
from qops.quantizer import recurrent
from qops.quantizer.nodes import DEQUANTIZE_OPS, ROW
from qops.quantizer.result import state

aten = torch.ops.aten


def _follow_device(graph: Graph, device: torch.device) -> None:
    """Replaces the device that the model was traced on by that of its input."""
    inputs = graph.find_nodes(op="placeholder")
    anchor = next(node for node in inputs if tensor(node) is not None)
    with graph.inserting_after(inputs[-1]):
        current = graph.call_function(getattr, (anchor, "device"))

    def swap(arg: torch.fx.node.Argument) -> torch.fx.node.Argument:
        return current if isinstance(arg, torch.device) and arg == device else arg

    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        else:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), swap)


def _sizes_from_codes(graph: Graph) -> None:
    """Reads sizes from the int8 tensor, so that nothing is dequantized just to be measured."""
    for node in graph.nodes:
        if node.target in SIZE_OPS and packet(node.args[0]) in DEQUANTIZE_OPS:
            node.update_arg(0, node.args[0].args[0])


def _narrow_zero_points(module: GraphModule) -> None:
    """As int64, a weight's zeros take as much room as a short row of the weight itself.

    ExecuTorch's dequantize kernel aborts on anything narrower than int32.
    """
    for node in module.graph.find_nodes(op="call_function", target=DEQUANTIZE_OPS[1].default):
        name = node.args[2].target
        setattr(module, name, module.get_buffer(name).to(torch.int32))


def _input_channels_innermost(module: GraphModule) -> None:
    """Lays filters out as [kH, kW, out, in], which the CUDA convolution streams in place.

    Unlike channels-last, this order does not change the strides of eager's result.
    """
    for node in module.graph.nodes:
        weight = node.args[1] if packet(node) is aten.conv2d else None
        if weight and packet(weight) in DEQUANTIZE_OPS and weight.args[0].op == "get_attr":
            codes = module.get_buffer(name := weight.args[0].target)
            if codes.shape[1] > 1 and codes.shape[2:].numel() > 1:
                setattr(module, name, codes.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1))


def tidy(graph: Graph, device: torch.device) -> None:
    """The steps that change no weight."""
    _follow_device(graph, device)
    _sizes_from_codes(graph)
    graph.eliminate_dead_code()
    graph._tracer_cls = None  # Export's tracer cannot be used for unpickling.


def finish(converted: GraphModule, device: torch.device) -> GraphModule:
    """A module that holds only what the graph reads, and allows `eval()` and `to()`."""
    _narrow_zero_points(converted)
    _input_channels_innermost(converted)
    recurrent.fuse(converted.graph)
    tidy(converted.graph, device)
    return GraphModule(converted, converted.graph, "QuantizedModel").requires_grad_(False).eval()


# Pickles of a quantized GraphModule name these two as its state dict's hooks.
def _save_activations(module: GraphModule, stored: dict[str, Any], prefix: str, _: Any) -> None:
    state.save_rows(module.graph, stored, prefix)


def _load_activations(module: GraphModule, stored: dict[str, Any], prefix: str, *rest: Any) -> None:
    for row, node in enumerate(state.activation_nodes(module.graph)):
        node.meta[ROW] = row
    state.load_rows([module], stored, prefix, *rest)
