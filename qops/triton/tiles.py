"""Tile choice: pure functions of shapes, so that no call autotunes."""

import functools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

# An H100 has 132 multiprocessors and an A100 108.
_PROGRAMS_TO_FILL_A_GPU = 128

# The shared memory that a product's stages may take.
_PIPELINE_BYTES = {80: 144 * 1024, 90: 192 * 1024}

# How a product's operand lies: in aligned runs of four bytes or more along the sum, in other runs
# along either axis, or in none.
Loads = Literal["words", "bytes", "scattered"]

_cached = functools.lru_cache(maxsize=4096)


@dataclass(frozen=True)
class Tile:
    """One program's share of the result, and how much of a sum it takes in one step."""

    rows: int
    columns: int
    depth: int = 1
    warps: int = 4
    stages: int = 1
    unrolled: int = 1
    x_loads: Loads = "words"
    weight_loads: Loads = "words"

    def programs(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}-w{self.warps}-s{self.stages}"


class Extent(NamedTuple):
    """What a launch covers with tiles. `terms` is the length of a sum taken on tensor cores."""

    batches: int
    rows: int
    columns: int
    terms: int = 0


def _covering(size: int, low: int, high: int) -> int:
    """The first power of two that holds `size`, kept within `low..high`."""
    return max(low, min(high, 1 << (size - 1).bit_length()))


def _dividing(size: int, low: int, high: int) -> int:
    """The largest power of two up to `high` whose blocks overshoot `size` by at most a quarter."""
    block = _covering(size, 1, high)
    while block > low and -size % block > size / 4:
        block //= 2
    return block


@_cached
def image(channels: int, elements: int, most_channels: int, channels_last: bool) -> Tile:
    """Pixels by channels. Planes share the work of finding a pixel, and need no wide runs."""
    width = _dividing(channels, 16, most_channels) if channels_last else _dividing(channels, 4, 16)
    return Tile(min(elements // width, elements // 4), width)


@_cached
def band(height: int, length: int, channels: int) -> Tile:
    """Rows by a piece of a row, as many `channels` deep as fit.

    Tall bands pay off their start, but wait for each row, so others must run beside them.
    """
    depth = _dividing(channels, 16, 128)
    tile, blocks = Tile(_covering(height, 4, 32), 2048 // depth, depth), -(-channels // depth)
    while tile.rows > 4 and blocks * tile.programs(height, length) < 4 * _PROGRAMS_TO_FILL_A_GPU:
        tile = replace(tile, rows=tile.rows // 2)
    return tile


@_cached
def pointwise(planes: int, rows: int, columns: int, transposes: bool) -> Tile:
    """Rows by columns, as many planes deep as fit. A transposition needs runs along both."""
    run = 64 if transposes else 16
    width = _dividing(columns, 16, 4096 // _covering(rows, 1, run))
    height = _covering(rows, 1, min(1024, 4096 // width))
    return Tile(height, width, _covering(planes, 1, min(256, 4096 // (height * width))))


@_cached
def shuffling(channels: int, factor: int, channels_last: bool) -> Tile:
    """Small-image pixels by large-image channels, each of which stands for `factor`² elements."""
    width = _dividing(channels, 16, max(16, 256 // factor**2)) if channels_last else 1
    return Tile(8192 // (width * factor**2), width)


@_cached
def small_nk(n: int, words: int) -> Tile:
    """Enough rows for each thread to pay off its copy of the weights. The depth is in words."""
    return Tile(1024 if words <= 4 else 512, _covering(n, 1, 8), _covering(words, 1, 16))


@_cached
def one_column(m: int, words: int) -> Tile:
    """Batches by rows of `x`. The depth is in words."""
    depth = _dividing(words, 4, 128)
    rows = _covering(m, 1, min(512, 2048 // depth))
    return Tile(min(512, 2048 // depth) // rows, rows, depth)


@_cached
def tensor_core(
    architecture: int,
    batches: int,
    m: int,
    n: int,
    run: int,
    k: int,
    x_loads: Loads,
    weight_loads: Loads,
    itemsize: int = 1,
) -> Tile:
    """A tile of `batches` products [m, k] × [k, n], where k is made of contiguous `run`s.

    Triton waits for each int8 product, so tiles leave room for a second program to overlap it.
    """
    # Loading single bytes takes a register for each.
    rows = _covering(m, 16, 64 if x_loads == "bytes" else 128)
    # Except on Hopper, both operands pass through registers, and the widest tile spills.
    widest = 128 if architecture == 90 and x_loads == weight_loads == "words" else 64
    if itemsize == 4:
        # Each float32 operand is split in two.
        rows, widest = min(rows, 64), 64
    columns = max(16, _dividing(n, 32, widest))
    while batches * Tile(rows, columns).programs(m, n) < _PROGRAMS_TO_FILL_A_GPU:
        if columns > 64 or (columns > 32 and rows <= 64):
            columns //= 2
        elif rows > 64:
            rows //= 2
        else:
            break
    deepest = 128 if rows + columns <= 128 and weight_loads == "words" else 64
    depth = max(32, _dividing(run, 32, deepest)) if x_loads == "words" else 32
    if itemsize > 1:
        depth = max(64, depth) // itemsize
    steps = -(-k // depth)
    # Unrolled, a stem's taps are constants.
    unrolled = steps if x_loads == "scattered" and steps <= (5 if architecture == 90 else 3) else 1
    return Tile(rows, columns, depth, 4, min(4, steps), unrolled, x_loads, weight_loads)


@_cached
def averaging(outputs: int, channels: int, window: int, channels_last: bool) -> Tile:
    """Output pixels by channels, with a window deep enough to keep every thread busy."""
    if channels_last:
        columns = _dividing(channels, 16, 16 if window > 1024 else 64)
        depth = _covering(window, 1, 4096 // columns)
    else:
        depth = _covering(window, 1, 4096)
        columns = _covering(channels, 1, min(16, 4096 // depth))
    return Tile(_covering(outputs, 1, min(128, 4096 // (columns * depth))), columns, depth)


@_cached
def alternatives(architecture: int, tile: Tile, multiplies: bool, itemsize: int) -> dict[str, Tile]:
    """By name, the tiles that may stand in for the heuristic's `tile`, which comes first."""
    found = [tile]
    if not multiplies:
        rows = tile.rows, max(1, tile.rows // 2), tile.rows * 2
        found += [replace(tile, rows=r, warps=warps) for r in rows for warps in (4, 8)]
    elif tile.x_loads != "words" or tile.weight_loads != "words":
        found += [replace(tile, rows=max(16, tile.rows // 2)), replace(tile, warps=8)]
    else:
        room = _PIPELINE_BYTES.get(architecture, 64 * 1024)
        for taller, wider in ((0.5, 1), (1, 0.5), (1, 1), (2, 1), (1, 2)):
            height, width = max(16, int(tile.rows * taller)), max(16, int(tile.columns * wider))
            warps = 8 if height * width > 128 * 64 else 4
            for depth in (tile.depth, tile.depth * 2):
                stages = min(tile.stages, room // ((height + width) * depth * itemsize))
                if stages >= min(2, tile.stages):
                    found.append(Tile(height, width, depth, warps, stages))
    return {each.name: each for each in found}
