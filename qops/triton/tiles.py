"""Tile choice: pure functions of shapes, so that no call autotunes."""

import functools
from dataclasses import dataclass

# An H100 has 132 multiprocessors and an A100 108.
_PROGRAMS_TO_FILL_A_GPU = 128

_cached = functools.lru_cache(maxsize=4096)


@dataclass(frozen=True)
class Tile:
    """One program's share of the result, and how much of a sum it takes in one step."""

    rows: int
    columns: int
    depth: int = 1
    warps: int = 4
    stages: int = 1

    def programs(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)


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
def streaming(columns: int, elements: int, widest: int = 256) -> Tile:
    """About `elements` results in rows that follow the result's memory order."""
    width = _dividing(columns, 16, min(widest, elements))
    return Tile(elements // width, width)


@_cached
def transposing(rows: int, columns: int) -> Tile:
    """Runs of whole sectors along both axes, or more of one where the other is short."""
    width = _dividing(columns, 16, max(64, 4096 // _covering(rows, 1, 64)))
    return Tile(min(4096 // width, 1024), width)


@_cached
def shuffling(channels: int, factor: int, channels_last: bool) -> Tile:
    """Small-image pixels by large-image channels, each of which stands for `factor`² elements."""
    width = _dividing(channels, 16, max(16, 256 // factor**2)) if channels_last else 1
    return Tile(8192 // (width * factor**2), width)


@_cached
def small_nk(n: int, k: int) -> Tile:
    """Enough rows for each thread to pay off its copy of the weights. The depth is in words."""
    return Tile(1024, _covering(n, 1, 8), _covering(-(-k // 4), 1, 4))


@_cached
def one_column(m: int, k: int) -> Tile:
    """Batches by rows of `x`. The depth is in words."""
    depth = _dividing(-(-k // 4), 4, 128)
    rows = _covering(m, 1, min(512, 2048 // depth))
    return Tile(min(512, 2048 // depth) // rows, rows, depth)


@_cached
def tensor_core(batches: int, m: int, n: int, run: int, k: int, gathers: bool) -> Tile:
    """A tile of `batches` products [m, k] × [k, n], where k is made of contiguous `run`s.

    A kernel that `gathers` loads an operand byte by byte, which takes a register for each.
    """
    rows, columns = _covering(m, 16, 128), max(16, _dividing(n, 32, 128))
    while batches * Tile(rows, columns).programs(m, n) < _PROGRAMS_TO_FILL_A_GPU:
        if columns > 64 or (columns > 32 and rows <= 64):
            columns //= 2
        elif rows > 64:
            rows //= 2
        else:
            break
    depth = 32 if gathers else max(32, _dividing(run, 32, 128))
    warps = 8 if rows * columns > 128 * 64 else 4
    return Tile(rows, columns, depth, warps, min(3 if depth > 64 else 4, -(-k // depth)))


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
