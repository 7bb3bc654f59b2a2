"""Depthwise convolution, without tensor cores: a general kernel and a faster one for 3×3."""

import triton
import triton.language as tl
from torch import Tensor

from qops.spec.kernels import Window
from qops.triton import tiles
from qops.triton.bands import has_channel_runs
from qops.triton.codes import Input, Output, Weight, per_channel, scalar
from qops.triton.epilogue import EpilogueArgs, channel_factors, finish_sums
from qops.triton.images import Image, locate, tile_image
from qops.triton.packed import dot, side_by_side
from qops.triton.products import any_of, weight_zero_points
from qops.triton.tiles import Extent
from qops.triton.tuning import launch_tuned
from qops.triton.views import View, address, corner, divide, load, offsets, program, with_pitch


@triton.jit
def _sum_window(
    x: Input,
    weight: Weight,
    index: tl.tuple,
    masks: tl.tuple,
    source: tl.tuple,
    multiplier: tl.constexpr,
    window: tl.constexpr,
    scattered: tl.constexpr,
) -> tl.tensor:
    """The int32 sums of the windows of the outputs at `index`, with both zero points subtracted.

    `masks` holds the mask of the outputs and that of their channels. `source` is the input's height
    and width.
    """
    n, c, y, column = index
    mask, exists = masks
    top = y * window.stride[0] - window.padding[0]
    left = column * window.stride[1] - window.padding[1]
    origin = x.view.data + offsets(x.view, n, c // multiplier, top, left)
    filters = weight.view.data + offsets(weight.view, c, 0, 0, 0)
    x_zero = scalar(x.zero_point).to(tl.int32)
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
            codes = load(origin + offsets(x.view, 0, 0, dy, dx), mask & inside, x_zero, scattered)
            weights = tl.load(filters + offsets(weight.view, 0, 0, i, j), exists)
            weights = weights.to(tl.int32) - w_zero
            weight_sums += weights
            sums += codes.to(tl.int32) * weights
    return sums - x_zero * weight_sums


@triton.jit
def _depthwise_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    epilogue_args: EpilogueArgs,
    image: Image,
    source: tl.tuple,
    filters: tl.tensor,
    multiplier: tl.constexpr,
    window: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Convolves `x` [N, C, H, W] with `weight` [C·multiplier, 1, kH, kW], one tap at a time.

    Output channel `c` filters input channel `c // multiplier`. `source` is (H, W).
    """
    n, c, y, column, mask, _ = locate(program(x.view, out.view), image, tile)
    index, exists = (n, c, y, column), c < filters
    planar: tl.constexpr = not image.channels_last
    sums = _sum_window(x, weight, index, (mask, exists), source, multiplier, window, planar)
    factors = channel_factors(x, weight, epilogue_args, out, c, exists)
    finish_sums(sums, factors, epilogue_args, out, index, mask)


@triton.jit
def _filter_row(view: View, c: tl.tensor, exists: tl.tensor, i: tl.constexpr) -> tl.tensor:
    """Row `i` of each 3×3 filter, packed into the low three bytes of an int32."""
    word = 0
    for j in tl.static_range(3):
        code = tl.load(address(view, (c, 0, i, j)), exists).to(tl.uint8, bitcast=True)
        word += code.to(tl.int32) * (1 << 8 * j)
    return word


@triton.jit
def _load_taps(
    x: Input,
    place: tl.tuple,
    mask: tl.tensor,
    source: tl.tuple,
    pairs: tl.constexpr,
    window: tl.constexpr,
) -> tl.tensor:
    """For each channel, three horizontal taps from `place` on, packed into an int32.

    With `pairs` it holds four taps, which cover two neighbouring windows.
    """
    origin, row, left, shift = place
    padding = scalar(x.zero_point).to(tl.int32).to(x.view.data.dtype.element_ty)
    taps: tl.tuple = ()
    for j in tl.static_range(4 if pairs else 3):
        dx = shift + j * window.dilation[1]
        inside = mask & (left + dx >= 0) & (left + dx < source[1])
        inside &= (row >= 0) & (row < source[0])
        places = origin + offsets(x.view, 0, 0, row, 0) + offsets(x.view, 0, 0, 0, dx)
        taps += (tl.load(places, inside, padding),)
    return side_by_side(taps[0], taps[1], taps[2], taps[3 if pairs else 2])


@triton.jit
def _three_by_three_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    epilogue_args: EpilogueArgs,
    batch: tl.tensor,
    source: tl.tuple,
    target: tl.tuple,
    channels: tl.constexpr,
    count: tl.constexpr,
    window: tl.constexpr,
    run: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """3×3 depthwise convolution of channels-last `x` [N, C, *source] into `out` [N, C, *target].

    A thread computes four channels for `tile.rows` rows of `run` pixels. It issues all of its loads
    first, and then multiplies each row of three taps with one `dp4a` instruction. `count` is the
    number of filters.
    """
    x_type: tl.constexpr = x.view.data.dtype.element_ty
    w_type: tl.constexpr = weight.view.data.dtype.element_ty
    runs = tl.cdiv(target[1], run)
    number, block = divide(program(x.view, out.view), (channels + tile.depth - 1) // tile.depth)
    top, first = corner(number, tl.cast(runs, number.dtype) * batch, tile)
    n, across = divide(first + tl.arange(0, tile.columns)[:, None], runs)
    c = block * tile.depth + tl.arange(0, tile.depth)[None, :]
    exists, across = c < count, across * run
    mask = (c < channels) & (n < batch)
    factors = channel_factors(x, weight, epilogue_args, out, c, exists)
    if any_of(weight_zero_points(weight, c, exists, 0)):
        # Weights with zero points take the general path. They are rare, and a code minus its zero
        # point does not fit the bytes that `dp4a` multiplies.
        for result in range(tile.rows * run):
            index = (n, c, top + result // run, across + result % run)
            inside = mask & (index[2] < target[0]) & (index[3] < target[1])
            sums = _sum_window(x, weight, index, (inside, exists), source, 1, window, False)
            finish_sums(sums, factors, epilogue_args, out, index, inside)
        return

    # With a stride and a dilation of 1, four taps in one int32 serve two neighbouring windows.
    pairs: tl.constexpr = window.stride[1] == 1 and window.dilation[1] == 1
    step: tl.constexpr = 2 if pairs else 1
    left = across * window.stride[1] - window.padding[1]
    origin = address(x.view, (n, c, 0, left))
    rows: tl.constexpr = tile.rows
    words: tl.tuple = ()
    for i in tl.static_range((rows - 1) * window.stride[0] + 3):
        row = top * window.stride[0] + (i - window.padding[0])
        for j in tl.static_range(0, run, step):
            place = (origin, row, left, j * window.stride[1])
            words += (_load_taps(x, place, mask, source, pairs, window),)

    filters = [_filter_row(weight.view, c, exists, i) for i in (0, 1, 2)]
    # Each sum starts at minus the input's zero point times the sum of the filter.
    start = tl.full(c.shape, 0, tl.int32)
    for i in tl.static_range(3):
        start = dot(filters[i], w_type, tl.full(c.shape, 0x010101, tl.int32), tl.int8, start)
    start *= -scalar(x.zero_point).to(tl.int32)
    for y in tl.static_range(rows):
        for j in tl.static_range(run):
            total = start
            for i in tl.static_range(3):
                taps = words[((y * window.stride[0] + i) * run + j) // step]
                total = dot(taps, x_type, filters[i] << 8 * (j % step), w_type, total)
            stored = mask & (across + j < target[1]) & (top + y < target[0])
            finish_sums(total, factors, epilogue_args, out, (n, c, top + y, across + j), stored)


def depthwise(
    operands: tuple[Input, Weight, Output, EpilogueArgs], multiplier: int, window: Window
) -> None:
    """Launches a depthwise convolution with `multiplier` output channels per input channel.

    The images may have more channels than there are filters. Those are padding, which lets whole
    words be loaded and stored.
    """
    count = len(operands[1].view.data)
    x: Tensor = operands[0].view.data
    out, source = operands[2].view.data, tuple(x.shape[2:])
    slides = tuple(window.size) == (3, 3) and window.dilation[0] == 1 and window.stride[0] <= 2
    if slides and multiplier == 1 and has_channel_runs(x, out):
        n, channels, height, width = out.shape
        run = 4 if window.stride[1] == window.dilation[1] == 1 else 2
        length = n * -(-width // run)
        tile = tiles.depthwise(height, length, channels, window.stride[0])
        extent = Extent(-(-channels // tile.depth), height, length)
        image_in, weight, result, epilogue_args = operands
        image_in = image_in._replace(view=with_pitch(image_in.view))
        result = result._replace(view=with_pitch(result.view))
        arguments = (
            weight,
            result,
            epilogue_args,
            n,
            source,
            (height, width),
            channels,
            count,
            window,
            run,
        )
        launch_tuned(_three_by_three_kernel, extent, tile, out, image_in, *arguments)
    else:
        image, tile, extent = tile_image(out, 4096, 64)
        launch_tuned(
            _depthwise_kernel,
            extent,
            tile,
            out,
            *operands,
            image,
            source,
            count,
            multiplier,
            window,
        )
