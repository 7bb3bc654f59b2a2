"""Rewrites the layers that the delegate leaves, so that XNNPACK gives the right results for them.

XNNPACK marks the dequantizes around a layer as absorbed before it decides on the layer. If it then
declines the layer, they pass their integers on as if these were real values. XNNPACK also lets a
quantized bias that overflows int32 wrap around.
"""

from functools import partial
from typing import Any

import torch
from executorch.backends.transforms.utils import create_constant_placeholder
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node

from inductor_patterns.editing import insert
from inductor_patterns.export import constant_inputs
from inductor_patterns.internals import fake_mode_of
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE, aten, decomposed
from qops.graphs.nodes import arguments, sole_user, value

_TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, *_TRANSPOSED)
# For each kind of layer, the argument positions of its input, its weight and its bias.
_LAYERS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((*_CONVOLUTIONS, aten.linear), (0, 1, 2)),
    aten.addmm: (1, 2, 0),
}
_CLAMPS = (aten.relu.default, aten.relu6.default, aten.hardtanh.default)
# The limit on a quantized bias, in units of input scale × weight scale. It leaves the other half of
# int32 for the sum of products.
_LARGEST_BIAS = 2**30
# The limit on the requantization scale, input scale × weight scale / output scale. XNNPACK needs it
# to be below 256.
_LARGEST_GAIN = 255


