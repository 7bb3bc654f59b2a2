"""Reads the parameters of q and dq nodes, and finds the codes that a float argument came from."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from inductor_patterns.declining import Declined, constant, require
from inductor_patterns.targets import (
    DEQUANTIZE,
    PERMUTES,
    TRANSPOSES,
    aten,
    decomposed,
    is_copy,
    is_view,
)
from qops.graphs.nodes import arguments, is_float32, value
from qops.spec.values import CODE_RANGES, QParams


def _parameter(argument: Any, name: str) -> Any:
    is_tensor = isinstance(argument, Node) and isinstance(value(argument), torch.Tensor)
    return argument if is_tensor else constant(argument, name)


def _qparams(scale: Any, zero_point: Any, dtype: torch.dtype) -> QParams:
    require(dtype in CODE_RANGES, f"it is quantized to {dtype}; qops needs int8, uint8 or int16")
    return QParams(_parameter(scale, "scale"), _parameter(zero_point or 0, "zero point"), dtype)


def result_qparams(quantize: Node) -> QParams:
    """The quantization parameters of the q node `quantize`. Declines if qops cannot write them."""
    source, scale, zero_point, qmin, qmax, dtype = arguments(quantize)
    require(is_float32(source), f"it computes in {value(source).dtype}; qops needs float32")
    qmin, qmax = constant([qmin, qmax], "range")
    return replace(_qparams(scale, zero_point, dtype), qmin=qmin, qmax=qmax)


def keeps_codes(source: QParams, result: QParams) -> bool:
    """Whether dequantizing by `source` and quantizing by `result` changes no code."""
    same = replace(source, qmin=None, qmax=None) == replace(result, qmin=None, qmax=None)
    return same and result.bounds[0] <= source.bounds[0] and source.bounds[1] <= result.bounds[1]


def skip_copies(node: Node) -> tuple[Node, list[Node]]:
    """The node that `node` is a copy of, and the copies between."""
    copies = []
    while is_copy(node):
        copies.append(node)
        node = arguments(node)[0]
    return node, copies


def dequantize_behind(node: Any) -> Node | None:
    """The dq that produces `node`, looking through copies and views, or None."""
    while isinstance(node, Node) and (is_copy(node) or is_view(node)):
        node = node.all_input_nodes[0]
    return node if isinstance(node, Node) and node.target in DEQUANTIZE else None


@dataclass(frozen=True)
class Codes:
    """A float value, described as views of dequantized codes.

    Attributes:
        data: The node that holds the codes.
        qparams: The parameters of the dq.
        axis: The axis of per-channel parameters after the views, or None if they are per tensor.
        views: The views after the dq, in order.
        path: Every node after `data`, up to and including the float value.
    """

    data: Node
    qparams: QParams
    axis: int | None
    views: list[Node]
    path: list[Node]


def permutation(view: Node) -> list[int]:
    """The order of dimensions that `view`, one of `TRANSPOSES`, gives, as `permute` takes it."""
    rank = value(view).dim()
    _, *dims = arguments(view)
    order = list(range(rank))
    if view.target in PERMUTES:
        order = [dim % rank for dim in dims[0]]
    elif view.target == aten.numpy_T.default:
        order.reverse()
    elif rank > 1:
        first, second = dims or (-2, -1)
        order[first], order[second] = order[second], order[first]
    return order


def codes_behind(node: Any, name: str) -> Codes:
    """Describes `node` as dequantized codes, or declines with a reason that calls it `name`."""
    dequantize = dequantize_behind(node)
    if dequantize is None:
        raise Declined(f"its {name} is not quantized")
    require(is_float32(dequantize), f"its {name} is dequantized to {value(dequantize).dtype}")
    path = [node]
    while path[0] is not dequantize:
        path.insert(0, path[0].all_input_nodes[0])
    views = [step for step in path if is_view(step)]
    source, scale, zero_point, *rest = arguments(dequantize)
    axis = None
    if dequantize.target == decomposed.dequantize_per_channel.default:
        axis = constant(rest[0], "axis") % value(source).dim()
        for view in views:
            require(view.target in TRANSPOSES, "it is reshaped after a per-channel dequantize")
            axis = permutation(view).index(axis)
    data, copies = skip_copies(source)
    return Codes(data, _qparams(scale, zero_point, value(data).dtype), axis, views, copies + path)
