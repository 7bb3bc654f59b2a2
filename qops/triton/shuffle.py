"""Pixel shuffle and unshuffle, between a "deep" [N, C·r², H, W] and a "large" [N, C, H·r, W·r]."""

import triton
import triton.language as tl

from qops.spec.values import QTensor
from qops.triton import tiles
from qops.triton.bands import Bands, load_row, locate_band, store_row, tile_bands
from qops.triton.codes import Input, Output, input_of, keeps_codes, output_of, requantize
from qops.triton.images import is_channels_last
from qops.triton.tiles import Extent
from qops.triton.tuning import launch_tuned
from qops.triton.views import address, corner, divide, offsets, program, unravel, with_unit


@triton.jit
def _transpose_kernel(
    x: Input,
    out: Output,
    pixels: tl.tensor,
    height: tl.tensor,
    width_factors: tl.tuple,
    channels: tl.constexpr,
    r: tl.constexpr,
    unshuffle: tl.constexpr,
    keep: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Shuffles or unshuffles by a power of two `r`, by transposing tiles.

    Channel (c, i, j) of the deep pixel (y, x) is element (c, y·r + i, x·r + j) of the large image.
    A tile is [pixel, (c, i, j)] in the one and [(pixel, j), (i, c)] in the other, so that both
    loads and stores are contiguous. `pixels`, `height` and the width are the deep image's, and
    `channels` is C.
    """
    width = width_factors[0] * width_factors[1]
    first_pixel, first_channel = corner(program(x.view, out.view), channels, tile)

    pixel = first_pixel + tl.arange(0, tile.rows)[:, None]
    channel = first_channel * (r * r) + tl.arange(0, tile.columns * r * r)[None, :]
    n, y, column = unravel(pixel, height, width)
    deep = (n, channel, y, column)
    deep_mask = (pixel < pixels) & (channel < channels * r * r)

    pixel_j = first_pixel * r + tl.arange(0, tile.rows * r)[:, None]
    i_c = tl.arange(0, r * tile.columns)[None, :]
    c = first_channel + i_c % tile.columns
    n, y, column = unravel(pixel_j, height, width * r)
    large = (n, c, y * r + i_c // tile.columns, column)
    large_mask = (pixel_j < tl.cast(pixels, pixel.dtype) * r) & (c < channels)

    if unshuffle:
        codes = tl.load(address(x.view, large), large_mask).reshape(tile.rows, r, r, tile.columns)
        codes = codes.permute(0, 3, 2, 1).reshape(tile.rows, tile.columns * r * r)
        tl.store(address(out.view, deep), requantize(codes, x, out, keep), deep_mask)
    else:
        codes = tl.load(address(x.view, deep), deep_mask).reshape(tile.rows, tile.columns, r, r)
        codes = codes.permute(0, 3, 2, 1).reshape(tile.rows * r, r * tile.columns)
        tl.store(address(out.view, large), requantize(codes, x, out, keep), large_mask)


@triton.jit
def _gather_kernel(
    x: Input,
    out: Output,
    bands: Bands,
    r: tl.constexpr,
    unshuffle: tl.constexpr,
    keep: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Shuffles or unshuffles by any factor `r`, loading each output element separately.

    A program moves down a band of the result, and reuses the same offsets for every row.
    """
    y, stop, n, c, column, mask, places = locate_band(
        program(x.view, out.view), out.view, bands, tile
    )
    if unshuffle:
        plane, phase = divide(c, r * r)
        i, j = divide(phase, r)
        sources = offsets(x.view, n, plane, i, column * r + j)
    else:
        pixel, j = divide(column, r)
        sources = offsets(x.view, n, c * (r * r) + j, 0, pixel)
    while y < stop:
        if unshuffle:
            start = offsets(x.view, 0, 0, y * r, 0)
        else:
            start = offsets(x.view, 0, y % r * r, y // r, 0)
        codes = load_row(x.view.data + start, sources, mask, bands)
        store_row(out.view, y, places, requantize(codes, x, out, keep), mask)
        y += 1


def _move(x: QTensor, factor: int, out: QTensor, unshuffle: bool) -> None:
    operands, flags = (input_of(x), output_of(out)), (factor, unshuffle, keeps_codes(x, out))
    large = (x if unshuffle else out).data
    # For pixels such as RGB, which are not whole words, transposing would load and store single
    # bytes.
    has_odd_pixels = is_channels_last(large) and large.shape[1] % 4 != 0
    if factor not in (1, 2, 4, 8) or has_odd_pixels:
        bands, tile, extent = tile_bands(out.data, in_runs=False)
        launch_tuned(_gather_kernel, extent, tile, out.data, *operands, bands, *flags)
        return
    n, deep_channels, height, width = (out if unshuffle else x).data.shape
    pixels, channels = n * height * width, deep_channels // factor**2
    tile = tiles.shuffling(channels, factor, is_channels_last(x.data) or is_channels_last(out.data))
    sizes = pixels, height, with_unit(width), channels
    extent = Extent(1, pixels, channels)
    launch_tuned(_transpose_kernel, extent, tile, out.data, *operands, *sizes, *flags)


def pixel_shuffle(x: QTensor, factor: int, out: QTensor) -> None:
    _move(x, factor, out, unshuffle=False)


def pixel_unshuffle(x: QTensor, factor: int, out: QTensor) -> None:
    _move(x, factor, out, unshuffle=True)
