"""What holds for every kernel, in Triton and in the native library, and the arguments they share.

Each file of `qops/ops` says in its `Kernels` protocol what its own kernels compute.

Kernels get checked arguments and a non-empty `out` that overlaps no input. Any tensor may have
any strides. `out` holds codes or float32, and the inputs hold codes unless noted. Codes are int8,
uint8 or int16, but weights and the inputs of attention and of a table are bytes.

A code is `clamp(round(value * fp32(1 / fp64(scale))) + zero_point)`, rounding half to even, and
NaN gives the code 0. A value is `fp32(code - zero_point) * fp32(scale)`. Ops that only move data
round after each of the two products, as eager does. Scale tensors are float32 or float64,
zero-point tensors are of any integer type, and both are on the data's device.

An epilogue's residual has `out`'s shape. Its slope is float32 with one element per channel. In a
`gemm` or a `conv2d` the residual may be `Gained`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qops.spec.values import QParams, QTensor


@dataclass(frozen=True)
class Resampling:
    """Where output index `i` reads, for the fp32 `step` of its axis, all computed in fp32.

    nearest: `floor(i * step)`. nearest-exact: `floor((i + 0.5) * step)`. bilinear: `i * step`
    with `align_corners`, else `max((i + 0.5) * step - 0.5, 0)`. Indices stop at the last one.
    bicubic is like bilinear, but its position may be negative.
    """

    mode: str
    align_corners: bool
    steps: tuple[float, float]


@dataclass(frozen=True)
class Window:
    """A sliding window over height and width. `padding` is that of the top and the left."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]


@dataclass(frozen=True)
class Rounding:
    """How a tensor's range `low..high`, widened to hold 0, gives its parameters, all in fp32.

    The scale is `max((high - low) / (qmax - qmin), eps)`, or NaN if that is not finite. The zero
    point is `clamp(qmin - round(low / scale))`. If `symmetric`, the scale's quotient is
    `max(-low, high) / ((qmax - qmin) / 2)` and the zero point is the middle of `dtype`.

    If `per_row`, each row has those of `choose_qparams_per_token_asymmetric`, and rounds in fp64.
    """

    dtype: torch.dtype
    qmin: int
    qmax: int
    eps: float
    symmetric: bool
    per_row: bool = False

    def qparams(self, scale: float | Tensor, zero_point: int | Tensor) -> QParams:
        return QParams(scale, zero_point, self.dtype, self.qmin, self.qmax)


@dataclass(frozen=True)
class Norm:
    """`(normalized * weight + bias) * gains`, each of which is float32 with one for a channel."""

    weight: Tensor | None
    bias: Tensor | None
    gains: Tensor | None
    eps: float


@dataclass(frozen=True)
class Scoring:
    """A score is `scale * product + bias + mask`. If `is_causal`, query i sees keys 0 to i."""

    scale: float
    bias: Tensor | None = None
    mask: Tensor | None = None
    is_causal: bool = False


@dataclass(frozen=True)
class Direction:
    """One direction of an LSTM layer with H cells and P outputs. P is H without a projection.

    Weights are int8, and their rows are the gates i, f, g and o, H of each.
    """

    input_weight: QTensor  # [4·H, I]
    state_weight: QTensor  # [4·H, P]
    projection: QTensor | None  # [P, H]
    input_bias: Tensor | None
    state_bias: Tensor | None
    h: Tensor  # [B, P], contiguous. The initial state is overwritten by the last.
    c: Tensor  # [B, H], likewise.
    out: Tensor  # [T, B, P], whose last stride is 1.


# Takes other tensors like those of a recorded call, in a list that it may change. It may instead
# leave the list alone and return None, if the provider tells the calls apart.
Repeat = Callable[[list[Tensor]], Any]
