"""Convolution, optionally stored through a pixel shuffle."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import argument, example, per_axis, shape_of
from qops.ops.checks import (
    check_bias,
    check_bytes,
    check_epilogue,
    check_image,
    check_integers,
    check_multiplied,
    check_reduction,
)
from qops.ops.families import long_sum_obstacle
from qops.ops.gemm import Kernels as GemmKernels
from qops.ops.layout import expand_epilogue, format_of, map_residual, new_result, pair
from qops.ops.schema import EPILOGUE, OPERAND, Op, plain
from qops.spec.kernels import Window
from qops.spec.values import NO_EPILOGUE, Epilogue, QParams, QTensor


class Kernels(GemmKernels, Protocol):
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
        """Convolves `x` [N, C, H, W] with `weight` [O, C / groups, kH, kW], and adds `bias` [O].

        The result is stored through a pixel shuffle, so `out` is
        [N, O / shuffle², H'·shuffle, W'·shuffle]. The slope has O elements. The padding holds the
        real value 0.
        """


def conv2d(
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    shuffle: int = 1,
    epilogue: Epilogue = NO_EPILOGUE,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Applies a 2D convolution to quantized images, optionally followed by a pixel shuffle.

    `stride`, `dilation` and `groups` are those of `F.conv2d`. Each output may sum at most 32,768
    products.

    Args:
        x: int8, uint8 or int16 codes [N, C, H, W].
        weight: 8-bit codes [O, C / groups, kH, kW], quantized per tensor or per output channel.
        bias: float32 [O]. On CUDA it may be in half precision.
        padding: A number, a pair, "valid", "same" or (top, left, bottom, right). The padding holds
            the real value 0.
        shuffle: The factor r of the pixel shuffle, which gives [N, O / r², H'·r, W'·r].
        epilogue: Its residual broadcasts to the shuffled result, but its slope belongs to the O
            channels before the shuffle.
        out: The quantization of the result.
        memory_format: The layout of the result, by default the one that eager would give.
    """
    stride, dilation = pair(stride), pair(dilation)
    if padding == "same" and any(step != 1 for step in stride):
        raise ValueError(f"padding 'same' needs a stride of 1, got {list(stride)}")
    sides = four_sides(padding, weight.data.shape[2:], dilation)
    return CONV2D(
        x, weight, bias, stride, sides, dilation, groups, shuffle, epilogue, out, memory_format
    )


def four_sides(
    padding: int | Sequence[int] | str, kernel: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    """Padding as top, left, bottom, right."""
    if padding == "valid":
        return [0] * 4
    if padding == "same":
        totals = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=False)]
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]
    if isinstance(padding, str):
        raise ValueError(f"padding must be 'valid', 'same' or numbers, got {padding!r}")
    sides = list(pair(padding))
    return sides * 2 if len(sides) == 2 else sides


