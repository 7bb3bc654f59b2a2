"""The ATen ops that format 2 quantizes, in families that share a rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from qops.quantizer.legacy.planner import limits


@dataclass(frozen=True)
class Family:
    """Ops that share a pattern and a way of rounding.

    Attributes:
        runs_as: The qops op that takes their place.
        role: Which of the quantizer's rules they take. Without one it rounds nothing for them.
        obstacle: Gives the reason why a node cannot run in int8, if there is one.
    """

    targets: tuple[Any, ...]
    runs_as: str
    role: str
    obstacle: Callable[[Node], str | None]


FAMILIES: list[Family] = []


def _family(
    names: str, runs_as: str, role: str, obstacle: Callable[[Node], str | None] = lambda _: None
) -> Family:
    """A name without an overload stands for the default, and `.*` for that and `.vec`."""
    targets = []
    for name in names.split():
        op, _, overload = name.partition(".")
        overloads = ["default", "vec"] if overload == "*" else [overload or "default"]
        targets += [getattr(getattr(torch.ops.aten, op), each) for each in overloads]
    FAMILIES.append(Family(tuple(targets), runs_as, role, obstacle))
    return FAMILIES[-1]


CONVOLUTIONS = _family(
    "conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding",
    "conv2d",
    "layer",
    limits.convolution,
)
TRANSPOSED = _family(
    "conv_transpose1d conv_transpose2d.input conv_transpose3d.input",
    "conv2d",
    "transposed layer",
    limits.transposed,
)
ANY_CONVOLUTION = _family("convolution", "conv2d", "")
LINEAR = _family("linear", "gemm", "layer", limits.product)
PRODUCTS = _family("mm bmm matmul", "gemm", "product", limits.product)
ADDMM = _family("addmm", "gemm", "biased product", limits.product)
ATTENTION = _family("scaled_dot_product_attention", "attention", "attention", limits.attention)
ROW_NORMS = _family("layer_norm rms_norm", "layer_norm", "row norm")
GROUP_NORMS = _family("group_norm instance_norm", "group_norm", "group norm", limits.norm)

SHUFFLE = _family("pixel_shuffle", "pixel_shuffle", "moves")
UNSHUFFLE = _family("pixel_unshuffle", "pixel_unshuffle", "moves")
NEAREST = _family(
    "upsample_nearest2d.* _upsample_nearest_exact2d.*", "upsample", "moves", limits.resize
)
BILINEAR = _family("upsample_bilinear2d.*", "upsample", "blends", limits.resize)
OTHER_NEAREST = _family(
    "upsample_nearest1d.* upsample_nearest3d.* "
    "_upsample_nearest_exact1d.* _upsample_nearest_exact3d.*",
    "upsample",
    "moves if read",
    limits.resize,
)
OTHER_BLENDS = _family(
    "upsample_bicubic2d.* upsample_linear1d.* upsample_trilinear3d.*",
    "upsample",
    "if read",
    limits.resize,
)
MAX_POOL = _family("max_pool2d", "pool2d", "moves", limits.pool)
OTHER_MAX_POOLS = _family("max_pool1d max_pool3d", "pool2d", "moves if read", limits.pool)
AVERAGE_POOLS = _family("avg_pool1d avg_pool2d avg_pool3d", "pool2d", "if read", limits.pool)
ADAPTIVE_POOLS = _family(
    "adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d",
    "adaptive_avg_pool2d",
    "if read",
    limits.pool,
)
REDUCTIONS = _family(
    "mean.dim sum.dim_IntList", "adaptive_avg_pool2d", "reduction", limits.reduction
)

CATS = _family("cat concat concatenate", "cat", "if read")
STACK = _family("stack", "cat", "glue")
PADS = _family("pad constant_pad_nd", "pad", "padding", limits.pad)
ROLL = _family("roll", "pad", "view", limits.roll)
CHANNEL_SHUFFLE = _family("channel_shuffle", "cat", "view")
ARITHMETIC = _family("add.Tensor mul.Tensor mul.Scalar sub.Tensor", "pointwise", "arithmetic")
ACTIVATIONS = _family(
    "relu relu6 hardtanh leaky_relu prelu sigmoid hardsigmoid hardswish silu gelu tanh",
    "pointwise",
    "if read",
)
FUNCTIONS = _family(
    "mish elu celu selu softplus log_sigmoid hardshrink softshrink threshold clamp clip clamp_min "
    "clamp_max abs neg erf sin cos atan add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Scalar "
    "div.Tensor div.Scalar",
    "lookup",
    "function",
    limits.function,
)
# One scale suits the results of these badly, so the quantizer rounds them only within a chain.
STEEP_FUNCTIONS = _family(
    "exp exp2 expm1 log log2 log10 log1p logit pow.Tensor_Scalar pow.Scalar square sqrt rsqrt "
    "reciprocal tan sinh cosh asinh sign round floor ceil",
    "lookup",
    "steep function",
    limits.function,
)

# What a table of 256 codes can stand for, if all of its tensors come from one.
ELEMENTWISE = tuple(
    {t: None for f in (ARITHMETIC, ACTIVATIONS, FUNCTIONS, STEEP_FUNCTIONS) for t in f.targets}
)
