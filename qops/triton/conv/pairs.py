"""3×3 convolution by programs that keep their weights in shared memory and move down the image.

Each row of the matrix product is a pair of horizontally adjacent output pixels. Four loaded input
pixels serve both windows of a pair, in all three output rows that read them. So each input code is
loaded twice, where an implicit GEMM loads it nine times.
"""

import triton
import triton.language as tl

from qops.triton.codes import Input, Output, Weight
from qops.triton.conv.implicit_gemm import sum_windows
from qops.triton.conv.pixels import (
    Sizes,
    channel_of,
    locate_results,
    pixel_order,
    store_results,
    write_padding,
)
from qops.triton.epilogue import EpilogueArgs, channel_factors
from qops.triton.products import any_of, multiply, signed, signed_zero_point, weight_zero_points
from qops.triton.views import View, address, corner, divide, offsets, program


@triton.jit
def _load_filter_row(
    view: View, channel: tl.tensor, c: tl.tensor, mask: tl.tensor, i: tl.constexpr
) -> tl.tuple:
    return [tl.load(address(view, (channel, c, i, j)), mask, other=0) for j in (0, 1, 2)]


@triton.jit
def _add_row(pixels: tl.tuple, taps: tl.tuple, even: tl.tensor, odd: tl.tensor) -> tl.tuple:
    """Adds one filter row times four adjacent `pixels` to the sums of a pair's two outputs."""
    for j in tl.static_range(3):
        even = multiply(pixels[j], taps[j], even)
        odd = multiply(pixels[j + 1], taps[j], odd)
    return even, odd


@triton.jit
def _filter_order(tile: tl.constexpr) -> tl.tensor:
    """The order in which a tile's filters are loaded.

    In the tensor cores' accumulator, a thread holds two adjacent columns out of every eight. With
    the filters in this order, those columns are consecutive output channels.
    """
    column = tl.arange(0, tile.columns)
    return column // 2 % 4 * (tile.columns // 4) + column // 8 * 2 + column % 2


