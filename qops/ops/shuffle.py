"""Pixel shuffle and unshuffle with requantization."""

from typing import Any, Protocol

import torch
from torch import Tensor

from qops.ops.checks import check_codes, check_integers
from qops.ops.layout import format_of, new_result
from qops.ops.schema import OPERAND, Op, plain
from qops.spec.values import QParams, QTensor


class Kernels(Protocol):
    def pixel_shuffle(self, x: QTensor, factor: int, out: QTensor) -> None:
        """[N, C·r², H, W] to [N, C, H·r, W·r]."""

    def pixel_unshuffle(self, x: QTensor, factor: int, out: QTensor) -> None:
        """[N, C, H·r, W·r] to [N, C·r², H, W]."""


def pixel_shuffle(
    x: QTensor, factor: int, *, out: QParams, memory_format: torch.memory_format | None = None
) -> Tensor:
    """Moves the channels of quantized images into blocks of pixels, as `F.pixel_shuffle` does.

    Args:
        x: Codes [..., C·r², H, W].
        factor: The upscaling factor r.
        out: The quantization of the result, which is [..., C, H·r, W·r].
        memory_format: The layout of the result, by default the one that eager would give.
    """
    return PIXEL_SHUFFLE(x, factor, out, memory_format)


def pixel_unshuffle(
    x: QTensor, factor: int, *, out: QParams, memory_format: torch.memory_format | None = None
) -> Tensor:
    """Moves blocks of pixels of quantized images into channels, as `F.pixel_unshuffle` does.

    Args:
        x: Codes [..., C, H·r, W·r].
        factor: The downscaling factor r.
        out: The quantization of the result, which is [..., C·r², H, W].
        memory_format: The layout of the result, by default the one that eager would give.
    """
    return PIXEL_UNSHUFFLE(x, factor, out, memory_format)


def shuffle_format(x: Tensor) -> torch.memory_format:
    # Eager's pixel shuffle preserves channels-last only on the CPU.
    return format_of(x) if x.device.type == "cpu" else torch.contiguous_format


def _check(x: QTensor, factor: int) -> None:
    check_codes("x", x, x.data.device)
    check_integers("factor", [factor], 1, 1)
    if x.data.dim() < 3:
        raise ValueError(f"x must have at least 3 dimensions, got shape {list(x.data.shape)}")


def _allocate_shuffled(
    x: QTensor, factor: int, out: QParams, memory_format: torch.memory_format | None
) -> Tensor:
    _check(x, factor)
    *batch, channels, height, width = x.data.shape
    if channels % factor**2:
        raise ValueError(f"factor {factor} squared must divide the {channels} channels of x")
    shape = (*batch, channels // factor**2, height * factor, width * factor)
    return new_result(x.data, shape, out, memory_format or shuffle_format(x.data))


def _allocate_unshuffled(
    x: QTensor, factor: int, out: QParams, memory_format: torch.memory_format | None
) -> Tensor:
    _check(x, factor)
    *batch, channels, height, width = x.data.shape
    if height % factor or width % factor:
        raise ValueError(f"factor {factor} must divide the size {height}×{width} of x")
    shape = (*batch, channels * factor**2, height // factor, width // factor)
    return new_result(x.data, shape, out, memory_format or shuffle_format(x.data))


def _as_images(x: QTensor) -> QTensor:
    return x if x.data.dim() == 4 else x.with_data(x.data.reshape(-1, *x.data.shape[-3:]))


def _shuffle(kernels: Kernels, x: QTensor, factor: int, out: QTensor) -> None:
    kernels.pixel_shuffle(_as_images(x), factor, _as_images(out))


def _unshuffle(kernels: Kernels, x: QTensor, factor: int, out: QTensor) -> None:
    kernels.pixel_unshuffle(_as_images(x), factor, _as_images(out))


_PARAMETERS = {"x": OPERAND, "factor": plain("int")}
_TRAITS: dict[str, Any] = {"reads_floats": False, "delegated": ("x86_64", "arm64")}
PIXEL_SHUFFLE = Op("pixel_shuffle", _PARAMETERS, _allocate_shuffled, _shuffle, **_TRAITS)
PIXEL_UNSHUFFLE = Op("pixel_unshuffle", _PARAMETERS, _allocate_unshuffled, _unshuffle, **_TRAITS)
SHUFFLE = PIXEL_SHUFFLE.replaces("pixel_shuffle", role="moves")
UNSHUFFLE = PIXEL_UNSHUFFLE.replaces("pixel_unshuffle", role="moves")
