"""Tiles an [N, C, H, W] result into horizontal bands, for kernels that work row by row.

Row y of all the images, laid end to end, counts as one long row. A program takes a piece of it down
a band of `tile.rows` rows. So it computes its column offsets once, and can carry loaded data from
one row to the next. Where channels can be loaded in contiguous runs, the piece is `tile.columns`
pixels by `tile.depth` channels. Otherwise it is `tile.columns` elements in the result's memory
order, each loaded separately.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qops.triton import tiles
from qops.triton.images import is_channels_last
from qops.triton.tiles import Extent, Tile
from qops.triton.views import Factors, View, constant, corner, divide, offsets, unravel, with_unit


class Bands(NamedTuple):
    """The shape and the layout of a result that is tiled into bands.

    `dense` says that each pixel's channels directly follow the previous pixel's, which the compiler
    cannot infer from the strides. `in_runs` says that channels are loaded in contiguous runs.
    """

    batch: int
    height: int
    width: Factors
    channels: Factors
    channels_last: tl.constexpr
    dense: tl.constexpr
    in_runs: tl.constexpr


def has_channel_runs(x: Tensor, out: Tensor) -> bool:
    """Whether `out` is channels-last, and `x`'s channels can be loaded four or more at a time."""
    return is_channels_last(out) and x.stride(1) == 1 and x.shape[1] % 4 == 0


def tile_bands(out: Tensor, in_runs: bool) -> tuple[Bands, Tile, Extent]:
    """The kernel argument that describes `out`, the tile, and the extent that tiles must cover."""
    n, c, h, w = out.shape
    channels_last = is_channels_last(out)
    flags = channels_last, channels_last and (out.stride(1), out.stride(3)) == (1, c), in_runs
    bands = Bands(n, h, with_unit(w), with_unit(c), *map(constant, flags))
    length, channels = (n * w, c) if in_runs else (n * w * c, 1)
    tile = tiles.band(h, length, channels)
    return bands, tile, Extent(-(-channels // tile.depth), h, length)


@triton.jit
def locate_band(number: tl.tensor, out: View, bands: Bands, tile: tl.constexpr) -> tl.tuple:
    """Locates the band of program `number`.

    Returns its first row, its end row, the n, c and x of its elements, their mask, and their
    offsets in row 0 of `out`.
    """
    width, channels = bands.width[0] * bands.width[1], bands.channels[0] * bands.channels[1]
    pixels = tl.cast(width, number.dtype) * bands.batch
    if bands.in_runs:
        number, block = divide(number, (channels + (tile.depth - 1)) // tile.depth)
        y, first = corner(number, pixels, tile)
        pixel = first + tl.arange(0, tile.columns)[:, None]
        c = block * tile.depth + tl.arange(0, tile.depth)[None, :]
        n, column = divide(pixel, width)
        mask, places = (pixel < pixels) & (c < channels), offsets(out, n, c, 0, column)
    else:
        y, first = corner(number, pixels * channels, tile)
        element = first + tl.arange(0, tile.columns)
        if bands.channels_last:
            n, column, c = unravel(element, width, channels)
        else:
            n, c, column = unravel(element, channels, width)
        mask, places = element < pixels * channels, offsets(out, n, c, 0, column)
        if bands.dense:
            image, within = divide(element, tl.cast(width, number.dtype) * channels)
            places = offsets(out, image, within, 0, 0)
        # Elements past the end fall in the last image, so that loading them needs no mask.
        n = tl.minimum(n, bands.batch - 1)
    return y, tl.minimum(y + tile.rows, bands.height), n, c, column, mask, places


@triton.jit
def has_channel(c: tl.tensor, bands: Bands) -> tl.tensor:
    return c < bands.channels[0] * bands.channels[1]


@triton.jit
def load_row(row: tl.tensor, places: tl.tensor, mask: tl.tensor, bands: Bands) -> tl.tensor:
    """The elements at the offsets `places` from the address `row`."""
    if bands.in_runs:
        data = tl.load(row + places, mask)
    else:
        # The compiler gives a thread one byte of each gather. Four interleaved gathers give it four
        # neighbouring bytes, which it can process as one 32-bit word.
        even, odd = tl.split(places.reshape(places.numel // 4, 2, 2))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        even = tl.join(tl.load(row + first), tl.load(row + third))
        odd = tl.join(tl.load(row + second), tl.load(row + fourth))
        data = tl.join(even, odd).reshape(places.numel)
    return data


@triton.jit
def store_row(view: View, y: tl.tensor, places: tl.tensor, row: tl.tensor, mask: tl.tensor) -> None:
    tl.store(view.data + offsets(view, 0, 0, y, 0) + places, row, mask)
