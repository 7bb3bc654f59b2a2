"""Makes a converted graph behave like an ordinary module."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from qops.quantizer import recurrent
from qops.quantizer.nodes import DEQUANTIZE_OPS, QUANTIZE_OPS, SIZE_OPS, packet, tensor

aten = torch.ops.aten

_ACTIVATIONS = "activation_qparams"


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


def _activation_nodes(module: GraphModule) -> list[Node]:
    ops = (QUANTIZE_OPS[0].default, DEQUANTIZE_OPS[0].default)
    return [node for node in module.graph.nodes if node.target in ops]


# Activations' scales and zero points are literals in the graph, so that compilers see constants.
# These hooks carry them in the state dict, without which loaded weights would meet stale scales.
def _save_activations(module: GraphModule, state: dict[str, Any], prefix: str, _: Any) -> None:
    rows = [node.args[1:3] for node in _activation_nodes(module)]
    state[prefix + _ACTIVATIONS] = torch.tensor(rows, dtype=torch.float64).view(-1, 2)


def _load_activations(module: GraphModule, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    *_, missing, _, errors = rest
    nodes, rows = _activation_nodes(module), state.pop(prefix + _ACTIVATIONS, None)
    if rows is None:
        missing.append(prefix + _ACTIVATIONS)
    elif rows.shape != (len(nodes), 2):
        errors.append(f"{prefix}{_ACTIVATIONS} has {len(rows)} rows, not {len(nodes)}")
    elif rows.tolist() != [list(node.args[1:3]) for node in nodes]:
        for node, (scale, zero_point) in zip(nodes, rows.tolist(), strict=True):
            node.args = (node.args[0], scale, int(zero_point), *node.args[3:])
        module.recompile()


def finish(converted: GraphModule, device: torch.device) -> GraphModule:
    """A module that holds only what the graph reads, and allows `eval()` and `to()`."""
    _follow_device(converted, device)
    _sizes_from_codes(converted)
    _narrow_zero_points(converted)
    _input_channels_innermost(converted)
    recurrent.fuse(converted.graph)
    converted.graph.eliminate_dead_code()
    converted.graph._tracer_cls = None  # Export's tracer cannot be used for unpickling.
    module = GraphModule(converted, converted.graph, class_name="QuantizedModel")
    module.register_state_dict_post_hook(_save_activations)
    module.register_load_state_dict_pre_hook(_load_activations)
    return module.requires_grad_(False).eval()
