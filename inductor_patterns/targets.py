"""The ATen ops that the rewrites know, by what they do."""

import operator
from typing import Any

import torch
from torch.fx import Node

import qops  # noqa: F401  Defines the ops of both libraries below.
from inductor_patterns.internals import OpOverload
from qops.graphs.nodes import arguments, value
from qops.ops.cat import CATS, CHANNEL_SHUFFLE, STACK
from qops.ops.families import targets_of
from qops.ops.pad import PADS, ROLL
from qops.ops.pool import MAX_POOL, OTHER_MAX_POOLS
from qops.ops.providers import uses_triton
from qops.ops.shuffle import SHUFFLE, UNSHUFFLE
from qops.ops.upsample import NEAREST, OTHER_NEAREST

aten = torch.ops.aten
decomposed = torch.ops.quantized_decomposed

QUANTIZE = (decomposed.quantize_per_tensor.default, decomposed.quantize_per_tensor.tensor)
DEQUANTIZE = (
    decomposed.dequantize_per_tensor.default,
    decomposed.dequantize_per_tensor.tensor,
    decomposed.dequantize_per_tensor.tensor2,
    decomposed.dequantize_per_channel.default,
)

PERMUTES = (aten.permute.default, aten.permute_copy.default)
TRANSPOSES = (
    *PERMUTES,
    aten.t.default,
    aten.t_copy.default,
    aten.transpose.int,
    aten.numpy_T.default,
    aten.mT.default,
)
# These fail if the input's strides do not allow a view, whereas `reshape` copies.
STRICT_VIEWS = (aten.view.default, aten._unsafe_view.default)
RESHAPES = (
    aten.view.default,
    aten.view_copy.default,
    aten.reshape.default,
    aten._unsafe_view.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
)
SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
SELECTIONS = (aten.slice.Tensor, aten.select.int, aten.narrow.default, aten.expand.default)
VIEWS = (*TRANSPOSES, *RESHAPES, *SELECTIONS, *SPLITS)


def _mode(target: Any) -> str:
    """The `interpolate` mode of an upsampling op, read from its name."""
    words = {"exact": "nearest-exact", "nearest": "nearest", "cubic": "bicubic", "": "bilinear"}
    return next(mode for word, mode in words.items() if word in str(target))


RESIZES: dict[Any, str] = {target: _mode(target) for target in targets_of("upsample")}
JOINS = (*CATS.targets, *STACK.targets)

_MOVING = (
    *(SHUFFLE, UNSHUFFLE, NEAREST, OTHER_NEAREST, MAX_POOL),
    *(
        OTHER_MAX_POOLS,
        CATS,
        STACK,
        PADS,
        ROLL,
        CHANNEL_SHUFFLE,
    ),
)
# These pick among their inputs' values, so they commute with quantize and with dequantize.
MOVERS = tuple(target for family in _MOVING for target in family.targets)

CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten._to_copy.default)
_COPIES = ("clone", "contiguous", "alias", "alias_copy", "detach", "_clone_dim_order")
_CASTS = ("to", "_to_copy", "_to_dim_order_copy")
_DROPOUTS = ("dropout", "feature_dropout")


def is_copy(node: Node) -> bool:
    """Whether `node` gives the very values of its first argument."""
    if not isinstance(node.target, OpOverload):
        return False
    if node.target in PADS.targets:
        return all(each == 0 for each in arguments(node)[1])
    name = node.target.__name__.split(".")[0]
    if node.target.namespace not in ("aten", "dim_order_ops") or name not in (
        *_COPIES,
        *_CASTS,
        *_DROPOUTS,
    ):
        return False
    source, *rest = arguments(node)
    if name in _DROPOUTS:
        return rest[1] is False
    before, after = value(source), value(node)
    return before is not None and (before.dtype, before.device) == (after.dtype, after.device)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and node.args[0].target in SPLITS
    return node.target in VIEWS


def is_native(tensor: torch.Tensor) -> bool:
    """Whether qops's native CPU library, rather than Triton, runs the ops on `tensor`."""
    return tensor.device.type == "cpu" and not uses_triton(tensor.device)


def namespace(target: Any) -> str:
    """The library of an op or of a packet of overloads."""
    return str(target).split(".")[0] if type(target).__module__ == "torch._ops" else ""


def is_fused(node: Node) -> bool:
    """Whether `node` calls a qops op."""
    return namespace(node.target) == "qops"


def feeds_fused_op(node: Any) -> bool:
    return any(is_fused(user) or (is_view(user) and feeds_fused_op(user)) for user in node.users)


def comes_from_fused_op(node: Any) -> bool:
    while is_view(node) or is_copy(node):
        node = node.all_input_nodes[0]
    return is_fused(node)


def fill_of(node: Node) -> Any:
    """The constant that `node` pads with, or None if it is not a constant pad."""
    if node.target not in PADS.targets:
        return None
    *mode, fill = arguments(node)[2:]
    return (fill or 0) if mode in ([], ["constant"]) else None