def _allocate(
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    shuffle: int,
    epilogue: Epilogue,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    device = x.data.device
    check_image("x", x.data)
    check_image("weight", weight.data)
    check_integers("stride", stride, 2, 1)
    check_integers("padding", padding, 4, 0)
    check_integers("dilation", dilation, 2, 1)
    check_integers("groups", [groups], 1, 1)
    check_integers("shuffle", [shuffle], 1, 1)
    channels, group_inputs, *kernel = weight.data.shape
    if group_inputs == 0 or x.data.shape[1] != group_inputs * groups or channels % groups:
        raise ValueError(
            f"weight of shape {list(weight.data.shape)} with groups={groups} "
            f"does not fit x of shape {list(x.data.shape)}"
        )
    if channels % shuffle**2:
        raise ValueError(f"shuffle {shuffle} squared must divide the {channels} output channels")
    check_multiplied("x", x, device)
    check_bytes("weight", weight, device, channels)
    check_reduction("weight", group_inputs * kernel[0] * kernel[1])
    check_bias(bias, device, channels)
    shape = [x.data.shape[0], channels // shuffle**2]
    for axis in range(2):
        padded = x.data.shape[2 + axis] + padding[axis] + padding[2 + axis]
        room = padded - dilation[axis] * (kernel[axis] - 1) - 1
        if room < 0:
            raise ValueError(f"x of shape {list(x.data.shape)} is smaller than weight's window")
        shape.append((room // stride[axis] + 1) * shuffle)
    check_epilogue(epilogue, device, shape, channels, channels if shuffle == 1 else 1)
    if memory_format is None and shuffle > 1 and device.type != "cpu":
        # On a GPU, eager's pixel shuffle gives a contiguous result.
        memory_format = torch.contiguous_format
    return new_result(x.data, shape, out, memory_format or format_of(x.data, weight.data))


def _dimensions_join(image: Tensor, dims: Sequence[int]) -> bool:
    """Whether `dims` can be viewed as one dimension, with no copy."""
    kept = [dim for dim in dims if image.shape[dim] > 1]
    return all(
        image.stride(outer) == image.stride(inner) * image.shape[inner]
        for outer, inner in pairwise(kept)
    )


def _compute_as_gemm(
    kernels: Kernels,
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    out: QTensor,
) -> bool:
    """Runs a 1×1 convolution as a GEMM over pixels. Returns False if that would need a copy."""
    images = [operand.data for operand in (x, epilogue.residual, out) if operand is not None]
    if all(_dimensions_join(image, (0, 2, 3)) for image in images):
        batch = 1
    elif all(_dimensions_join(image, (2, 3)) for image in images):
        batch = x.data.shape[0]
    else:
        return False

    def rows(image: Tensor) -> Tensor:
        return image.permute(0, 2, 3, 1).view(batch, -1, image.shape[1])

    kernels.gemm(
        x.with_data(rows(x.data)),
        weight.with_data(weight.data[:, :, 0, 0].expand(batch, -1, -1)),
        bias,
        map_residual(epilogue, rows),
        out.with_data(rows(out.data)),
    )
    return True


def _compute(
    kernels: Kernels,
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    shuffle: int,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    channels, _, height, width = weight.data.shape
    epilogue = expand_epilogue(epilogue, out.data.shape, channels)
    one_by_one = max(height, width, *stride, groups, shuffle) == 1 and not any(padding)
    if one_by_one and _compute_as_gemm(kernels, x, weight, bias, epilogue, out):
        return
    window = Window(
        (height, width),
        (stride[0], stride[1]),
        (padding[0], padding[1]),
        (dilation[0], dilation[1]),
    )
    kernels.conv2d(x, weight, bias, window, groups, shuffle, epilogue, out)


CONV2D = Op(
    "conv2d",
    {
        "x": OPERAND,
        "weight": OPERAND,
        "bias": plain("Tensor?"),
        "stride": plain("int[]"),
        "padding": plain("int[]"),
        "dilation": plain("int[]"),
        "groups": plain("int"),
        "shuffle": plain("int"),
        "epilogue": EPILOGUE,
    },
    _allocate,
    _compute,
    reads_floats=False,
)


def _allocate_padded(x: QTensor, weight: QTensor, *rest: Any) -> Tensor:
    _, stride, padding, dilation, *_, out, memory_format = rest
    channels = x.data.shape[1]
    like = QTensor(weight.data[:1].expand(channels, -1, -1, -1), QParams(1.0, 0, weight.data.dtype))
    window = stride, padding, dilation, channels, 1
    return _allocate(x, like, None, *window, NO_EPILOGUE, out, memory_format)


# A depthwise layer whose images have more channels than it has filters, for use between walks. The
# extra channels of its result hold anything.
PADDED_DEPTHWISE = CONV2D.variant("_padded_depthwise", _allocate_padded)

_UNBATCHED = "its input has no batch dimension; add one"


def _convolution_obstacle(node: Node) -> str | None:
    x, weight = map(shape_of, node.args[:2])
    return (
        _UNBATCHED
        if len(x) != len(weight)
        else long_sum_obstacle(math.prod(map(example, weight[1:])))
    )


def _transposed_obstacle(node: Node) -> str | None:
    x, weight = map(shape_of, node.args[:2])
    if len(x) != len(weight):
        return _UNBATCHED
    strides, gaps = (map(example, per_axis(argument(node, i), len(x) - 2)) for i in (3, 7))
    # A transposed convolution runs as an ordinary one, in which each output sums this many taps
    # along each axis.
    taps = (
        size if stride == 1 else (size - 1) * gap // stride + 1
        for size, stride, gap in zip(map(example, weight[2:]), strides, gaps, strict=True)
    )
    return long_sum_obstacle(example(weight[0]) // example(argument(node, 6)) * math.prod(taps))


CONVOLUTIONS = CONV2D.replaces(
    "conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding",
    role="layer",
    obstacle=_convolution_obstacle,
)
TRANSPOSED = CONV2D.replaces(
    "conv_transpose1d conv_transpose2d.input conv_transpose3d.input",
    role="transposed layer",
    obstacle=_transposed_obstacle,
)
ANY_CONVOLUTION = CONV2D.replaces("convolution")
