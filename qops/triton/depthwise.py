"""Convolutions whose filters each read one channel, by sliding a window."""

import triton
import triton.language as tl
from torch import Tensor

from qops.ops.kernels import Window
from qops.triton.bands import (
    Bands,
    has_channel,
    has_channel_runs,
    locate_band,
    store_row,
    tile_bands,
)
from qops.triton.codes import (
    Input,
    Output,
    Weight,
    per_channel,
    quantize_roughly,
    scalar,
    unrounding,
)
from qops.triton.epilogue import Tail, apply_tail, finish
from qops.triton.images import Image, locate, tile_image
from qops.triton.packed import dot, side_by_side
from qops.triton.products import real_values
from qops.triton.tuning import launch_tuned
from qops.triton.views import View, address, load, offsets, program


@triton.jit
def _depthwise_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    tail: Tail,
    image: Image,
    source: tl.tuple,
    multiplier: tl.constexpr,
    window: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Output channel `c` filters input channel `c // multiplier`."""
    n, c, y, column, mask, exists = locate(program(x.view, out.view), image, tile)
    top = y * window.stride[0] - window.padding[0]
    left = column * window.stride[1] - window.padding[1]
    origin = x.view.data + offsets(x.view, n, c // multiplier, top, left)
    filters = weight.view.data + offsets(weight.view, c, 0, 0, 0)
    x_zero = scalar(x.zero_point).to(tl.int32)
    padding = x_zero.to(x.view.data.dtype.element_ty)
    w_zero = per_channel(weight.zero_point, c, exists, tl.int32)
    sums = tl.full(mask.shape, 0, tl.int32)
    weight_sums = tl.full(c.shape, 0, tl.int32)
    unrolled: tl.constexpr = window.size[1] if window.size[1] <= 3 else 1
    for i in range(window.size[0]):
        for j in tl.range(window.size[1], loop_unroll_factor=unrolled):
            dy = tl.cast(i, top.dtype) * window.dilation[0]
            dx = tl.cast(j, top.dtype) * window.dilation[1]
            inside = (top + dy >= 0) & (top + dy < source[0])
            inside = inside & (left + dx >= 0) & (left + dx < source[1])
            codes = load(
                origin + offsets(x.view, 0, 0, dy, dx),
                mask & inside,
                padding,
                not image.channels_last,
            )
            weights = tl.load(filters + offsets(weight.view, 0, 0, i, j), exists)
            weights = weights.to(tl.int32) - w_zero
            weight_sums += weights
            sums += codes.to(tl.int32) * weights
    values = real_values(sums - x_zero * weight_sums, x, weight, c, exists)
    finish(values, per_channel(tail.slope, c, exists), tail, out, (n, c, y, column), mask)


@triton.jit
def _filter_row(view: View, c: tl.tensor, exists: tl.tensor, i: tl.constexpr) -> tl.tuple:
    """Row `i` of each filter as a word, and the sum of its codes."""
    j = tl.arange(0, 4)[:, None]
    codes = tl.load(address(view, (c, 0, i, j)), exists & (j < 3), other=0).to(tl.int32)
    return tl.sum((codes & 255) << 8 * j, 0)[None, :], tl.sum(codes, 0)[None, :]


@triton.jit
def _load_tap(
    x: Input, index: tl.tuple, mask: tl.tensor, width: tl.tensor, padding: tl.tensor
) -> tl.tensor:
    return tl.load(address(x.view, index), mask & (index[3] >= 0) & (index[3] < width), padding)


@triton.jit
def _three_by_three_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    tail: Tail,
    bands: Bands,
    source: tl.tuple,
    window: tl.constexpr,
    fills_type: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Loads each source row once, three taps to a word, and adds it to the windows that hold it."""
    x_type: tl.constexpr = x.view.data.dtype.element_ty
    w_type: tl.constexpr = weight.view.data.dtype.element_ty
    y, stop, n, c, column, mask, places = locate_band(
        program(x.view, out.view), out.view, bands, tile
    )
    exists, x_zero = has_channel(c, bands), scalar(x.zero_point).to(tl.int32)
    w_zero = per_channel(weight.zero_point, c, exists, tl.int32)
    is_asymmetric = tl.max(tl.where(exists, tl.abs(w_zero), 0)) > 0
    upper, upper_sum = _filter_row(weight.view, c, exists, 0)
    middle, middle_sum = _filter_row(weight.view, c, exists, 1)
    lower, lower_sum = _filter_row(weight.view, c, exists, 2)
    start = (9 * w_zero - upper_sum - middle_sum - lower_sum) * x_zero
    left = column * window.stride[1] - window.padding[1]
    scale = scalar(x.scale) * per_channel(weight.scale, c, exists)
    bias, slope = per_channel(weight.bias, c, exists), per_channel(tail.slope, c, exists)
    affine, padding = unrounding(out), x_zero.to(x_type)

    # The sums of the windows that hold one row so far, and two.
    zeros = tl.full(mask.shape, 0, tl.int32)
    one, two = zeros, zeros
    row = y * window.stride[0] - window.padding[0]
    while y < stop:
        inside = mask & (row >= 0) & (row < source[0])
        words = side_by_side(
            _load_tap(x, (n, c, row, left), inside, source[1], padding),
            _load_tap(x, (n, c, row, left + window.dilation[1]), inside, source[1], padding),
            _load_tap(x, (n, c, row, left + 2 * window.dilation[1]), inside, source[1], padding),
        )
        sums = dot(words, x_type, lower, w_type, two)
        two = dot(words, x_type, middle, w_type, one)
        one = dot(words, x_type, upper, w_type, start)
        if is_asymmetric:
            # Such weights are rare, and holding their zero points would take 16 registers.
            excess = dot(words, x_type, zeros + 0x010101, tl.int8, zeros)
            excess *= per_channel(weight.zero_point, c, exists, tl.int32)
            sums, two, one = sums - excess, two - excess, one - excess
        if row == y * window.stride[0] + (2 - window.padding[0]):
            values = tl.fma(sums.to(tl.float32), scale, bias)
            values = apply_tail(values, slope, tail, (n, c, y, column), mask)
            store_row(out.view, y, places, quantize_roughly(values, out, affine, fills_type), mask)
            y += 1
        row += 1


def depthwise(
    operands: tuple[Input, Weight, Output, Tail], multiplier: int, window: Window, fills_type: bool
) -> None:
    """Output channel `c` filters input channel `c // multiplier`."""
    x: Tensor = operands[0].view.data
    out, source = operands[2].view.data, tuple(x.shape[2:])
    slides = tuple(window.size) == (3, 3) and window.dilation[0] == 1 and window.stride[0] <= 2
    if slides and multiplier == 1 and has_channel_runs(x, out):
        bands, tile, extent = tile_bands(out, in_runs=True)
        sizes = bands, source, window, fills_type
        launch_tuned(_three_by_three_kernel, extent, tile, out, *operands, *sizes)
    else:
        image, tile, extent = tile_image(out, 4096, 64)
        launch_tuned(
            _depthwise_kernel, extent, tile, out, *operands, image, source, multiplier, window
        )
