"""Loads and stores the values of a walk.

A value is a tuple of [pixel, column] tiles: for each image row, one for each block of its `Frame`.
A thread holds a contiguous quarter of a tile's columns, for two pixels. The tensor cores can read
and write that layout, so nothing passes through shared memory between the steps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from qops.triton.packed import prefetch
from qops.triton.views import View, offsets


class Strip(NamedTuple):
    """The pixel columns that a program covers, with the images of the batch laid side by side.

    `n` is each pixel's image, `across` its x and `exists` its mask, all as [pixel, 1].
    """

    n: tl.tensor
    across: tl.tensor
    exists: tl.tensor
    height: tl.tensor


@triton.jit
def in_quarters(width: tl.constexpr) -> tl.tensor:
    """`arange(width)` as [1, column], with a hint that it is contiguous only within each quarter.

    Without the hint, Triton would give a thread more than a quarter of the columns.
    """
    return tl.max_contiguous(tl.multiple_of(tl.arange(0, width), width // 4), width // 4)[None, :]


@triton.jit
def channel_of(column: tl.tensor, step: tl.constexpr) -> tl.tensor:
    """The channel that `column` of the step's frame holds."""
    frame: tl.constexpr = step.frame
    if frame.colours_last:
        phases: tl.constexpr = frame.shuffle * frame.shuffle
        column = column % (frame.channels // phases) * phases + column // (frame.channels // phases)
    return column


@triton.jit
def load_vector(view: View, step: tl.constexpr) -> tl.tuple:
    """Loads per-channel values as one [1, column] float32 tile for each block."""
    tiles: tl.tuple = ()
    for b in tl.static_range(len(step.frame.blocks)):
        tiles += (_load_factors(view, step, b),)
    return tiles


@triton.jit
def _load_factors(view: View, step: tl.constexpr, b: tl.constexpr) -> tl.tensor:
    block: tl.constexpr = step.frame.blocks[b]
    column = in_quarters(block.width)
    element = channel_of(block.first + column, step) // step.size
    places = view.data + offsets(view, 0, element, 0, 0)
    return tl.load(places, column < block.count, other=0).to(tl.float32)


@triton.jit
def columns_of(step: tl.constexpr, b: tl.constexpr) -> tl.tuple:
    """The columns of block `b` as [1, column], and the mask of those that its image holds."""
    block: tl.constexpr = step.frame.blocks[b]
    r: tl.constexpr = step.frame.shuffle
    column = block.first + (
        in_quarters(block.width) if r == 1 else tl.arange(0, block.width)[None, :]
    )
    # The last block covers the padding channels too, so that its accesses stay vectorized.
    is_last: tl.constexpr = b == len(step.frame.blocks) - 1
    end: tl.constexpr = step.size * r * r if is_last else block.first + block.count
    return column, column < end


@triton.jit
def _locate(
    view: View, strip: Strip, y: tl.tensor, step: tl.constexpr, b: tl.constexpr
) -> tl.tuple:
    """The addresses of block `b` in row `y`, and their mask."""
    r: tl.constexpr = step.frame.shuffle
    column, exists = columns_of(step, b)
    if r == 1:
        within = offsets(view, strip.n, column, 0, strip.across)
    elif step.frame.colours_last:
        i, rest = column // (r * step.size), column % (r * step.size)
        if view.units[3] == step.size and view.units[1] == 1 and view.steps[1] == 1:
            # Written like this, the compiler can see that the addresses are contiguous.
            within = offsets(view, strip.n, 0, i, strip.across * r) + rest
        else:
            across = strip.across * r + rest // step.size
            within = offsets(view, strip.n, rest % step.size, i, across)
    else:
        across = strip.across * r + column % r
        within = offsets(view, strip.n, column // (r * r), column // r % r, across)
    # As an int64, the row's offset is not merged with the others, which can then be hoisted out of
    # the loop over rows.
    places = view.data + within + offsets(view, 0, 0, y * r, 0).to(tl.int64)
    return places, strip.exists & exists & (y < strip.height)


@triton.jit
def load_image(
    view: View, strip: Strip, top: tl.tensor, step: tl.constexpr, rows: tl.constexpr
) -> tl.tuple:
    tiles: tl.tuple = ()
    for row in tl.static_range(rows):
        for b in tl.static_range(len(step.frame.blocks)):
            places, mask = _locate(view, strip, top + row, step, b)
            tiles += (tl.load(places, mask),)
    return tiles


@triton.jit
def prefetch_row(
    view: View, strip: Strip, y: tl.tensor, across: tl.tensor, channels: tl.constexpr
) -> None:
    """Prefetches row `y` if the image is channels-last.

    A pixel's channels may straddle two cache lines, so it prefetches two addresses for each.
    """
    if view.units[3] > 1:
        halves = tl.arange(0, 2)[None, :] * (channels // 2)
        places = view.data + offsets(view, tl.where(strip.exists, strip.n, 0), halves, 0, across)
        prefetch(places + offsets(view, 0, 0, y, 0).to(tl.int64))


@triton.jit
def store_image(
    view: View, tiles: tl.tuple, strip: Strip, top: tl.tensor, step: tl.constexpr
) -> None:
    blocks: tl.constexpr = len(step.frame.blocks)
    for i in tl.static_range(len(tiles)):
        places, mask = _locate(view, strip, top + i // blocks, step, i % blocks)
        tl.store(places, tiles[i], mask)