@triton.jit
def _in_column_order(block: tl.tensor) -> tl.tensor:
    """Undoes `_filter_order`."""
    return (
        block.reshape(block.shape[0], block.shape[1] // 8, 4, 2)
        .permute(0, 2, 1, 3)
        .reshape(block.shape)
    )


@triton.jit
def _merge(even: tl.tensor, odd: tl.tensor, layer: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """Joins the sums of the pairs' even and odd pixels into one [pixel, column] tile.

    For a channels-last result, the rows are ordered so that each sum stays in the thread that will
    store it. `_merged_pixels` says which pixel each row holds.
    """
    both = tl.join(even, odd)
    if layer.channels_last:
        both = both.reshape(tile.rows // 16, 2, 8, tile.columns, 2).permute(4, 1, 0, 2, 3)
    else:
        both = both.permute(0, 2, 1)
    return _in_column_order(both.reshape(2 * tile.rows, tile.columns))


@triton.jit
def _merged_pixels(layer: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """Like `pixel_order`, for the rows of the tile that `_merge` returns."""
    row = pixel_order(2 * tile.rows, layer)
    if layer.channels_last:
        half: tl.constexpr = tile.rows // 2
        row = (row % half // 8 * 16 + row // half % 2 * 8 + row % 8) * 2 + row // tile.rows
    return row


@triton.jit
def _sum_filters(filters: tl.tuple, tile: tl.constexpr) -> tl.tensor:
    """Sums each filter as a product with ones, since the weights are not in registers."""
    ones = tl.full((tile.rows, tile.depth), 1, tl.int8)
    totals = tl.full((tile.rows, tile.columns), 0, tl.int32)
    for tap in tl.static_range(9):
        totals = multiply(ones, filters[tap // 3][tap % 3], totals)
    return tl.max(totals, 0)[None, :]


@triton.jit(do_not_specialize=["band"])
def pairs_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    epilogue_args: EpilogueArgs,
    slots: tl.tensor,
    sizes: Sizes,
    layer: tl.constexpr,
    band: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Convolves channels-last `x` [N, pitch, H, W] with `weight` [O, pitch, 3, 3].

    The stride, the dilation and the groups are 1, and `tile.depth` covers all input channels. With
    the images side by side, a program takes `tile.rows` pairs of pixels and `tile.columns` output
    channels down `band` rows of the result.
    """
    pairs = (sizes.target[1] + 1) // 2
    number, top = divide(program(x.view, out.view), tl.cdiv(sizes.target[0], band))
    first_pair, first_column = corner(number, layer.outputs, tile)
    top *= band
    rows = tl.minimum(sizes.target[0] - top, band).to(tl.int32)
    padding = write_padding(x, slots)

    column = first_column + _filter_order(tile)[:, None]
    c = tl.arange(0, tile.depth)[None, :]
    channel, mask = channel_of(0, column, layer), (column < layer.outputs) & (c < layer.pitch)
    filters = [_load_filter_row(weight.view, channel, c, mask, i) for i in (0, 1, 2)]
    excess = signed_zero_point(x) * _sum_filters(filters, tile)

    column = first_column + tl.arange(0, tile.columns)[None, :]
    channel, exists = channel_of(0, column, layer), column < layer.outputs
    factors = channel_factors(x, weight, epilogue_args, out, channel, exists)
    walk = (1, 2 * pairs)
    if not layer.weight_is_centred:  # noqa: SIM102  Only the outer test is made when compiling.
        if any_of(weight_zero_points(weight, channel, exists, layer.weight_middle)):
            # Weights with zero points take the implicit GEMM's loop. They are rare, and the main
            # loop has no registers to spare for them.
            for half in range(2 * rows):
                first, y = 2 * first_pair + half % 2 * tile.rows, top + half // 2
                n, across = divide(first + tl.arange(0, tile.rows)[:, None], 2 * pairs)
                windows, span = (n, y + 0 * n, across, 0, padding), (0, sizes.terms)
                each = (channel.reshape(tile.columns), exists.reshape(tile.columns))
                sums = sum_windows(x, windows, weight, each, span, sizes, layer, tile)
                sums -= _in_column_order(excess)
                places = locate_results(
                    first, pixel_order(tile.rows, layer), walk, 0, first_column, sizes, layer, tile
                )
                store_results(sums, factors, epilogue_args, out, places, y, layer)
            return

    within = _merged_pixels(layer, tile)
    results = locate_results(2 * first_pair, within, walk, 0, first_column, sizes, layer, tile)
    n, pair = divide(first_pair + tl.arange(0, tile.rows)[:, None], pairs)
    left = 2 * pair - layer.window.padding[1]
    origin = x.view.data + offsets(x.view, n, c, 0, left)
    has_code = (n < sizes.batch) & (c < layer.pitch)
    # The (even, odd) sums of the two unfinished output rows, which have received one filter row and
    # two filter rows so far.
    zeros = tl.full((tile.rows, tile.columns), 0, tl.int32)
    one, two = (zeros, zeros), (zeros, zeros)
    for step in tl.range(rows + 2, num_stages=tile.stages):
        row = top + step - layer.window.padding[0]
        has_row = (row >= 0) & (row < sizes.source[0])
        pixels: tl.tuple = ()
        for j in tl.static_range(4):
            inside = has_row & (left + j >= 0) & (left + j < sizes.source[1])
            codes = tl.where(inside, origin + offsets(x.view, 0, 0, row, j), padding + c % 16)
            pixels += (signed(tl.load(codes, has_code)),)
        if step >= 2:
            even, odd = _add_row(pixels, filters[2], two[0], two[1])
            merged = _merge(even, odd, layer, tile)
            store_results(merged, factors, epilogue_args, out, results, top + step - 2, layer)
        # The sums must move to other registers anyway, so subtracting the zero point's term is
        # free.
        two = (one[0] - excess, one[1] - excess)
        if (step >= 1) & (step <= rows):
            two = _add_row(pixels, filters[1], two[0], two[1])
        if step < rows:
            one = _add_row(pixels, filters[0], zeros, zeros)
