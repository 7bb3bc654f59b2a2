"""Keeps channels-last tensors away from ExecuTorch's portable kernels, as most refuse them."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.editing import insert
from inductor_patterns.epilogue import ACTIVATIONS
from inductor_patterns.gates import CHECKED
from inductor_patterns.internals import statically_known_true as known
from inductor_patterns.mutation import Writes
from inductor_patterns.targets import (
    DEQUANTIZE,
    QUANTIZE,
    STRICT_VIEWS,
    aten,
    decomposed,
    is_copy,
    is_fused,
    is_view,
)
from partition.graphs import feeds_only
from partition.neighbours import partitioners_being_asked
from qops.graphs.mutation import out_of_place
from qops.graphs.nodes import dim_order, has_format, op_name, value, values
from qops.ops.cat import CATS

# These ops accept any dim order that all their operands share, as do XNNPACK's versions of them.
_FLEXIBLE = (
    *(*QUANTIZE, *DEQUANTIZE, *ACTIVATIONS, *CATS.targets, aten.add.Tensor, aten.mul.Tensor),
    *(aten.conv2d.default, aten.conv_transpose2d.input, aten.convolution.default),
    *(aten.max_pool2d.default, aten.upsample_bilinear2d.vec),
)
_BROADCASTING = (aten.add.Tensor, aten.mul.Tensor)
_AVERAGES = (aten.mean.dim, aten.adaptive_avg_pool2d.default)
_WITH_WEIGHTS = ("conv2d", "conv_transpose2d", "convolution")


def _is_last(held: Any) -> bool:
    is_image = isinstance(held, torch.Tensor) and held.dim() == 4
    return is_image and dim_order(held) != [0, 1, 2, 3] and has_format(held, torch.channels_last)


def _has_both_orders(held: Any) -> bool:
    """Whether a tensor is both contiguous and channels-last, as with one channel or one pixel.

    XNNPACK compiles such a tensor for the default dim order, but at run time goes by the dim order
    that the tensor is labelled with.
    """
    formats = torch.contiguous_format, torch.channels_last
    return held.dim() == 4 and all(has_format(held, each) for each in formats)


def _has_xnnpack() -> bool:
    return any(type(each).__name__ == "XnnpackPartitioner" for each in partitioners_being_asked())


def _operands(node: Node) -> list[Node]:
    """The tensor inputs whose dim order matters: for a convolution, only the image."""
    tensors = [each for each in node.all_input_nodes if isinstance(value(each), torch.Tensor)]
    return tensors[:1] if op_name(node) in _WITH_WEIGHTS else tensors


def _accepts_its_operands(node: Node) -> bool:
    """Whether `node` can run on its operands in the dim orders that they have now."""
    if is_fused(node) or is_copy(node) or node.target is CHECKED:
        return True
    if is_view(node) and feeds_only(node, is_fused):
        return True  # The delegate takes it.
    # ExecuTorch converts the input of an average itself, but too late for the result's readers.
    # Only a result of one pixel, which is the same in both orders, is safe.
    if node.target in _AVERAGES and all(known(size == 1) for size in value(node).shape[2:]):
        return True
    operands = [value(each) for each in _operands(node) if value(each).dim()]
    if node.target in _BROADCASTING and _has_xnnpack():
        operands = [each for each in operands if not _has_both_orders(each)]
    orders = set(map(_is_last, operands))
    if True not in orders:
        return True
    flexible = len(orders) == 1 and out_of_place(node.target) in _FLEXIBLE
    return flexible and not _has_both_orders(value(node))


def _convert(source: Node, reader: Node, memory_format: torch.memory_format) -> None:
    """Makes `reader` read a copy of `source` in `memory_format`."""
    if source.target in DEQUANTIZE and reader.op != "output":
        # Copy before the dequantize: integers are cheaper to copy, and XNNPACK needs the dequantize
        # right before its layer.
        copy = insert(reader, source.target, *source.args, **source.kwargs)
        _convert(source.all_input_nodes[0], copy, memory_format)
        _recompute(copy)
    else:
        copy = insert(reader, aten.clone.default, source, memory_format=memory_format)
    reader.replace_input_with(source, copy)
    if source.target in DEQUANTIZE and not source.users:
        source.graph.erase_node(source)


def _recompute(node: Node) -> None:
    """Refreshes the node's example value, whose strides may change with those of its inputs."""
    args, kwargs = values((node.args, node.kwargs))
    if internals.has_fakes((args, kwargs)) and not internals.depends_on_data(value(node)):
        with internals.fake_mode_of((args, kwargs)):
            held = node.target(*args, **kwargs)  # type: ignore[operator]
            # ExecuTorch has no views: it copies them, into the default order.
            node.meta["val"] = held.contiguous() if is_view(node) and _is_last(held) else held


def order_for_portable_kernels(graph: Graph) -> None:
    """Copies channels-last operands to the default dim order for each op that needs it.

    The graph's outputs keep the dim order that they had.
    """
    if not any(_is_last(value(node)) for node in graph.nodes):
        return
    writes, output = Writes(graph), graph.output_node()
    were_last = [node for node in output.all_input_nodes if _is_last(value(node))]
    for node in list(graph.nodes):
        is_op = isinstance(node.target, internals.OpOverload)
        if not (is_op or node.target is operator.getitem) or value(node) is None:
            continue
        gives_tensors = internals.has_fakes(value(node))
        is_weight = node.target is decomposed.dequantize_per_channel.default
        if is_op and gives_tensors and not is_weight and not _accepts_its_operands(node):
            # Do not copy a tensor that this op aliases if it is mutated: the write would be lost.
            aliases = is_view(node) or out_of_place(node.target) is not node.target
            for source in _operands(node):
                shared = aliases and source is node.args[0] and writes.is_written(source)
                if _is_last(value(source)) and not shared:
                    _convert(source, node, torch.contiguous_format)
        if is_fused(node) and _has_both_orders(value(node)):
            node.update_arg(len(node.args) - 1, torch.contiguous_format)
        if node.target in STRICT_VIEWS and not writes.is_written(node):
            node.target = aten.reshape.default
        if gives_tensors:
            _recompute(node)
    for node in were_last:
        if not (_is_last(value(node)) or is_view(node) or _has_both_orders(value(node))):
            _convert(node, output, torch.channels_last)
