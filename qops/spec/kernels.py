"""The contract of every kernel, in Triton or the native library, and the arguments they share.

Each file of `qops/ops` says in its `Kernels` protocol what its own kernels compute.

Kernels get checked arguments and a non-empty `out` that overlaps no input. Any tensor may have any
strides. `out` holds codes or floats, and the inputs hold codes unless noted. Codes are int8, uint8
or int16, but weights are 8-bit.

Quantizing is `clamp(round(value * fp32(1 / fp64(scale))) + zero_point)`, rounding half to even, and
NaN gives the code 0. Dequantizing is `fp32(code - zero_point) * fp32(scale)`. Ops that only move
data requantize with these two separate fp32 multiplications, so that they match eager bit for bit.
Scale tensors are float32 or float64, zero-point tensors are of any integer type, and both are on
the data's device.

An epilogue's residual has `out`'s shape, and its slope is float32 with one element per channel. In
a `gemm` or a `conv2d` the residual may be `Gained`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qops.spec.values import QParams, QTensor


@dataclass(frozen=True)
class Resampling:
    """How a resize maps an output index `i` to an input position, all computed in fp32.

    `steps` holds the input pixels per output pixel, for the height and the width. nearest reads
    `floor(i * step)`, and nearest-exact `floor((i + 0.5) * step)`. bilinear reads at `i * step`
    with `align_corners`, and otherwise at `max((i + 0.5) * step - 0.5, 0)`. bicubic is like
    bilinear, but its position may be negative. Indices are clamped to the image.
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
    """How dynamic quantization derives a scale and a zero point from a tensor's range, in fp32.

    The range `low..high` is first widened to include 0. The scale is
    `max((high - low) / (qmax - qmin), eps)`, or NaN if that is not finite, and the zero point is
    `clamp(qmin - round(low / scale))`. If `symmetric`, the scale is
    `max(-low, high) / ((qmax - qmin) / 2)`, again at least `eps`, and the zero point is the middle
    of `dtype`.

    If `per_row`, each row gets the parameters that `choose_qparams_per_token_asymmetric` gives it,
    and is quantized in fp64.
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
    """The parameters of a norm, whose result is `(normalized * weight + bias) * gains`.

    Each tensor is float32, with one element per channel.
    """

    weight: Tensor | None
    bias: Tensor | None
    gains: Tensor | None
    eps: float


@dataclass(frozen=True)
class Scoring:
    """How attention computes its scores: `scale * (query @ key.mT) + bias + mask`.

    If `is_causal`, query i sees only the keys 0 to i.
    """

    scale: float
    bias: Tensor | None = None
    mask: Tensor | None = None
    is_causal: bool = False


@dataclass(frozen=True)
class Direction:
    """One direction of an LSTM layer with H cells and P outputs. P is H without a projection.

    The weights are int8. The input and state weights stack the gates i, f, g and o, H rows each.
    """

    input_weight: QTensor  # [4·H, I]
    state_weight: QTensor  # [4·H, P]
    projection: QTensor | None  # [P, H]
    input_bias: Tensor | None
    state_bias: Tensor | None
    h: Tensor  # [B, P], contiguous. Holds the initial state, and receives the final one.
    c: Tensor  # [B, H], likewise.
    out: Tensor  # [T, B, P], whose last stride is 1.


# Replays a recorded call on other tensors of the same shapes, strides and dtypes, and returns its
# result. Returns None, having launched nothing, if the recording does not fit them, as when their
# alignment differs.
Repeat = Callable[[list[Tensor]], Any]
