"""Chooses each fused op's memory format.

A connected region of fused ops that holds a convolution runs channels-last. Whatever reads a
fused op from outside gets the strides that eager would have given it.
"""

import operator

import torch
from torch.fx import Graph, Node

from inductor_patterns.mutation import Writes
from inductor_patterns.nodes import dim_order, has_format, insert, set_argument, value
from inductor_patterns.targets import DEQUANTIZE, SPLITS, aten, is_fused, is_view
from qops.ops.conv import CONV2D
from qops.ops.dynamic import DYNAMIC_GEMM
from qops.ops.gemm import GEMM
from qops.ops.layout import format_of
from qops.ops.lstm import LSTM


def _is_inner_slice(node: Node) -> bool:
    """Whether it takes a part of any layout as it lies, for fused ops alone."""
    is_slice = node.target in (*SPLITS, aten.slice.Tensor, aten.narrow.default)
    is_piece = node.target is operator.getitem and is_view(node)
    return (is_slice or is_piece) and all(map(_is_inside, node.users))


def _is_inside(node: Node) -> bool:
    return is_fused(node) or _is_inner_slice(node)


def _convolutional_regions(graph: Graph) -> set[Node]:
    pending = list(graph.find_nodes(op="call_function", target=CONV2D.overload))
    reached = set(pending)
    while pending:
        node = pending.pop()
        neighbours = {each for each in (*node.users, *node.all_input_nodes) if _is_inside(each)}
        pending += neighbours - reached
        reached |= neighbours
    return reached


def _with_eager_strides(node: Node, before: Node) -> Node:
    # These are ATen ops, so that Inductor can fuse them into their reader.
    eager = value(node)
    if has_format(eager, format_of(eager)):
        return insert(before, aten.clone.default, node, memory_format=format_of(eager))
    order = dim_order(eager)
    permuted = insert(before, aten.permute.default, node, order)
    dense = insert(before, aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return insert(before, aten.permute.default, dense, [order.index(i) for i in range(len(order))])


def _is_lstm(node: Node) -> bool:
    return node.target in (LSTM, LSTM.overloadpacket)


def choose_layouts(graph: Graph, writes: Writes) -> None:
    regions = _convolutional_regions(graph)
    for node in [node for node in graph.nodes if is_fused(node) and not _is_lstm(node)]:
        eager, is_written = value(node), writes.is_written(node)
        outsiders = [user for user in node.users if not _is_inside(user)]
        # Inductor joins a change of layout with a dequantize for free. Floats are too dear to copy.
        stays_inside = any(_is_inside(user) or user.target in DEQUANTIZE for user in node.users)
        flexible = stays_inside and not (outsiders and eager.is_floating_point())
        if node.target in (GEMM.overload, DYNAMIC_GEMM.overload):
            memory_format = torch.contiguous_format
        elif node in regions and eager.dim() == 4 and flexible and not is_written:
            memory_format = torch.channels_last
        else:
            memory_format = format_of(eager)
        set_argument(node, "memory_format", memory_format)
        if outsiders and (
            memory_format != format_of(eager) or not has_format(eager, memory_format)
        ):
            # A write must reach every reader, so then all of them share the copy.
            readers = list(node.users) if is_written else outsiders
            restored = _with_eager_strides(node, node.next)
            for reader in readers:
                reader.replace_input_with(node, restored)
