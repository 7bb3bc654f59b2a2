"""Translates ATen's views and copies into a native program's few view ops, its "links"."""

import operator
from typing import Any

import torch
from torch.fx import Node

from inductor_patterns import internals
from inductor_patterns.declining import Declined, require
from inductor_patterns.gates import CHECKED
from inductor_patterns.internals import statically_known_true
from inductor_patterns.operands import permutation
from inductor_patterns.targets import RESHAPES, SPLITS, TRANSPOSES, aten, is_copy
from qops.graphs.nodes import arguments, dim_order, value
from qops.ops.layout import format_of
from qops.ops.pointwise import POINTWISE
from qops.spec.values import NO_EPILOGUE, QParams, QTensor

_SPLITS = (
    *SPLITS,
    aten.split_copy.Tensor,
    aten.split_with_sizes_copy.default,
    aten.unbind_copy.int,
)
_SLICES = (aten.slice.Tensor, aten.slice_copy.Tensor, aten.narrow.default)
_SELECTS = (aten.select.int, aten.select_copy.int)
_EXPANDS = (aten.expand.default, aten.expand_copy.default)
_RESHAPES = (
    *(*RESHAPES, aten.squeeze.default, aten.unsqueeze_copy.default),
    *(aten.squeeze_copy.dim, aten.squeeze_copy.dims),
)

# The name of a program's op, followed by its arguments other than the input tensor.
Link = tuple[Any, ...]


def _number(size: Any, node: Node) -> Any:
    """A size as a constant, or as the argument of `node` that holds it."""
    if isinstance(size, int):
        return size
    for source in node.all_input_nodes:
        if isinstance(value(source), torch.SymInt) and statically_known_true(value(source) == size):
            return source
    raise Declined("a view's size is known at run time alone")


def _shape(node: Node, before: Any) -> list[Any]:
    """Encodes the shape of `node` for a program's `view` or `expand`, given its input's shape.

    -1 is a size to infer, and -2 - d stands for the size of the input's dimension d.
    """
    shape: list[Any] = []
    for size in value(node).shape:
        same = [d for d, old in enumerate(before) if statically_known_true(old == size)]
        if isinstance(size, int) or not same:
            can_infer = (
                not isinstance(size, int) and -1 not in shape and node.target not in _EXPANDS
            )
            shape.append(-1 if can_infer else _number(size, node))
        else:
            shape.append(-2 - same[0])
    return shape


def _start(index: Any, size: Any) -> int:
    require(isinstance(index, int) and (index >= 0 or isinstance(size, int)), "its start varies")
    return index if index >= 0 else max(index + size, 0)


def _picking(node: Node, before: Any, dim: int, index: Any) -> list[Link]:
    """The links that select `index` along `dim`: a slice of length 1, then a view without `dim`."""
    one = [*before[:dim], 1, *before[dim + 1 :]]
    return [("slice", dim, index, 1, 1), ("view", _shape(node, one))]


def source_of(link: Node) -> Node:
    """The tensor that `link` views or copies. For a piece of a split, that is the split's input."""
    source = link.all_input_nodes[0]
    return source.all_input_nodes[0] if source.target in _SPLITS else source


def spell(node: Node) -> list[Link]:
    """The links that compute `node` from `source_of(node)`. Raises `Declined` if there are none."""
    require(node.op == "call_function" and node.all_input_nodes, "it is no view")
    first, after = node.all_input_nodes[0], value(node)
    if node.target is operator.getitem:
        require(first.target in _SPLITS, "it is no view")
        if first.target in (aten.unbind.int, aten.unbind_copy.int):
            whole = value(source_of(node)).shape
            return _picking(node, whole, arguments(first)[1] % len(whole), node.args[1])
        dim, index = arguments(first)[2] % after.dim(), node.args[1]
        start = sum(piece.shape[dim] for piece in value(first)[:index])
        return [("slice", dim, _start(start, None), _number(after.shape[dim], node), 1)]
    if node.target is CHECKED:
        return [("checked", *node.args[1:])]
    before = value(first)
    if node.target in TRANSPOSES:
        return [("permute", permutation(node))]
    if node.target in (*_RESHAPES, *_EXPANDS):
        return [("expand" if node.target in _EXPANDS else "view", _shape(node, before.shape))]
    if node.target in (*_SLICES, *_SELECTS):
        _, dim, start, *rest = arguments(node)
        dim %= before.dim()
        start = _start(start or 0, before.shape[dim])
        if node.target in _SELECTS:
            return _picking(node, before.shape, dim, start)
        step = rest[1] if len(rest) > 1 else 1
        require(isinstance(step, int) and step < 2**20, "its step varies")
        if statically_known_true(after.shape[dim] == before.shape[dim]):
            return []
        cropped = before.shape[dim] - after.shape[dim]
        if not isinstance(after.shape[dim], int) and isinstance(cropped, int):
            # A program adds a negative length to the size of the dimension.
            return [("slice", dim, start, -cropped, step)]
        return [("slice", dim, start, _number(after.shape[dim], node), step)]
    require(is_copy(node), "it is no view")
    if dim_order(after) == dim_order(before):
        return []
    codes = QParams(1.0, 0, after.dtype)
    copy = POINTWISE.pack([QTensor(first, codes), None, NO_EPILOGUE, codes, format_of(after)])  # type: ignore[arg-type]
    return [("pointwise", *copy[1:])]


def is_link(node: Node) -> bool:
    """Whether `node` is a view or a copy that a native program can hold."""
    try:
        require(internals.has_fakes(value(node)), "it gives no tensor")
        for each in node.users if node.target in _SPLITS else [node]:
            spell(each)
    except Declined:
        return False
    return True
