"""Chooses each fused op's memory format.

A connected region of fused ops that holds a convolution runs channels-last. Whatever reads a
fused op from outside gets the strides that eager would have given it.
"""

import operator

import torch
from torch.fx import Graph, Node

from inductor_patterns.mutation import Writes
from inductor_patterns.nodes import has_format, set_argument, value, with_strides_of
from inductor_patterns.targets import DEQUANTIZE, SPLITS, STRICT_VIEWS, aten, is_fused, is_view
from qops.ops.attention import ATTENTION
from qops.ops.conv import CONV2D
from qops.ops.dynamic import DYNAMIC_GEMM
from qops.ops.gemm import GEMM
from qops.ops.layout import format_of
from qops.ops.lookup import LOOKUP
from qops.ops.lstm import LSTM
from qops.ops.norm import LAYER_NORM
from qops.ops.pointwise import POINTWISE

_KEEP_CHANNELS = (
    *(*SPLITS, operator.getitem, aten.slice.Tensor, aten.narrow.default),
    *(aten.squeeze.dim, aten.unsqueeze.default),
)
_ROWS = [op.overload for op in (GEMM, DYNAMIC_GEMM, LAYER_NORM, ATTENTION)]
_ELEMENTWISE = (POINTWISE.overload, LOOKUP.overload)


def _is_inside(node: Node) -> bool:
    """Whether it is a fused op, or a view for those alone that takes any layout."""
    is_lenient = is_view(node) and node.target not in STRICT_VIEWS
    return is_fused(node) or (is_lenient and all(map(_is_inside, node.users)))


def _convolutional_regions(graph: Graph) -> set[Node]:
    pending = list(graph.find_nodes(op="call_function", target=CONV2D.overload))
    reached = set(pending)
    while pending:
        node = pending.pop()
        neighbours = {
            each
            for each in (*node.users, *node.all_input_nodes)
            if is_fused(each) or (each.target in _KEEP_CHANNELS and _is_inside(each))
        }
        pending += neighbours - reached
        reached |= neighbours
    return reached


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
        if node.target in _ELEMENTWISE and eager.dim() != 4 and not (outsiders or is_written):
            continue  # It follows its operands.
        if node.target in _ROWS:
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
            restored = with_strides_of(eager, node, node.next)
            for reader in readers:
                reader.replace_input_with(node, restored)
