"""Max and average pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import argument, aten, is_known, per_axis, shape_of
from qops.ops.checks import check_codes, check_image, check_integers, check_operand
from qops.ops.layout import format_of, new_result, pair
from qops.ops.schema import OPERAND, Op, plain
from qops.spec.choices import check_choice, choices
from qops.spec.kernels import Window
from qops.spec.values import QParams, QTensor

POOL_REDUCTIONS = choices("reduction", ("max", "avg", "avg_exclude_pad"))


class Kernels(Protocol):
    def pool2d(self, x: QTensor, reduction: str, window: Window, out: QTensor) -> None:
        """Pools [N, C, H, W] into [N, C, H', W'], with the same padding on opposite sides.

        `avg` divides by the part of the window inside the padded image, and `avg_exclude_pad` by
        the part inside the image. The maximum of a window that misses the image is -inf.
        """

    def adaptive_avg_pool2d(self, x: QTensor, out: QTensor) -> None:
        """Output row `i` averages the rows from `floor(i·H / H')` up to `ceil((i + 1)·H / H')`.

        The end is exclusive, and columns work likewise.
        """

    def adaptive_max_pool2d(self, x: QTensor, out: QTensor) -> None:
        """Takes the maxima of the same windows. `x` may hold floats, and NaN propagates."""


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
    """Applies max or average pooling to quantized images.

    `kernel_size`, `stride`, `padding`, `dilation` and `ceil_mode` are those of `F.max_pool2d`. An
    average takes no dilation.

    Args:
        x: Codes [N, C, H, W].
        reduction: "max", "avg", or "avg_exclude_pad" for an average with `count_include_pad=False`.
        out: The quantization of the result.
        memory_format: The layout of the result, by default that of `x`.
    """
    window = map(pair, (kernel_size, kernel_size if stride is None else stride, padding, dilation))
    return POOL2D(x, reduction, *window, ceil_mode, out, memory_format)


def adaptive_avg_pool2d(
    x: QTensor,
    size: int | Sequence[int],
    *,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Average-pools quantized images to a given size, as `F.adaptive_avg_pool2d` does.

    Args:
        x: Codes [N, C, H, W].
        size: The (height, width) of the result, or one number for both.
        out: The quantization of the result.
        memory_format: The layout of the result, by default that of `x`.
    """
    return ADAPTIVE_AVG_POOL2D(x, pair(size), out, memory_format)


def adaptive_max_pool2d(
    x: QTensor,
    size: int | Sequence[int],
    *,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Max-pools images to a given size, as `F.adaptive_max_pool2d` does.

    Args:
        x: Codes or floats [N, C, H, W].
        size: The (height, width) of the result, or one number for both.
        out: The quantization of the result.
        memory_format: The layout of the result, by default that of `x`.
    """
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
    check_choice("reduction", reduction, POOL_REDUCTIONS)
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
    """Drops the taps that only ever read padding from a max pool's window, if it is very large.

    `axis` holds the window's size, stride, padding and dilation along one axis, which has `size`
    input pixels and `results` output pixels.
    """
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
    reads_floats=False,
)
_ADAPTIVE = {"x": OPERAND, "size": plain("SymInt[]")}
ADAPTIVE_AVG_POOL2D = Op(
    "adaptive_avg_pool2d",
    _ADAPTIVE,
    partial(_allocate_adaptive, check_codes),
    _adaptive_average,
    reads_floats=False,
)
ADAPTIVE_MAX_POOL2D = Op(
    "adaptive_max_pool2d",
    _ADAPTIVE,
    partial(_allocate_adaptive, check_operand),
    _adaptive_maximum,
    delegated=None,
)


def _rank(node: Node) -> int:
    """The number of spatial dimensions, read from the op's name, such as 3 for `max_pool3d`."""
    return int(str(node.target).split(".")[1][-2])


def _pool_obstacle(node: Node) -> str | None:
    x, rank = shape_of(node.args[0]), _rank(node)
    if len(x) != rank + 2:
        return "its input is not [N, C, " + ", ".join("DHW"[-rank:]) + "]"
    if node.target in (aten.avg_pool2d.default, aten.avg_pool3d.default) and argument(node, 6):
        return "it has a divisor_override"
    if node.target is aten.max_pool3d.default:
        is_sparse = any(per_axis(argument(node, 3), 3)) and max(per_axis(argument(node, 4), 3)) > 1
        return "it is both padded and dilated" if is_sparse else None
    if node.target is aten.avg_pool3d.default:
        padding, counts_padding = per_axis(argument(node, 3), 3)[0], argument(node, 5)
        is_uneven = argument(node, 4) or (padding and not counts_padding)
        return "its windows can differ in depth" if is_uneven else None
    if node.target is aten.adaptive_avg_pool3d.default:
        depth, *sides = shape_of(node)[2:]
        fits = all(is_known(side == 1) for side in sides)
        fits = fits or is_known(depth == x[2])
        return None if fits else "it must keep the depth, or give a height and width of 1"
    return None


def _reduction_obstacle(node: Node) -> str | None:
    x, dims = shape_of(node.args[0]), argument(node, 1)
    if not (x and dims):
        return "it must name the dimensions that it reduces"
    varies = not all(isinstance(x[dim], int) for dim in dims if isinstance(dim, int))
    is_sum = node.target is aten.sum.dim_IntList
    return "the number of its terms varies" if is_sum and varies else None


MAX_POOL = POOL2D.replaces("max_pool2d", role="moves", obstacle=_pool_obstacle)
OTHER_MAX_POOLS = POOL2D.replaces(
    "max_pool1d max_pool3d", role="moves if read", obstacle=_pool_obstacle
)
AVERAGE_POOLS = POOL2D.replaces(
    "avg_pool1d avg_pool2d avg_pool3d", role="if read", obstacle=_pool_obstacle
)
ADAPTIVE_POOLS = ADAPTIVE_AVG_POOL2D.replaces(
    "adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d",
    role="if read",
    obstacle=_pool_obstacle,
)
ADAPTIVE_MAX_POOL = ADAPTIVE_MAX_POOL2D.replaces("adaptive_max_pool2d", obstacle=_pool_obstacle)
REDUCTIONS = ADAPTIVE_AVG_POOL2D.replaces(
    "mean.dim sum.dim_IntList", role="reduction", obstacle=_reduction_obstacle
)
