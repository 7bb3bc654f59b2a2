"""Argument checks that the ops share. Every error names its argument."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qops.ops.providers import uses_triton
from qops.spec.activations import ACTIVATION_NAMES, SCALABLE, SLOPE_RULE
from qops.spec.choices import check_choice
from qops.spec.limits import MAX_REDUCTION, MAX_WINDOW
from qops.spec.values import BYTES, CODE_RANGES, HALVES, Epilogue, Gained, QParams, QTensor

_SCALE_DTYPES = (torch.float32, torch.float64)
_ZERO_POINT_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_FLOAT32 = torch.finfo(torch.float32)


def check_vector(
    name: str,
    vector: Tensor,
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    length: int,
    *,
    broadcasts: bool = True,
) -> None:
    """Requires the shape [length], or a single element if the vector `broadcasts`."""
    if vector.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {vector.dtype}")
    if vector.device != device:
        raise ValueError(f"{name} must be on {device}, got {vector.device}")
    if not ((broadcasts and vector.numel() == 1) or vector.shape == (length,)):
        raise ValueError(f"{name} must have shape [{length}], got {list(vector.shape)}")


def check_qparams(name: str, qparams: QParams, device: torch.device, channels: int = 1) -> None:
    """A scale or a zero point that is a tensor may hold one element, or `channels` of them."""
    scale, zero_point = qparams.scale, qparams.zero_point
    if qparams.is_float:
        kind = str(qparams.dtype).removeprefix("torch.")
        if isinstance(scale, Tensor) or isinstance(zero_point, Tensor) or scale != 1 or zero_point:
            raise ValueError(f"{name} is {kind}, so it takes no scale or zero point")
        if qparams.dtype in HALVES and not uses_triton(device):
            raise TypeError(
                f"{name} is {qparams.dtype}, which needs a GPU: use float32 on {device}"
            )
        return
    if qparams.dtype not in CODE_RANGES:
        raise TypeError(f"{name} must be int8, uint8, int16 or float32, got {qparams.dtype}")
    low, high = CODE_RANGES[qparams.dtype]
    if isinstance(scale, Tensor):
        check_vector(f"{name}'s scale", scale, _SCALE_DTYPES, device, channels)
    elif not _FLOAT32.tiny <= scale <= _FLOAT32.max:
        raise ValueError(f"{name}'s scale must be a positive, normal float32, got {scale}")
    if isinstance(zero_point, Tensor):
        check_vector(f"{name}'s zero point", zero_point, _ZERO_POINT_DTYPES, device, channels)
    elif not low <= zero_point <= high:
        raise ValueError(f"{name}'s zero point must lie in {low}..{high}, got {zero_point}")
    qmin, qmax = qparams.bounds
    if not low <= qmin <= qmax <= high:
        raise ValueError(f"{name}'s qmin..qmax must lie in {low}..{high}, got {qmin}..{qmax}")


def check_operand(name: str, operand: QTensor, device: torch.device, channels: int = 1) -> None:
    if operand.data.device != device:
        raise ValueError(f"{name} must be on {device}, got {operand.data.device}")
    check_qparams(name, operand.qparams, device, channels)


def check_gained(name: str, operand: QTensor, device: torch.device, channels: int) -> None:
    """Checks an operand that may be `Gained`, with one gain for each of `channels`."""
    check_operand(name, operand, device)
    if isinstance(operand, Gained):
        check_qparams(name, replace(operand.qparams, scale=operand.gains), device, channels)


def check_codes(name: str, operand: QTensor, device: torch.device) -> None:
    if operand.data.dtype not in CODE_RANGES:
        raise TypeError(f"{name} must be int8, uint8 or int16, got {operand.data.dtype}")
    check_operand(name, operand, device)


def check_multiplied(name: str, operand: QTensor, device: torch.device) -> None:
    """Checks the input of a GEMM or a convolution.

    int16 codes can be multiplied as two bytes. Their zero point is then split on the host too, so
    it must be a number.
    """
    check_codes(name, operand, device)
    if operand.data.dtype not in BYTES and isinstance(operand.qparams.zero_point, Tensor):
        raise ValueError(f"{name} is int16, so its zero point must be a number")


def check_bytes(name: str, operand: QTensor, device: torch.device, channels: int = 1) -> None:
    if operand.data.dtype not in BYTES:
        raise TypeError(f"{name} must be int8 or uint8, got {operand.data.dtype}")
    check_operand(name, operand, device, channels)


def check_image(name: str, image: Tensor) -> None:
    if image.dim() != 4:
        raise ValueError(f"{name} must have 4 dimensions, got shape {list(image.shape)}")
    if image.shape[2] == 0 or image.shape[3] == 0:
        raise ValueError(f"{name} must have a height and a width, got shape {list(image.shape)}")


def check_integers(name: str, values: Sequence[int], count: int, minimum: int) -> None:
    if len(values) != count or not all(minimum <= value <= MAX_WINDOW for value in values):
        raise ValueError(
            f"{name} must be {count} integers from {minimum} to {MAX_WINDOW}, got {list(values)}"
        )


def check_reduction(name: str, length: int) -> None:
    if length > MAX_REDUCTION:
        raise ValueError(
            f"{name} sums {length} products, and more than {MAX_REDUCTION} could overflow int32"
        )


def check_bias(bias: Tensor | None, device: torch.device, channels: int) -> None:
    if bias is not None:
        dtypes = (torch.float32, *HALVES) if uses_triton(device) else (torch.float32,)
        check_vector("bias", bias, dtypes, device, channels, broadcasts=False)


def check_broadcasts(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or not all(have == want or have == 1 for have, want in pairs):
        raise ValueError(f"{name} of shape {list(tensor.shape)} must broadcast to {list(shape)}")


def check_activation(epilogue: Epilogue) -> None:
    check_choice("activation", epilogue.activation, ACTIVATION_NAMES)
    if not math.isfinite(epilogue.gain):
        raise ValueError(f"gain must be finite, got {epilogue.gain}")
    if epilogue.activation == "hardtanh" and not epilogue.alpha <= epilogue.beta:
        raise ValueError(f"hardtanh needs alpha <= beta, got {epilogue.alpha} and {epilogue.beta}")
    is_optional = epilogue.activation in SCALABLE
    if not is_optional and (epilogue.slope is not None) != (epilogue.activation == "prelu"):
        raise ValueError(SLOPE_RULE)


def check_epilogue(
    epilogue: Epilogue, device: torch.device, shape: Sequence[int], channels: int, scales: int = 1
) -> None:
    """Checks an epilogue for a result of `shape`, whose residual may have one scale or `scales`."""
    check_activation(epilogue)
    if epilogue.slope is not None:
        check_vector("slope", epilogue.slope, (torch.float32,), device, channels)
    if epilogue.residual is not None:
        check_gained("residual", epilogue.residual, device, scales)
        check_broadcasts("residual", epilogue.residual.data, shape)
