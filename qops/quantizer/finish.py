"""Makes a converted graph behave like an ordinary module."""

import torch
from torch.fx import GraphModule

from qops.quantizer.nodes import DEQUANTIZE_OPS, SIZE_OPS, packet, tensor

aten = torch.ops.aten


def _follow_device(module: GraphModule, device: torch.device) -> None:
    """Replaces the device that the model was traced on by that of its input."""
    graph = module.graph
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


def _sizes_from_codes(module: GraphModule) -> None:
    """Reads sizes from the int8 tensor, so that nothing is dequantized just to be measured."""
    for node in module.graph.nodes:
        if node.target in SIZE_OPS and packet(node.args[0]) in DEQUANTIZE_OPS:
            node.update_arg(0, node.args[0].args[0])


def finish(converted: GraphModule, device: torch.device) -> GraphModule:
    """A module that holds only what the graph reads, and allows `eval()` and `to()`."""
    _follow_device(converted, device)
    _sizes_from_codes(converted)
    converted.graph.eliminate_dead_code()
    module = GraphModule(converted, converted.graph, class_name="QuantizedModel")
    return module.requires_grad_(False).eval()
