"""Any convolution, as an implicit GEMM: im2col happens in the addresses of the loads."""

import triton
import triton.language as tl

from qops.triton.codes import Input, Output, Weight
from qops.triton.conv.pixels import (
    Sizes,
    channel_of,
    locate_results,
    pixel_order,
    store_results,
    write_padding,
)
from qops.triton.epilogue import EpilogueArgs, channel_factors
from qops.triton.products import (
    add_parts,
    any_of,
    multiply,
    multiply_by_each,
    share_of,
    signed,
    signed_zero_point,
    store_part,
    weight_zero_points,
)
from qops.triton.views import View, address, corner, divide, offsets, program, unravel

# A pixel's mask has this many bits for its window's rows, and as many for its columns.
_BITS = tl.constexpr(16)


@triton.jit
def _is_outside(place: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (place < 0) | (place >= size)


@triton.jit
def _outside_bits(
    first: tl.tensor, size: tl.tensor, taps: tl.constexpr, gap: tl.constexpr
) -> tl.tensor:
    """A bit mask of the taps along one axis of a window that fall in the padding."""
    bits = tl.full(first.shape, 0, tl.int32)
    for tap in tl.static_range(taps):
        bits |= _is_outside(first + tap * gap, size).to(tl.int32) << tap
    return bits


@triton.jit
def _add_products(
    sums: tl.tensor,
    x: Input,
    windows: tl.tuple,
    weight: View,
    filters: tl.tuple,
    span: tl.tuple,
    sizes: Sizes,
    layer: tl.constexpr,
    depth: tl.constexpr,
    stages: tl.constexpr,
) -> tl.tensor:
    """The main loop: adds the products of signed codes to `sums`, over the `span` of the K axis.

    K runs over (window row, window column, channel), with the channel fastest. `windows` holds each
    row's n, y and x, their group, and the address from `write_padding`. `filters` holds each
    column's output channel and mask. If `weight` is None, it holds one code for each column
    instead, which stands for every element of that column's filter.
    """
    window: tl.constexpr = layer.window
    terms: tl.constexpr = window.size[0] * window.size[1] * layer.pitch
    n, y, across, group, padding = windows
    top = y * window.stride[0] - window.padding[0]
    left = across * window.stride[1] - window.padding[1]
    # Rows past the end read the last image, so that they need no mask.
    origin = address(x.view, (tl.minimum(n, sizes.batch - 1), group * layer.pitch, top, left))
    has_bits: tl.constexpr = window.size[0] <= _BITS and window.size[1] <= _BITS
    if has_bits:
        bits = _outside_bits(top, sizes.source[0], window.size[0], window.dilation[0])
        bits |= _outside_bits(left, sizes.source[1], window.size[1], window.dilation[1]) << _BITS
    k = tl.arange(0, depth)[None, :]
    for first in tl.range(span[0], span[1], depth, num_stages=stages):
        if layer.pitch % depth == 0:
            tap = first // layer.pitch
            c = first - tap * layer.pitch + k
        else:
            tap, c = (first + k) // layer.pitch, (first + k) % layer.pitch
        i, j = tap // window.size[1], tap % window.size[1]
        dy, dx = i.to(top.dtype) * window.dilation[0], j.to(top.dtype) * window.dilation[1]
        if has_bits:
            outside = bits & (1 << i | 1 << (j + _BITS)) != 0
        else:
            outside = _is_outside(top + dy, sizes.source[0])
            outside |= _is_outside(left + dx, sizes.source[1])
        if terms % depth != 0:
            outside |= first + k >= terms
        places = tl.where(outside, padding + k % 16, origin + offsets(x.view, 0, c, dy, dx))
        codes = signed(tl.load(places))
        if weight is None:
            is_real = (first + k < terms) & (c < layer.inputs)
            sums = multiply_by_each(codes, is_real, filters[0], sums)
        else:
            mask = filters[1] if terms % depth == 0 else filters[1] & (first + k < terms)
            weights = tl.load(address(weight, (filters[0], c, i, j)), mask, other=0)
            sums = multiply(codes, weights, sums)
    return sums


@triton.jit
def sum_windows(
    x: Input,
    windows: tl.tuple,
    weight: Weight,
    filters: tl.tuple,
    span: tl.tuple,
    sizes: Sizes,
    layer: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """A tile of sums over `span`, corrected for the weights' zero points.

    The caller must still subtract the input's zero point times the sum of each filter's signed
    codes.
    """
    channel, exists = filters
    sums = tl.full((tile.rows, tile.columns), 0, tl.int32)
    if not layer.weight_is_centred:
        zero_points = weight_zero_points(weight, channel, exists, layer.weight_middle)
        if any_of(zero_points):
            each = (zero_points,)
            sums = -_add_products(sums, x, windows, None, each, span, sizes, layer, 32, 1)
            # Only the first part of a split sum adds this constant term.
            count = tl.where(span[0] == 0, layer.products, 0)
            sums += (count * signed_zero_point(x) * zero_points)[None, :]
    columns = (channel[:, None], exists[:, None])
    return _add_products(
        sums, x, windows, weight.view, columns, span, sizes, layer, tile.depth, tile.stages
    )


@triton.jit
def implicit_gemm_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    epilogue_args: EpilogueArgs,
    slots: tl.tensor,
    sizes: Sizes,
    layer: tl.constexpr,
    weight_sums: tl.tensor,
    parts: tl.tensor,
    phase: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Convolves channels-last `x` [N, groups·pitch, H, W] with `weight` [O, pitch, kH, kW].

    The GEMM's rows are the output pixels of all images, its columns are the output channels of one
    group, and K is kH·kW·pitch. `weight_sums` holds the sum of each filter's codes, or is None if
    the input's signed zero point is 0. `slots` is the scratch of `write_padding`. See
    `products.phases` for `parts` and `phase`.
    """
    number, first, end = share_of(program(x.view, out.view), sizes.terms, phase, tile)
    number, group = divide(number, layer.groups)
    first_pixel, first_column = corner(number, layer.outputs, tile)
    column = first_column + tl.arange(0, tile.columns)
    channel, exists = channel_of(group, column, layer), column < layer.outputs
    if phase == "rest":
        sums = add_parts(parts, tile)
    else:
        pixel = first_pixel + tl.arange(0, tile.rows)[:, None]
        n, y, across = unravel(pixel, sizes.target[0], sizes.target[1])
        windows = (n, y, across, group, write_padding(x, slots))
        sums = sum_windows(x, windows, weight, (channel, exists), (first, end), sizes, layer, tile)
    if phase == "part":
        store_part(parts, sums, tile)
    else:
        channel, exists = channel[None, :], exists[None, :]
        if weight_sums is not None:
            totals = tl.load(weight_sums + channel, exists) - layer.products * layer.weight_middle
            sums -= signed_zero_point(x) * totals
        places = locate_results(
            first_pixel,
            pixel_order(tile.rows, layer),
            sizes.target,
            group,
            first_column,
            sizes,
            layer,
            tile,
        )
        factors = channel_factors(x, weight, epilogue_args, out, channel, exists)
        store_results(sums, factors, epilogue_args, out, places, 0, layer)
