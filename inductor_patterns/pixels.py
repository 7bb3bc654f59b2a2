"""On the CPU, rewrites conversions between uint8 pixels and floats as q and dq nodes.

The neighbouring fused ops then read and write the pixels directly, and no float image is stored.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.channels import BATCH_NORMS
from inductor_patterns.editing import erase_unused, insert, with_strides_of
from inductor_patterns.mutation import Writes
from inductor_patterns.targets import (
    CASTS,
    DEQUANTIZE,
    QUANTIZE,
    SELECTIONS,
    TRANSPOSES,
    aten,
    is_copy,
    is_native,
    is_view,
)
from qops.graphs.nodes import arguments, is_float32, layout_readers, same_strides, sole_user, value
from qops.ops.families import FAMILIES
from qops.ops.lookup import STEEP_FUNCTIONS

_CLAMPS = (aten.clamp.default, aten.clip.default, aten.hardtanh.default)
_DIVISIONS = (aten.div.Tensor, aten.div.Scalar)
_FACTORS = (aten.mul.Tensor, aten.mul.Scalar, *_DIVISIONS)
_VIEWS = (*TRANSPOSES, *SELECTIONS, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
# The ops that do not magnify an error in the last bit of their input.
_SMOOTH = {
    *(target for each in FAMILIES for target in each.targets),
    *(*BATCH_NORMS, operator.getitem),
}.difference(STEEP_FUNCTIONS.targets, [aten.threshold.default, aten.hardshrink.default])
_BYTE = 0, 255, torch.uint8


def _factor_of(node: Node) -> float | None:
    """The positive number that `node` multiplies by."""
    number = arguments(node)[1] if node.target in _FACTORS else None
    if not isinstance(number, int | float) or not 1e-6 < number < 1e6:
        return None
    return 1 / number if node.target in _DIVISIONS else float(number)


def _is_plain(nodes: list[Node], writes: Writes) -> bool:
    """Whether all `nodes` are on the CPU, need no gradient and are never changed in place."""
    changes = any(writes.is_written(each) or writes.is_reshaped(each) for each in nodes)
    return not changes and all(is_native(value(n)) and not value(n).requires_grad for n in nodes)


def _rearranged(codes: Node, path: list[Node]) -> Node:
    """Applies the views in `path` to `codes`, and gives the result the strides of `path[-1]`."""
    for view in path:
        if view.target in _VIEWS:
            target: Any = view.target
            codes = insert(path[-1], target, codes, *view.args[1:], **view.kwargs)
    is_alike = same_strides(value(codes), value(path[-1]))
    return codes if is_alike else with_strides_of(value(path[-1]), codes, path[-1])


def _hides_last_bit(node: Node) -> bool:
    """Whether a last-bit error in `node` reaches each q or output without being magnified.

    A `floor` on the way, for example, could turn it into a whole step.
    """
    pending, seen = [node], {node}
    while pending:
        for user in set(layout_readers(pending.pop())) - seen:
            if user.target in QUANTIZE or user.op == "output":
                continue
            if not (user.target in _SMOOTH or is_view(user) or is_copy(user)):
                return False
            seen.add(user)
            pending.append(user)
    return True


def _read_pixels(cast: Node, writes: Writes) -> None:
    """Replaces `pixels.float()`, and any views and one constant factor after it, with a dq."""
    path, scale, pixels = [cast], None, cast.all_input_nodes[0]
    while scale is None and (user := sole_user(path[-1])) and is_float32(user):
        if user.target not in _VIEWS and (scale := _factor_of(user)) is None:
            break
        path.append(user)
    # A dq multiplies by the reciprocal, which may differ from a division in the last bit.
    is_safe = path[-1].target not in _DIVISIONS or _hides_last_bit(path[-1])
    if is_safe and _is_plain([pixels, *path], writes):
        values = insert(path[-1], DEQUANTIZE[0], _rearranged(pixels, path), scale or 1.0, 0, *_BYTE)
        path[-1].replace_all_uses_with(values)
        erase_unused(path)


def _rounding(path: list[Node]) -> tuple[float, int, int] | None:
    """The scale and the range of the codes, if `path` scales, clamps and rounds to bytes."""
    factor, low, high, is_rounded = None, -math.inf, math.inf, False
    for node in path:
        if node.target in _CLAMPS:
            ends = arguments(node)[1:]
            if not all(isinstance(each, int | float) for each in ends):
                return None
            low, high = (min(max(each, ends[0]), ends[1]) for each in (low, high))
        elif node.target in _FACTORS:
            if is_rounded or factor is not None or (factor := _factor_of(node)) is None:
                return None
            low, high = low * factor, high * factor
        is_rounded |= node.target is aten.round.default
    if not (is_rounded and 0 <= low <= high <= 255 and low % 1 == high % 1 == 0):
        return None
    return 1 / (factor or 1), int(low), int(high)


def _write_pixels(cast: Node, writes: Writes) -> None:
    """Replaces `(x.clamp(0, 1) * 255).round().byte()`, in any equivalent order, with a q."""
    path, source = [cast], cast.all_input_nodes[0]
    steps = (*_VIEWS, *_CLAMPS, *_FACTORS, aten.round.default)
    while sole_user(source) and (source.target in steps or is_copy(source)):
        # Stop once the path is a whole conversion. Any earlier arithmetic belongs to the model.
        is_known = _rounding(path) and any(each.target in _FACTORS for each in path)
        if is_known and not (source.target in _VIEWS or is_copy(source)):
            break
        path, source = [source, *path], source.all_input_nodes[0]
    if (found := _rounding(path)) and is_float32(source) and _is_plain([source, *path], writes):
        scale, low, high = found
        codes = insert(path[0], QUANTIZE[0], source, scale, 0, low, high, torch.uint8)
        cast.replace_all_uses_with(_rearranged(codes, path))
        erase_unused(path)


def spell_pixels(graph: Graph, writes: Writes) -> None:
    for node in list(graph.nodes):
        if node.target is aten.type_as.default:
            # A `type_as` that changes nothing would keep a float image alive just for its dtype.
            given, like = map(value, node.args)
            if (given.dtype, given.device) == (like.dtype, like.device):
                node.replace_all_uses_with(node.all_input_nodes[0])
                graph.erase_node(node)
    for cast in [node for node in reversed(graph.nodes) if node.target in CASTS]:
        if internals.is_erased(cast):
            continue
        dtypes = value(cast.all_input_nodes[0]).dtype, value(cast).dtype
        if dtypes == (torch.uint8, torch.float32):
            _read_pixels(cast, writes)
        elif dtypes == (torch.float32, torch.uint8):
            _write_pixels(cast, writes)
