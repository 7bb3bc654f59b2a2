"""Tiles an [N, C, H, W] result into blocks of pixels by channels, laid out in its memory order."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qops.triton import tiles
from qops.triton.tiles import Extent, Tile
from qops.triton.views import Factors, constant, corner, unravel, with_unit


class Image(NamedTuple):
    """The shape and the layout of a tiled result. `pixels` is N·H·W."""

    pixels: int
    height: int
    width: Factors
    channels: Factors
    channels_last: tl.constexpr


def is_channels_last(image: Tensor) -> bool:
    return image.shape[1] > 1 and (image.shape[3] == 1 or image.stride(1) < image.stride(3))


def tile_image(out: Tensor, elements: int, most_channels: int) -> tuple[Image, Tile, Extent]:
    """The kernel argument that describes `out`, the tile, and the extent that tiles must cover.

    A tile holds up to `elements`. If `out` is channels-last, it spans at most `most_channels`.
    """
    (n, c, h, w), channels_last = out.shape, is_channels_last(out)
    tile = tiles.image(c, elements, most_channels, channels_last)
    image = Image(n * h * w, h, with_unit(w), with_unit(c), constant(channels_last))
    return image, tile, Extent(1, image.pixels, c)


@triton.jit
def locate(
    number: tl.tensor, image: Image, tile: tl.constexpr, merged: tl.constexpr = 1
) -> tl.tuple:
    """The n, c, y and x of tile `number`, the mask of its elements, and that of its channels.

    With `merged`, `image` is that many times narrower than the image that was tiled, and the tile
    covers that many times fewer pixels.
    """
    width, channels = image.width[0] * image.width[1], image.channels[0] * image.channels[1]
    first_pixel, first_channel = corner(number, channels, tile)
    pixel = first_pixel // merged + tl.arange(0, tile.rows // merged)
    c = first_channel + tl.arange(0, tile.columns)
    if image.channels_last:
        pixel, c = pixel[:, None], c[None, :]
    else:
        pixel, c = pixel[None, :], c[:, None]
    n, y, x = unravel(pixel, image.height, width)
    return n, c, y, x, (pixel < image.pixels) & (c < channels), c < channels
