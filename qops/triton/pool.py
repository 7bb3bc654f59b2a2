"""Max and average pooling."""

import triton
import triton.language as tl

from qops.spec.kernels import Window
from qops.spec.values import QTensor
from qops.triton import tiles
from qops.triton.codes import Input, Output, dequantize, input_of, output_of, quantize, scalar
from qops.triton.images import Image, is_channels_last, locate, tile_image
from qops.triton.tiles import Extent
from qops.triton.tuning import launch_tuned
from qops.triton.views import corner, divide, load, offsets, program, unravel, with_unit


def _sum_type(x: QTensor, terms: int) -> tl.dtype:
    """An integer type in which a sum of `terms` codes cannot overflow."""
    return tl.int32 if terms * (256 ** x.data.element_size() - 1) < 2**31 else tl.int64


@triton.jit
def _mean(total: tl.tensor, terms: tl.tensor, divisor: tl.tensor, x: Input) -> tl.tensor:
    """The real value of `total`, a sum of `terms` codes, over `divisor`."""
    steps = total - terms.to(total.dtype) * scalar(x.zero_point).to(total.dtype)
    return steps.to(tl.float32) * (scalar(x.scale) / divisor.to(tl.float32))


@triton.jit
def _pool_kernel(
    x: Input,
    out: Output,
    image: Image,
    height: tl.tensor,
    width: tl.tensor,
    window: tl.constexpr,
    reduction: tl.constexpr,
    sum_type: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Pools `x` [N, C, height, width] into `out` [N, C, H', W'], one tap of the window at a time.

    The codes are reduced as integers, and only the maximum or the sum is dequantized.
    """
    n, c, y, column, mask, _ = locate(program(x.view, out.view), image, tile)
    top = y * window.stride[0] - window.padding[0]
    left = column * window.stride[1] - window.padding[1]
    origin = x.view.data + offsets(x.view, n, c, top, left)
    dtype: tl.constexpr = x.view.data.dtype.element_ty
    lowest: tl.constexpr = -128 if dtype == tl.int8 else 0 if dtype == tl.uint8 else -32768
    neutral: tl.constexpr = lowest if reduction == "max" else 0
    total = tl.full(mask.shape, neutral, sum_type)
    terms = ((top + left) * 0).to(sum_type)
    unrolled: tl.constexpr = window.size[1] if window.size[1] <= 3 else 1
    for i in range(window.size[0]):
        for j in tl.range(window.size[1], loop_unroll_factor=unrolled):
            dy = tl.cast(i, top.dtype) * window.dilation[0]
            dx = tl.cast(j, top.dtype) * window.dilation[1]
            inside = (top + dy >= 0) & (top + dy < height) & (left + dx >= 0) & (left + dx < width)
            codes = load(
                origin + offsets(x.view, 0, 0, dy, dx),
                mask & inside,
                neutral,
                not image.channels_last,
            )
            terms += inside.to(sum_type)
            if reduction == "max":
                total = tl.maximum(total, codes.to(sum_type))
            else:
                total += codes.to(sum_type)
    if reduction == "max":
        values = dequantize(total.to(dtype), x)
        if window.dilation[0] * window.dilation[1] > 1:
            values = tl.where(terms > 0, values, float("-inf"))
    elif reduction == "avg":
        rows = tl.minimum(height + window.padding[0] - top, window.size[0])
        columns = tl.minimum(width + window.padding[1] - left, window.size[1])
        values = _mean(total, terms, rows.to(sum_type) * columns, x)
    else:
        values = _mean(total, terms, terms, x)
    tl.store(out.view.data + offsets(out.view, n, c, y, column), quantize(values, out, False), mask)


def pool2d(x: QTensor, reduction: str, window: Window, out: QTensor) -> None:
    image, tile, extent = tile_image(out.data, 2048, 256)
    operands = input_of(x), output_of(out), image, x.data.shape[2], x.data.shape[3]
    sum_type = _sum_type(x, window.size[0] * window.size[1])
    launch_tuned(_pool_kernel, extent, tile, out.data, *operands, window, reduction, sum_type)


@triton.jit
def _span(index: tl.tensor, source: tl.tensor, target: tl.tensor) -> tl.tuple:
    """The start and the length of the adaptive window of the output `index` along one axis."""
    scaled = index.to(tl.int64) * source
    start, stop = scaled // target, (scaled + source + (target - 1)) // target
    return start.to(index.dtype), (stop - start).to(index.dtype)


@triton.jit
def _adaptive_kernel(
    x: Input,
    out: Output,
    pixels: tl.tensor,
    channel_factors: tl.tuple,
    source: tl.tuple,
    target: tl.tuple,
    longest: tl.tuple,
    sum_type: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Adaptive average pooling of `x` [N, C, *source] into `out` [N, C, *target].

    A tile is [output pixel, position in its window, channel]. No window is higher or wider than
    `longest`.
    """
    channels = channel_factors[0] * channel_factors[1]
    first_pixel, first_channel = corner(program(x.view, out.view), channels, tile)
    pixel = first_pixel + tl.arange(0, tile.rows)[:, None, None]
    c = first_channel + tl.arange(0, tile.columns)[None, None, :]
    mask = (pixel < pixels) & (c < channels)
    n, y, column = unravel(pixel, target[0], target[1])
    top, rows = _span(y, source[0], target[0])
    left, columns = _span(column, source[1], target[1])
    origin = x.view.data + offsets(x.view, n, c, top, left)
    total = tl.full((tile.rows, tile.depth, tile.columns), 0, sum_type)
    for start in range(0, tl.cast(longest[0], pixel.dtype) * longest[1], tile.depth):
        place = start + tl.arange(0, tile.depth).to(pixel.dtype)[None, :, None]
        dy, dx = divide(place, longest[1])
        inside = mask & (dy < rows) & (dx < columns)
        total += tl.load(origin + offsets(x.view, 0, 0, dy, dx), inside, other=0).to(sum_type)
    terms = rows * columns
    result = quantize(_mean(tl.sum(total, 1, keep_dims=True), terms, terms, x), out, False)
    tl.store(out.view.data + offsets(out.view, n, c, y, column), result, mask)


def _longest_window(source: int, target: int) -> int:
    return source // target if source % target == 0 else min(source, source // target + 2)


def adaptive_avg_pool2d(x: QTensor, out: QTensor) -> None:
    n, channels, *target = out.data.shape
    source, pixels = x.data.shape[2:], n * target[0] * target[1]
    longest = _longest_window(source[0], target[0]), _longest_window(source[1], target[1])
    window = longest[0] * longest[1]
    tile = tiles.averaging(pixels, channels, window, is_channels_last(x.data))
    launch_tuned(
        _adaptive_kernel,
        Extent(1, pixels, channels),
        tile,
        out.data,
        input_of(x),
        output_of(out),
        pixels,
        with_unit(channels),
        tuple(source),
        tuple(target),
        longest,
        _sum_type(x, window),
    )


@triton.jit
def _maxima_kernel(
    x: Input,
    out: Output,
    image: Image,
    source: tl.tuple,
    target: tl.tuple,
    longest: tl.tuple,
    tile: tl.constexpr,
) -> None:
    """Adaptive max pooling of `x` [N, C, *source] into `out` [N, C, *target]. NaN propagates."""
    n, c, y, column, mask, _ = locate(program(x.view, out.view), image, tile)
    top, rows = _span(y, source[0], target[0])
    left, columns = _span(column, source[1], target[1])
    largest = tl.full(mask.shape, float("-inf"), tl.float32)
    for i in range(longest[0]):
        for j in range(longest[1]):
            # A shorter window reads its last row and column again.
            dy = tl.minimum(tl.cast(i, top.dtype), rows - 1)
            dx = tl.minimum(tl.cast(j, top.dtype), columns - 1)
            place = x.view.data + offsets(x.view, n, c, top + dy, left + dx)
            values = dequantize(load(place, mask, 0, not image.channels_last), x)
            largest = tl.where((values > largest) | (values != values), values, largest)
    result = quantize(largest, out, True)
    tl.store(out.view.data + offsets(out.view, n, c, y, column), result, mask)


def adaptive_max_pool2d(x: QTensor, out: QTensor) -> None:
    image, tile, extent = tile_image(out.data, 2048, 256)
    source, target = tuple(x.data.shape[2:]), tuple(out.data.shape[2:])
    longest = tuple(map(_longest_window, source, target))
    operands = input_of(x), output_of(out), image, source, target, longest
    launch_tuned(_maxima_kernel, extent, tile, out.data, *operands)
