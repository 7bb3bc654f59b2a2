"""Chooses each fused op's memory format.

A connected region of fused ops that contains a convolution runs channels-last, and so do the float
ops between them. A reader outside the region gets the strides that eager PyTorch would give.
"""

import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from inductor_patterns.channels import BATCH_NORMS
from inductor_patterns.editing import set_argument, with_strides_of
from inductor_patterns.mutation import Writes
from inductor_patterns.targets import DEQUANTIZE, SPLITS, STRICT_VIEWS, aten, is_fused, is_view
from qops.graphs.nodes import has_format, is_float32, layout_readers, op_name, value
from qops.ops.attention import ATTENTION
from qops.ops.cat import CATS
from qops.ops.conv import CONV2D
from qops.ops.dynamic import DYNAMIC_GEMM
from qops.ops.gemm import GEMM
from qops.ops.layout import format_of
from qops.ops.lookup import ELEMENTWISE, LOOKUP
from qops.ops.lstm import LSTM
from qops.ops.norm import LAYER_NORM
from qops.ops.pointwise import POINTWISE
from qops.ops.pool import ADAPTIVE_POOLS, AVERAGE_POOLS, MAX_POOL, REDUCTIONS

# A key in `meta`. It marks a float op inside such a region, whose result may have any strides.
ANY_LAYOUT = "qops_any_layout"

# The views through which a channels-last region extends.
_KEEP_CHANNELS = (
    *(*SPLITS, operator.getitem, aten.slice.Tensor, aten.narrow.default),
    *(aten.squeeze.dim, aten.unsqueeze.default),
)
# The ops that always write a contiguous result.
_ROWS = [op.overload for op in (GEMM, DYNAMIC_GEMM, LAYER_NORM, ATTENTION)]
_ELEMENTWISE = (POINTWISE.overload, LOOKUP.overload)
_FLOAT_OPS = (
    *(*ELEMENTWISE, *BATCH_NORMS, *CATS.targets, *MAX_POOL.targets),
    *(*AVERAGE_POOLS.targets, *ADAPTIVE_POOLS.targets, *REDUCTIONS.targets),
)


def _is_lenient_view(node: Node) -> bool:
    """Whether `node` is a view op that accepts any input strides, which `aten.view` does not."""
    return is_view(node) and node.target not in STRICT_VIEWS


def _takes_any_layout(node: Node, writes: Writes) -> bool:
    """Whether `node` is a float op that makes a new image and accepts any input strides."""
    # ATen's `adaptive_max_pool2d` also returns indices, so match the Python function by its name.
    is_known = node.target in _FLOAT_OPS or op_name(node) == "adaptive_max_pool2d"
    is_image = is_known and is_float32(node) and value(node).dim() == 4
    return is_image and not (value(node).requires_grad or writes.is_written(node))


def _floats_between(graph: Graph, writes: Writes) -> set[Node]:
    """The float ops that accept any layout and lie on a path of such ops between two fused ops."""
    behind, ahead = set[Node](), set[Node]()
    for node in graph.nodes:
        follows = any(is_fused(each) or each in behind for each in node.all_input_nodes)
        if follows and (_is_lenient_view(node) or _takes_any_layout(node, writes)):
            behind.add(node)
    for node in sorted(behind, reverse=True):
        if any(is_fused(each) or each in ahead for each in node.users):
            ahead.add(node)
    return {node for node in ahead if not is_view(node)}


def _is_inside(node: Node, floats: Collection[Node]) -> bool:
    """Whether `node` is a fused op, one of `floats`, or a view that only those read."""
    if is_fused(node) or node in floats:
        return True
    return _is_lenient_view(node) and not _outsiders(node, floats)


def _outsiders(node: Node, floats: Collection[Node]) -> list[Node]:
    """The users of `node` that must see the strides that eager PyTorch would give it."""
    return [user for user in layout_readers(node) if not _is_inside(user, floats)]


def _convolutional_regions(graph: Graph, floats: Collection[Node]) -> set[Node]:
    """The fused ops, float ops and views that are connected to a fused convolution."""
    pending = list(graph.find_nodes(op="call_function", target=CONV2D.overload))
    reached = set(pending)
    while pending:
        node = pending.pop()
        neighbours = {
            each
            for each in (*node.users, *node.all_input_nodes)
            if is_fused(each)
            or each in floats
            or (each.target in _KEEP_CHANNELS and _is_inside(each, floats))
        }
        pending += neighbours - reached
        reached |= neighbours
    return reached


def _is_lstm(node: Node) -> bool:
    return node.target in (LSTM, LSTM.overloadpacket)


def _restore_strides(node: Node, readers: list[Node]) -> None:
    """Makes `readers` read a copy of `node` that has eager's strides."""
    if readers:
        restored = with_strides_of(value(node), node, node.next)
        for reader in readers:
            reader.replace_input_with(node, restored)


def choose_layouts(graph: Graph, writes: Writes, is_delegated: bool = False) -> None:
    """Sets each fused op's `memory_format`, and adds copies for readers that need eager's strides.

    With `is_delegated`, float ops keep eager's layouts, since ExecuTorch's portable kernels run
    them.
    """
    floats = set() if is_delegated else _floats_between(graph, writes)
    regions = _convolutional_regions(graph, floats)
    floats &= regions
    for node in sorted(floats):
        node.meta[ANY_LAYOUT] = True
        _restore_strides(node, _outsiders(node, floats))
    for node in [node for node in graph.nodes if is_fused(node) and not _is_lstm(node)]:
        eager, is_written = value(node), writes.is_written(node)
        outsiders = _outsiders(node, floats)
        # Inductor fuses a layout change into a dq for free, but copying a float result costs too
        # much.
        stays_inside = any(_is_inside(n, floats) or n.target in DEQUANTIZE for n in node.users)
        flexible = stays_inside and not (outsiders and eager.is_floating_point())
        if node.target in _ELEMENTWISE and eager.dim() != 4 and not (outsiders or is_written):
            continue  # Its result takes the layout of its operands.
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
            _restore_strides(node, list(node.users) if is_written else outsiders)
