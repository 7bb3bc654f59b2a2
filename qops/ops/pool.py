"""Max and average pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qops.ops.checks import check_codes, check_image, check_integers, check_operand
from qops.ops.kernels import Kernels, Window
from qops.ops.layout import format_of, new_result, pair
from qops.ops.schema import OPERAND, Op, plain
from qops.ops.values import POOL_REDUCTIONS, QParams, QTensor


def pool2d(
    x: QTensor,
    reduction: str,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    *,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Pools [N, C, H, W]. `reduction` is "max", "avg" or "avg_exclude_pad"."""
    window = map(pair, (kernel_size, kernel_size if stride is None else stride, padding, dilation))
    return POOL2D(x, reduction, *window, ceil_mode, out, memory_format)


def adaptive_avg_pool2d(
    x: QTensor,
    size: int | Sequence[int],
    *,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Averages [N, C, H, W] down to the height and width `size`."""
    return ADAPTIVE_AVG_POOL2D(x, pair(size), out, memory_format)


def adaptive_max_pool2d(
    x: QTensor,
    size: int | Sequence[int],
    *,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """The maxima of codes or floats [N, C, H, W], with the height and width `size`."""
    return ADAPTIVE_MAX_POOL2D(x, pair(size), out, memory_format)


def _allocate(
    x: QTensor,
    reduction: str,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    check_codes("x", x, x.data.device)
    check_image("x", x.data)
    check_integers("kernel_size", kernel_size, 2, 1)
    check_integers("stride", stride, 2, 1)
    check_integers("padding", padding, 2, 0)
    check_integers("dilation", dilation, 2, 1)
    if reduction not in POOL_REDUCTIONS:
        raise ValueError(f"reduction must be one of {POOL_REDUCTIONS}, got {reduction!r}")
    if reduction != "max" and max(dilation) > 1:
        raise ValueError(f"dilation must be 1 for an average, got {list(dilation)}")
    shape = list(x.data.shape[:2])
    axes = zip(x.data.shape[2:], kernel_size, stride, padding, dilation, strict=True)
    for size, window, step, pad, gap in axes:
        if pad > window // 2:
            raise ValueError(f"padding must be at most half of kernel_size, got {list(padding)}")
        last_start: Any = size + 2 * pad - gap * (window - 1) - 1
        if ceil_mode:
            # A last, partial window counts only if it starts inside the image.
            last_start = torch.sym_min(last_start + step - 1, size + pad - 1)
        if last_start < 0:
            raise ValueError(f"x of shape {list(x.data.shape)} is smaller than kernel_size")
        shape.append(last_start // step + 1)
    return new_result(x.data, shape, out, memory_format or format_of(x.data))


def _trimmed(axis: tuple[int, int, int, int], size: int, results: int) -> tuple[int, int, int, int]:
    """A window, stride, padding and dilation without the taps that only ever see padding."""
    window, step, pad, gap = axis
    if window <= 2 * size + 8:
        return axis
    # A step longer than the image leaves two results at most, and padding between them.
    slack = max(min(pad, step) - size, 0) * (gap == 1)
    window, step, pad = window - slack, step - slack, pad - slack
    before = max(pad - (results - 1) * step, 0) // gap
    window, pad = window - before, pad - before * gap
    return min(window, (size - 1 + pad) // gap + 1), step, pad, gap


def _compute(
    kernels: Kernels,
    x: QTensor,
    reduction: str,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    out: QTensor,
) -> None:
    axes = list(zip(kernel_size, stride, padding, dilation, strict=True))
    if reduction == "max":
        axes = list(map(_trimmed, axes, x.data.shape[2:], out.data.shape[2:]))
    kernels.pool2d(x, reduction, Window(*zip(*axes, strict=True)), out)


def _allocate_adaptive(
    check: Callable[..., None],
    x: QTensor,
    size: Sequence[int],
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    check("x", x, x.data.device)
    check_image("x", x.data)
    if len(size) != 2 or size[0] < 0 or size[1] < 0:
        raise ValueError(f"size must be a height and a width, got {list(size)}")
    return new_result(x.data, (*x.data.shape[:2], *size), out, memory_format or format_of(x.data))


def _adaptive_average(kernels: Kernels, x: QTensor, size: Sequence[int], out: QTensor) -> None:
    kernels.adaptive_avg_pool2d(x, out)


def _adaptive_maximum(kernels: Kernels, x: QTensor, size: Sequence[int], out: QTensor) -> None:
    kernels.adaptive_max_pool2d(x, out)


POOL2D = Op(
    "pool2d",
    {
        "x": OPERAND,
        "reduction": plain("str"),
        "kernel_size": plain("int[]"),
        "stride": plain("int[]"),
        "padding": plain("int[]"),
        "dilation": plain("int[]"),
        "ceil_mode": plain("bool"),
    },
    _allocate,
    _compute,
)
_ADAPTIVE = {"x": OPERAND, "size": plain("SymInt[]")}
ADAPTIVE_AVG_POOL2D = Op(
    "adaptive_avg_pool2d", _ADAPTIVE, partial(_allocate_adaptive, check_codes), _adaptive_average
)
ADAPTIVE_MAX_POOL2D = Op(
    "adaptive_max_pool2d", _ADAPTIVE, partial(_allocate_adaptive, check_operand), _adaptive_maximum
)
