"""Tiles of an [N, C, H, W] result whose columns follow its memory order."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qops.triton import tiles
from qops.triton.tiles import Tile
from qops.triton.views import divide, with_unit

_YES, _NO = tl.constexpr(True), tl.constexpr(False)


class Image(NamedTuple):
    """Rows are (N, H, W) and columns C in channels-last, and otherwise (N, C, H) and W."""

    channels_last: tl.constexpr
    rows: int
    middle: int
    inner: int
    columns: tuple[int, tl.constexpr]


def is_channels_last(image: Tensor) -> bool:
    return image.shape[1] > 1 and (image.shape[3] == 1 or image.stride(1) < image.stride(3))


def tile_image(out: Tensor, elements: int, widest: int = 256) -> tuple[Image, Tile, int]:
    """How to walk `out`, the tile, and the number of programs."""
    n, c, h, w = out.shape
    order, middle, inner, columns = (_YES, h, w, c) if is_channels_last(out) else (_NO, c, h, w)
    rows, tile = n * middle * inner, tiles.streaming(columns, elements, widest)
    return Image(order, rows, middle, inner, with_unit(columns)), tile, tile.programs(rows, columns)


@triton.jit
def corner(number: tl.tensor, columns: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    """The first row and column of tile `number`."""
    row, column = divide(number, (columns + (tile.columns - 1)) // tile.columns)
    return row * tile.rows, column * tile.columns


@triton.jit
def locate(number: tl.tensor, image: Image, tile: tl.constexpr) -> tl.tuple:
    """Tile `number` as n, c, y and x, the mask of its elements, and that of its channels."""
    columns = image.columns[0] * image.columns[1]
    first_row, first_column = corner(number, columns, tile)
    row = first_row + tl.arange(0, tile.rows)[:, None]
    column = first_column + tl.arange(0, tile.columns)[None, :]
    rest, inner = divide(row, image.inner)
    n, middle = divide(rest, image.middle)
    if image.channels_last:
        c, y, x, has_channel = column, middle, inner, column < columns
    else:
        c, y, x, has_channel = middle, inner, column, row < image.rows
    return n, c, y, x, (row < image.rows) & (column < columns), has_channel
