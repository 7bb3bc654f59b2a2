"""Nearest, bilinear and bicubic resizing."""

import math
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import argument, example, is_known, shape_of
from qops.ops.checks import check_epilogue, check_image, check_operand
from qops.ops.layout import expand_epilogue, format_of, new_result
from qops.ops.schema import EPILOGUE, OPERAND, RESIZE, Op
from qops.spec.choices import check_choice
from qops.spec.kernels import Resampling
from qops.spec.values import (
    BLENDING_MODES,
    NO_EPILOGUE,
    RESIZE_MODES,
    Epilogue,
    QParams,
    QTensor,
    Resize,
)


class Kernels(Protocol):
    def upsample(
        self, x: QTensor, resampling: Resampling, epilogue: Epilogue, out: QTensor
    ) -> None:
        """Resizes codes or floats [N, C, H, W] to [N, C, H', W']."""


def upsample(
    x: QTensor,
    resize: Resize,
    *,
    epilogue: Epilogue = NO_EPILOGUE,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Resizes images up or down, as `F.interpolate` does.

    Args:
        x: Codes or floats [N, C, H, W].
        resize: The mode, and the new size or the scale factors.
        epilogue: What to apply before the result is quantized.
        out: The quantization of the result.
        memory_format: The layout of the result, by default that of `x`.
    """
    return UPSAMPLE(x, for_both_axes(resize), epilogue, out, memory_format)


def for_both_axes(resize: Resize) -> Resize:
    """Expands a single size or scale factor to a (height, width) pair, as `interpolate` does."""
    size: Any = resize.size
    factors: Any = resize.scale_factors
    size = (size, size) if isinstance(size, int | torch.SymInt) else size
    factors = (float(factors), float(factors)) if isinstance(factors, int | float) else factors
    return Resize(resize.mode, size, factors, resize.align_corners)


def check_resize(resize: Resize) -> None:
    check_choice("mode", resize.mode, RESIZE_MODES)
    if resize.align_corners and resize.mode not in BLENDING_MODES:
        raise ValueError(f"align_corners does not apply to the mode {resize.mode!r}")
    size, factors = resize.size, resize.scale_factors
    if (size is None) == (factors is None):
        raise ValueError("exactly one of size and scale_factors must be given")
    if factors is not None and not (len(factors) == 2 and all(0 < f < math.inf for f in factors)):
        raise ValueError(f"scale_factors must be two positive numbers, got {list(factors)}")


def resized_shape(name: str, x: Tensor, resize: Resize) -> tuple[int, ...]:
    check_image(name, x)
    check_resize(resize)
    size, factors = resize.size, resize.scale_factors
    if factors is not None:
        size = _scaled(x.shape[2], factors[0]), _scaled(x.shape[3], factors[1])
    if size is None or len(size) != 2 or size[0] < 1 or size[1] < 1:
        given = "size" if factors is None else "scale_factors"
        raise ValueError(f"{given} must give a positive height and width, got {size}")
    return x.shape[0], x.shape[1], *size


def _scaled(size: int, factor: float) -> int:
    # Whole factors stay in integers, which symbolic shapes can simplify.
    return size * int(factor) if factor == int(factor) else torch.sym_int(size * factor)


def _step(resize: Resize, axis: int, source: int, target: int) -> float:
    """The input pixels per output pixel along `axis`, rounded to float32 as eager rounds it."""
    if resize.align_corners:
        return float(np.float32(source - 1) / np.float32(target - 1)) if target > 1 else 0.0
    if resize.scale_factors is None:
        return float(np.float32(source) / np.float32(target))
    return float(np.float32(1.0 / resize.scale_factors[axis]))


def _ratios_that_ignore_the_factor(resize: Resize, x: Tensor, out: Tensor) -> tuple[int, ...]:
    """The ratios of output size to input size at which eager ignores the given scale factor.

    Eager's kernels have fast paths for these ratios, and ours must read the same pixels.
    """
    if x.device.type != "cpu":
        # CUDA's nearest looks at each axis by itself, and its other modes at both together.
        return (1,) if resize.mode not in BLENDING_MODES or x.shape == out.shape else ()
    if resize.mode == "bilinear":
        return (1,)
    wide_pixels = x.shape[1] > 3 and x.is_contiguous(memory_format=torch.channels_last)
    if resize.mode == "nearest" and (wide_pixels or out.shape[2] + out.shape[3] <= 128):
        return (1, 2)
    return ()


def resampling_of(resize: Resize, x: Tensor, out: Tensor) -> Resampling:
    shortcuts = _ratios_that_ignore_the_factor(resize, x, out)

    def step(axis: int) -> float:
        source, target = x.shape[2 + axis], out.shape[2 + axis]
        if any(target == ratio * source for ratio in shortcuts):
            return source / target
        return _step(resize, axis, source, target)

    return Resampling(resize.mode, resize.align_corners, (step(0), step(1)))


def _allocate(
    x: QTensor,
    resize: Resize,
    epilogue: Epilogue,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    check_operand("x", x, x.data.device)
    shape = resized_shape("x", x.data, resize)
    check_epilogue(epilogue, x.data.device, shape, shape[1])
    return new_result(x.data, shape, out, memory_format or format_of(x.data))


def _compute(
    kernels: Kernels, x: QTensor, resize: Resize, epilogue: Epilogue, out: QTensor
) -> None:
    epilogue = expand_epilogue(epilogue, out.data.shape, out.data.shape[1])
    kernels.upsample(x, resampling_of(resize, x.data, out.data), epilogue, out)


UPSAMPLE = Op(
    "upsample",
    {"x": OPERAND, "resize": RESIZE, "epilogue": EPILOGUE},
    _allocate,
    _compute,
    delegated=("x86_64", "arm64"),
)


def resize_obstacle(node: Node) -> str | None:
    before, after = shape_of(node.args[0])[2:], shape_of(node)[2:]
    last = argument(node, len(node.target._schema.arguments) - 1)  # type: ignore[union-attr]
    if node.target._overloadname != "vec":  # type: ignore[union-attr]
        # This overload's scales steer the sampling without deciding the size.
        scales = [each for each in (*node.args[2:], *node.kwargs.values()) if each is not None]
        has_scales = any(not isinstance(each, bool) for each in scales)
        return "it has both a size and scales; use interpolate" if has_scales else None
    if len(before) == 3 and example(after[1]) * example(after[2]) >= 2**23:
        return "its planes have 2**23 pixels or more"
    if len(before) != 2 and last and may_ignore(last, before, after):
        return "its fractional factor may keep or double a size, where eager's kernels disagree"
    return None


def may_ignore(factors: Any, before: Any, after: Any) -> bool:
    """Whether a shortcut in some of eager's kernels would drop one of these scale factors."""
    return any(
        isinstance(factor, float)
        and ratio < factor < ratio + 1
        and not is_known(target != ratio * source)
        for factor, source, target in zip(factors, before, after, strict=True)
        for ratio in (1, 2)
    )


NEAREST = UPSAMPLE.replaces(
    "upsample_nearest2d.* _upsample_nearest_exact2d.*", role="moves", obstacle=resize_obstacle
)
BILINEAR = UPSAMPLE.replaces("upsample_bilinear2d.*", role="blends", obstacle=resize_obstacle)
OTHER_NEAREST = UPSAMPLE.replaces(
    "upsample_nearest1d.* upsample_nearest3d.* "
    "_upsample_nearest_exact1d.* _upsample_nearest_exact3d.*",
    role="moves if read",
    obstacle=resize_obstacle,
)
OTHER_BLENDS = UPSAMPLE.replaces(
    "upsample_bicubic2d.* upsample_linear1d.* upsample_trilinear3d.*",
    role="if read",
    obstacle=resize_obstacle,
)
