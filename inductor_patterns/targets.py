"""The ATen ops that the rewrites know, by what they do."""

import operator
from typing import Any

import torch
from torch.fx import Node

import qops  # noqa: F401  Defines the ops of both libraries below.
from inductor_patterns.internals import OpOverload
from inductor_patterns.nodes import arguments, value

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
STRICT_VIEWS = (aten.view.default, aten._unsafe_view.default)  # They fail on other strides.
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
SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)
SELECTIONS = (aten.slice.Tensor, aten.select.int, aten.narrow.default, aten.expand.default)
VIEWS = (*TRANSPOSES, *RESHAPES, *SELECTIONS, *SPLITS)

SHUFFLES = (aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
RESIZES: dict[Any, str] = {
    aten.upsample_nearest2d.vec: "nearest",
    aten.upsample_nearest2d.default: "nearest",
    aten._upsample_nearest_exact2d.vec: "nearest-exact",
    aten._upsample_nearest_exact2d.default: "nearest-exact",
    aten.upsample_bilinear2d.vec: "bilinear",
    aten.upsample_bilinear2d.default: "bilinear",
}
CATS = (aten.cat.default, aten.concat.default, aten.concatenate.default)

# These pick among their inputs' values, so they commute with quantize and with dequantize.
MOVERS = (
    *SHUFFLES,
    *CATS,
    *(target for target, mode in RESIZES.items() if mode != "bilinear"),
    aten.max_pool2d.default,
)

_COPIES = ("clone", "contiguous", "alias", "alias_copy", "detach", "_clone_dim_order")
_CASTS = ("to", "_to_copy", "_to_dim_order_copy")
_DROPOUTS = ("dropout", "feature_dropout")


def is_copy(node: Node) -> bool:
    """Whether `node` gives the very values of its first argument."""
    if not isinstance(node.target, OpOverload):
        return False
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


def namespace(target: Any) -> str:
    """The library of an op or of a packet of overloads."""
    return str(target).split(".")[0] if type(target).__module__ == "torch._ops" else ""


def is_fused(node: Node) -> bool:
    return namespace(node.target) == "qops"