def _is(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def _is_grouped_and_transposed(layer: Node) -> bool:
    given, op = arguments(layer), layer.target.overloadpacket  # type: ignore[union-attr]
    if op is aten.convolution:
        return given[6] and given[8] > 1
    return op in _TRANSPOSED and given[6] > 1


def _quantize_behind(layer: Node) -> Node | None:
    """The static quantize that alone reads `layer`'s result, directly or after a clamp."""
    user = sole_user(layer)
    user = sole_user(user) if user and user.target in _CLAMPS else user
    return user if _is(user, QUANTIZE[0]) else None


def ends_a_quantized_layer(quantize: Node) -> bool:
    """Whether XNNPACK needs this quantize in order to run the layer before it in int8."""
    layer = quantize.all_input_nodes[0]
    layer = layer.all_input_nodes[0] if layer.target in _CLAMPS else layer
    is_layer = getattr(layer.target, "overloadpacket", None) in _LAYERS
    return (
        is_layer
        and _quantize_behind(layer) is quantize
        and any(_is(n, *DEQUANTIZE) for n in layer.all_input_nodes)
    )


class _Constants:
    """Reads and adds the constant inputs of an exported program."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program, self.held = program, constant_inputs(program)

    def hold(self, node: Any) -> bool:
        return isinstance(node, Node) and node.name in self.held

    def arguments(self, node: Node) -> list[Any]:
        return [self.held[a.name] if self.hold(a) else a for a in arguments(node)]

    def make_contiguous(self, dequantize: Node) -> None:
        """Makes a quantized weight contiguous, since XNNPACK fails on a channels-last filter.

        qops's filter for a layer with one output channel looks channels-last.
        """
        codes = dequantize.all_input_nodes[0]
        self.held[codes.name].data = self.held[codes.name].contiguous()
        for node in (codes, dequantize):
            with fake_mode_of(value(node)):
                node.meta["val"] = value(node).contiguous()

    def add(self, name: str, data: Tensor) -> Node:
        graph = self.program.graph
        specs = self.program.graph_signature.input_specs
        first = next(i for i, spec in enumerate(specs) if spec.kind is InputKind.USER_INPUT)
        with graph.inserting_before(graph.find_nodes(op="placeholder")[first]):
            kind = InputKind.CONSTANT_TENSOR
            return create_constant_placeholder(self.program, graph, name, kind, data.contiguous())


def _fit_biases(constants: _Constants, layer: Node, x: Node, weight: Node, bias: Tensor) -> bool:
    """Widens the weight scale of each channel whose quantized bias would overflow int32.

    The precision that such a filter loses is negligible beside its bias. Returns False if that is
    needed but the weight is not symmetric and per-channel.
    """
    needed = bias.abs() / (arguments(x)[1] * _LARGEST_BIAS)
    codes, scales, zero_points, *rest = constants.arguments(weight)
    if (needed <= scales).all():
        return True
    by_channel = weight.target is decomposed.dequantize_per_channel.default
    if (
        not by_channel
        or len(scales) != len(bias)
        or (zero_points is not None and zero_points.any())
    ):
        return False
    wider = torch.maximum(scales, needed.to(scales))
    coarse = (codes.movedim(rest[0], -1) * (scales / wider)).round().movedim(-1, rest[0])
    with layer.graph.inserting_before(layer):
        own = layer.graph.node_copy(weight)
    own.update_arg(0, constants.add(f"{layer.name}_codes", coarse.to(codes.dtype)))
    own.update_arg(1, constants.add(f"{layer.name}_scales", wider))
    layer.replace_input_with(weight, own)
    return True


def _runs_in_int8(constants: _Constants, layer: Node, x: Any, weight: Node, bias: Any) -> bool:
    """Whether XNNPACK can run `layer` in static int8. May rescale its weight to fit the bias."""
    quantize = _quantize_behind(layer)
    if not (quantize and _is(x, DEQUANTIZE[0])) or value(weight).dim() > 4:
        return False
    if _is_grouped_and_transposed(layer) or not (bias is None or constants.hold(bias)):
        return False
    largest = torch.as_tensor(constants.arguments(weight)[1]).max()
    if largest * arguments(x)[1] / arguments(quantize)[1] > _LARGEST_GAIN:
        return False
    return bias is None or _fit_biases(constants, layer, x, weight, constants.held[bias.name])


def _spell_out_prelus(graph: Graph) -> None:
    """Decomposes each PReLU whose input is not 4-D, which XNNPACK accepts and then fails on."""
    for node in graph.find_nodes(op="call_function", target=aten.prelu.default):
        x, slope = arguments(node)
        if (rank := value(x).dim()) != 4:
            slope = insert(
                node, aten.reshape.default, slope, ([-1] if rank else []) + [1] * (rank - 2)
            )
            below = insert(
                node, aten.mul.Tensor, insert(node, aten.clamp.default, x, None, 0), slope
            )
            node.target, node.args = aten.add.Tensor, (insert(node, aten.relu.default, x), below)


def _spell_out_wide_codes(graph: Graph) -> None:
    """Decomposes each int16 quantize and dequantize, which XNNPACK accepts and then fails on."""
    for node in list(graph.nodes):
        if not _is(node, QUANTIZE[0], DEQUANTIZE[0]) or arguments(node)[5] != torch.int16:
            continue
        x, scale, zero_point, low, high, *_ = arguments(node)
        add = partial(insert, node)
        if _is(node, QUANTIZE[0]):
            steps = add(aten.round.default, add(aten.mul.Tensor, x, 1 / scale))
            codes = add(aten.clamp.default, add(aten.add.Tensor, steps, zero_point), low, high)
            result = add(aten.to.dtype, codes, torch.int16)
        else:
            steps = add(aten.sub.Tensor, add(aten.to.dtype, x, torch.float32), zero_point)
            result = add(aten.mul.Tensor, steps, scale)
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def expose_weights(graph: Graph) -> None:
    """Removes the aliases behind which a quantized model hides weights from XNNPACK.

    `ready_for_xnnpack` has a faster answer for those layers.
    """
    for node in graph.find_nodes(op="call_function", target=aten.alias.default):
        if _is(source := node.args[0], *DEQUANTIZE):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def ready_for_xnnpack(program: ExportedProgram) -> None:
    """Rewrites in place what XNNPACK would fail on or get wrong.

    A quantized layer that XNNPACK would decline gets float weights, so that it runs there in float.
    """
    constants, graph = _Constants(program), program.graph
    _spell_out_prelus(graph)
    _spell_out_wide_codes(graph)
    for layer in list(graph.nodes):
        if (places := _LAYERS.get(getattr(layer.target, "overloadpacket", None))) is None:
            continue
        x, weight, bias = map(arguments(layer).__getitem__, places)
        if not (_is(weight, *DEQUANTIZE) and all(map(constants.hold, weight.all_input_nodes))):
            continue
        constants.make_contiguous(weight)
        is_dynamic = _is(x, *DEQUANTIZE[1:3], decomposed.dequantize_per_token.default)
        if not (is_dynamic or _runs_in_int8(constants, layer, x, weight, bias)):
            floats = weight.target(
                *constants.arguments(weight)[: len(weight.args)], **weight.kwargs
            )
            layer.replace_input_with(weight, constants.add(f"{layer.name}_floats", floats))
            if floats.dim() == 3 and _is(x, *DEQUANTIZE):
                # XNNPACK's pass for 1-D convolutions would still absorb the input's dequantize. A
                # multiplication by 1 keeps the two apart.
                layer.replace_input_with(x, insert(layer, aten.mul.Tensor, x, 1.0))
        if not weight.users:
            graph.erase_node(weight)
