"""What each kernel computes, in Triton and in the native library, and which serves a device.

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

import functools
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from qops.ops.values import Epilogue, QParams, QTensor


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


class Kernels(Protocol):
    def record(
        self, run: Callable[[], Any], tensors: Sequence[Tensor]
    ) -> tuple[Any, Repeat | None]:
        """The tensor or list that an op gives for `tensors`, and any way to repeat it."""

    def walk(
        self, plan: Any, tensors: Sequence[Tensor], numbers: Sequence[float], pixels: Sequence[int]
    ) -> None:
        """Runs a `Plan` of `walk.py` on [N, H, W] `pixels`. Its results end `tensors`."""

    def pixel_shuffle(self, x: QTensor, factor: int, out: QTensor) -> None:
        """[N, C·r², H, W] to [N, C, H·r, W·r]."""

    def pixel_unshuffle(self, x: QTensor, factor: int, out: QTensor) -> None:
        """[N, C, H·r, W·r] to [N, C·r², H, W]."""

    def upsample(
        self, x: QTensor, resampling: Resampling, epilogue: Epilogue, out: QTensor
    ) -> None:
        """[N, C, H, W], which may be float, to [N, C, H', W']."""

    def gemm(
        self, x: QTensor, weight: QTensor, bias: Tensor | None, epilogue: Epilogue, out: QTensor
    ) -> None:
        """[B, M, K] × [B, N, K]ᵀ + [N] to [B, M, N], with K ≥ 1. Channels are the columns.

        A weight shared by the batch has a batch stride of 0. The Triton provider also takes
        tensors that are all of one floating type, with a scale of 1 and a zero point of 0.
        """

    def dynamic_gemm(
        self,
        x: Tensor,
        rounding: Rounding,
        weight: QTensor,
        bias: Tensor | None,
        epilogue: Epilogue,
        out: QTensor,
    ) -> None:
        """`gemm` of the codes of float [1, M, K]."""

    def lstm_layer(self, x: Tensor, directions: Sequence[Direction]) -> None:
        """Runs one or two directions over float [T, B, I]. The second goes backwards.

        A row that a weight multiplies is first rounded to `round(row * (127 / largest))`, where
        `largest` is its largest magnitude but at least 2⁻¹⁰⁰. One with NaN or inf gives NaN.
        """

    def conv2d(
        self,
        x: QTensor,
        weight: QTensor,
        bias: Tensor | None,
        window: Window,
        groups: int,
        shuffle: int,
        epilogue: Epilogue,
        out: QTensor,
    ) -> None:
        """[N, C, H, W] with [O, C / groups, kH, kW] and [O], stored through a pixel shuffle.

        `out` is [N, O / shuffle², H'·shuffle, W'·shuffle], and the slope has O elements.
        Whatever lies outside `x` is the real value 0.
        """

    def pointwise(
        self,
        x: QTensor,
        factor: QTensor | None,
        epilogue: Epilogue,
        out: QTensor,
        table: Sequence[int] | None = None,
    ) -> None:
        """The epilogue of `x` or `x * factor`, either of which may be float, or else `table[x]`.

        Every tensor, the slope too, has the same four sizes, ordered by `out`'s falling strides.
        """

    def pool2d(self, x: QTensor, reduction: str, window: Window, out: QTensor) -> None:
        """[N, C, H, W] to [N, C, H', W'], with the same padding on opposite sides.

        `avg` divides by the part of the window inside the padded image, and `avg_exclude_pad` by
        the part inside the image. The maximum of a window that misses the image is -inf.
        """

    def pad(self, x: QTensor, starts: Sequence[int], mode: str, value: float, out: QTensor) -> None:
        """Of five dimensions. In the last four, `x`, which may be float, begins at `starts`."""

    def layer_norm(
        self,
        norm: Norm,
        rms: bool,
        windows: Sequence[int] | None,
        x: QTensor,
        addend: QTensor | None,
        epilogue: Epilogue,
        out: QTensor,
    ) -> None:
        """Of [B, M, C]. `x` may be float or `Gained`. `windows.py` says where the rows go."""

    def group_norm(
        self,
        norm: Norm,
        groups: int,
        x: QTensor,
        addend: QTensor | None,
        epilogue: Epilogue,
        out: QTensor,
    ) -> None:
        """Of [N, C, S]. `x` may be float or `Gained`."""

    def attention(
        self,
        query: QTensor,
        key: QTensor,
        value: QTensor,
        scoring: Scoring,
        gains: Tensor | None,
        windows: Sequence[int] | None,
        out: QTensor,
    ) -> None:
        """To [B, H, L, E], times `gains` of H·E. A query that sees no key gives zeros.

        The bias and the mask are [P, H, L, S], where batch b reads entry b mod P.
        """

    def adaptive_avg_pool2d(self, x: QTensor, out: QTensor) -> None:
        """Index `i` of `out` averages `floor(i·H / H')` up to `ceil((i + 1)·H / H')`."""

    def adaptive_max_pool2d(self, x: QTensor, out: QTensor) -> None:
        """The maxima of the same windows. `x` may hold floats, whose NaN is kept."""


_TRITON_DEVICES = ("cuda",)


def uses_triton(device: torch.device) -> bool:
    return device.type in _TRITON_DEVICES or os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def triton_kernels() -> Kernels:
    return cast(Kernels, importlib.import_module("qops.triton"))


AUTOTUNE = ContextVar("qops_autotune", default=False)


@contextmanager
def autotuning() -> Iterator[None]:
    """Lets this thread's calls time a kernel's launch configurations when they first meet it."""
    token = AUTOTUNE.set(True)
    try:
        yield
    finally:
        AUTOTUNE.reset(token)
