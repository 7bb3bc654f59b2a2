"""Chooses each kernel's tile by pure functions of the shapes, so that no call has to autotune.

Each function's docstring says what the tile's rows, columns and depth stand for in its kernel.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from qops.spec.walk import Plan, Step
from qops.triton.devices import Gpu

# An H100 has 132 multiprocessors and an A100 108.
_PROGRAMS_TO_FILL_A_GPU = 128

# How a GEMM's operand can be loaded along K: in aligned runs of four or more elements ("words"), or
# one element at a time ("bytes").
Loads = Literal["words", "bytes"]

_SHORTEST_BAND = 4

_cached = functools.lru_cache(maxsize=4096)


@dataclass(frozen=True)
class Tile:
    """A launch configuration: the block of the result that one program computes, and its options.

    Attributes:
        depth: How much of K a GEMM sums in one step. Other kernels use it as a third block size.
        splits: The number of programs that share each sum (split-K).
        in_pairs: Whether a convolution runs `conv/pairs.py`, whose rows are pairs of pixels.
        registers: The limit per thread, for kernels that would spill with the assembler's choice.
        is_frugal: Whether a walk recomputes its addresses in each row. That takes up to a
            quarter more instructions, and frees dozens of registers.
    """

    rows: int
    columns: int
    depth: int = 1
    warps: int = 4
    stages: int = 1
    x_loads: Loads = "words"
    weight_loads: Loads = "words"
    splits: int = 1
    in_pairs: bool = False
    registers: int | None = None
    is_frugal: bool = False

    def programs(self, rows: int, columns: int) -> int:
        """The number of tiles that cover a result of `rows` by `columns`."""
        return -(-rows // self.rows) * -(-columns // self.columns)

    @property
    def name(self) -> str:
        """The name by which tuning tables refer to this tile."""
        kind = (f"-k{self.splits}" if self.splits > 1 else "") + ("-pairs" if self.in_pairs else "")
        return f"{self.rows}x{self.columns}x{self.depth}-w{self.warps}-s{self.stages}{kind}"


class Extent(NamedTuple):
    """The sizes that a launch covers with tiles. `terms` is K, for a product on tensor cores."""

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


def _shortened(tile: Tile, shortest: int, extent: Extent, each: int) -> Tile:
    """Halves `tile.rows`, down to `shortest`, until each multiprocessor has `each` programs."""
    wanted = each * _PROGRAMS_TO_FILL_A_GPU
    while tile.rows > shortest and extent.batches * tile.programs(*extent[1:3]) < wanted:
        tile = replace(tile, rows=tile.rows // 2)
    return tile


@_cached
def image(channels: int, elements: int, most_channels: int, channels_last: bool) -> Tile:
    """Pixels by channels, for `images.py`.

    An NCHW tile takes a few channels only so that they share the pixels' index arithmetic.
    """
    width = _dividing(channels, 16, most_channels) if channels_last else _dividing(channels, 4, 16)
    return Tile(min(elements // width, elements // 4), width)


@_cached
def band(height: int, length: int, channels: int) -> Tile:
    """Rows by a piece of a row by channels, for `bands.py`.

    A tall band amortizes its setup, but stalls on each row's loads. So bands are shortened until
    several programs share each multiprocessor.
    """
    depth = _dividing(channels, 16, 128)
    extent = Extent(-(-channels // depth), height, length)
    return _shortened(Tile(_covering(height, 4, 32), 2048 // depth, depth), 4, extent, 4)


@_cached
def enlarging(gaps: int, runs: int) -> Tile:
    """Gaps between input rows by runs of pixels, one run for each thread, for `enlarge.py`."""
    return _shortened(Tile(16, 128), 2, Extent(1, gaps, runs), 6)


@_cached
def depthwise(height: int, runs: int, channels: int, stride: int) -> Tile:
    """Rows by runs of pixels by channels, with four channels for each thread, for 3×3 depthwise."""
    depth = _dividing(channels, 16, 64)
    extent = Extent(-(-channels // depth), height, runs)
    return _shortened(Tile(8 // stride, 512 // depth, depth), 2, extent, 2)


@_cached
def elementwise(planes: int, rows: int, columns: int, transposes: bool) -> Tile:
    """Rows by columns by planes. A kernel that `transposes` needs long runs along the first two."""
    run = 64 if transposes else 16
    width = _dividing(columns, 16, 4096 // _covering(rows, 1, run))
    height = _covering(rows, 1, min(1024, 4096 // width))
    return Tile(height, width, _covering(planes, 1, min(256, 4096 // (height * width))))


@_cached
def whole_rows(length: int) -> Tile:
    """Rows by columns, for a program that loops along a few rows to reduce each of them."""
    width = _dividing(length, 16, 1024)
    return Tile(2048 // max(width, 16), width)


@_cached
def normalizing(pixels: int, channels: int, channels_last: bool) -> Tile:
    """Pixels by channels, for group norm. A program takes the moments of `depth` such tiles."""
    if channels_last:
        columns = _dividing(channels, 16, 128)
        return Tile(_covering(pixels, 1, 2048 // columns), columns, 8)
    rows = _covering(pixels, 1, 2048)
    return Tile(rows, _covering(channels, 1, min(64, 2048 // rows)), 8)


@_cached
def attending(queries: int, keys: int, head: int, is_wide: bool) -> Tile:
    """Queries by keys, and deep enough for a whole head. 16-bit codes take twice the memory."""
    depth = _covering(head, 32, 256)
    columns = _covering(keys, 32, 64 if depth <= 64 else 32)
    rows = _covering(queries, 16, 64 if depth <= 128 else 32)
    return Tile(rows, columns, depth, stages=1 if is_wide else 2)


@_cached
def shuffling(channels: int, factor: int, channels_last: bool) -> Tile:
    """Pixels of the deep image by channels of the large one. Each pair is `factor`² elements."""
    width = _dividing(channels, 16, max(16, 256 // factor**2)) if channels_last else 1
    return Tile(8192 // (width * factor**2), width)


@_cached
def small_nk(n: int, words: int) -> Tile:
    """Rows by columns by words of K, with enough rows to amortize loading the weight."""
    return Tile(1024 if words <= 4 else 512, _covering(n, 1, 8), _covering(words, 1, 16))


@_cached
def one_column(m: int, words: int) -> Tile:
    """Batches by rows of `x` by words of K."""
    depth = _dividing(words, 4, 128)
    rows = _covering(m, 1, min(512, 2048 // depth))
    return Tile(min(512, 2048 // depth) // rows, rows, depth)


@_cached
def repacking(rows: int, length: int) -> Tile:
    """Rows by columns, with few enough rows that a layer's filters spread over the whole GPU."""
    columns = _covering(length, 4, 2048)
    return Tile(
        _covering(rows // _PROGRAMS_TO_FILL_A_GPU, max(1, 512 // columns), 4096 // columns), columns
    )


def _room(gpu: Gpu) -> int:
    """The shared memory that a product's operands may use. The rest is left for its results."""
    return gpu.shared_bytes * 7 // 8


def _product(gpu: Gpu, extent: Extent, run: int, loads: tuple[Loads, Loads], itemsize: int) -> Tile:
    """The heuristic's tile for a GEMM or a convolution on tensor cores.

    Triton waits for each int8 `tl.dot` to finish, so tiles are small enough for a second program to
    run on the same multiprocessor meanwhile.
    """
    batches, m, n, k = extent
    in_words = loads == ("words", "words")
    # Each load takes registers for its address, however few bytes it brings.
    rows = _covering(m, 16, 64 if loads[0] == "bytes" or run * itemsize % 8 else 128)
    # Except on Hopper, both operands pass through registers, and the widest tile spills.
    widest = 128 if gpu.architecture == 90 and in_words else 64
    if itemsize == 4:
        # For tf32x3, each float32 operand is split in two.
        rows, widest = min(rows, 64), 64
    columns = max(16, _dividing(n, 32, widest))
    while batches * Tile(rows, columns).programs(m, n) < gpu.processors:
        if columns > 64 or (columns > 32 and rows <= 64):
            columns //= 2
        elif rows > 64:
            rows //= 2
        else:
            break
    is_deep = in_words and itemsize == 1 and (rows + columns <= 128 or gpu.architecture == 90)
    # A deep step over short runs would hold too many addresses.
    deepest = 128 if is_deep and run % 16 == 0 else 64
    depth = max(32, _dividing(k, 32, deepest)) if loads[0] == "words" else 32
    if run % 32 == 0 and run % depth and run >= 64:
        depth = math.gcd(run, depth)  # Then each step lies within one run.
    if itemsize > 1:
        depth = max(64, depth) // itemsize
    steps = -(-k // depth)
    stages = min(4 if (rows + columns) * depth <= 128 * 128 else 3, steps)
    # Split-K needs a second launch, which pays only if it saves many steps.
    spare = min(gpu.processors // (batches * Tile(rows, columns).programs(m, n)), steps // 4, 8)
    splits = max(1, spare) if in_words and itemsize == 1 and steps >= 16 else 1
    return Tile(rows, columns, depth, 4, stages, *loads, splits)


@_cached
def tensor_core(
    gpu: Gpu, extent: Extent, run: int, x_loads: Loads, weight_loads: Loads, itemsize: int = 1
) -> tuple[Tile, ...]:
    """The candidate tiles for a product on tensor cores, with the heuristic's choice first.

    The operands are contiguous along K in runs of `run` elements.
    """
    tile = _product(gpu, extent, run, (x_loads, weight_loads), itemsize)
    found = [tile, replace(tile, splits=1), replace(tile, warps=8)]
    if x_loads != "words" or weight_loads != "words":
        found.append(replace(tile, rows=max(16, tile.rows // 2)))
    else:
        other_depth = tile.depth // 2 if tile.depth * itemsize >= 128 else tile.depth * 2
        for taller, wider in ((0.5, 1), (1, 0.5), (1, 1), (2, 1), (1, 2)):
            height, width = max(16, int(tile.rows * taller)), max(16, int(tile.columns * wider))
            warps = 8 if height * width > 128 * 64 else 4
            for depth in (tile.depth, other_depth):
                stages = min(tile.stages, _room(gpu) // ((height + width) * depth * itemsize))
                if stages >= min(2, tile.stages):
                    found.append(Tile(height, width, depth, warps, stages, splits=tile.splits))
    return tuple(dict.fromkeys(found))


def _pairs_at_once(gpu: Gpu, tile: Tile) -> int:
    """How many programs of `conv/pairs.py` fit one multiprocessor's shared memory and registers."""
    weights, row = 9 * tile.columns * tile.depth, 4 * tile.rows * tile.depth
    return min(_room(gpu) // (weights + tile.stages * row), 8 // tile.warps)


@_cached
def with_pairs(
    gpu: Gpu, others: tuple[Tile, ...], pairs: int, height: int, inputs: int, outputs: int
) -> tuple[Tile, ...]:
    """Adds the tiles of `conv/pairs.py`, ahead of `others` where they should win."""
    # Except on Hopper, tensor cores take the weights from registers, which cannot hold them all.
    if gpu.architecture != 90 or not 16 < inputs <= 128:
        return others
    tile = Tile(64, _covering(outputs, 16, 64), _covering(inputs, 32, 128), 4, 3, in_pairs=True)
    tried = tile, replace(tile, stages=2), replace(tile, rows=128, warps=8)
    fitting = tuple(each for each in tried if _pairs_at_once(gpu, each))
    # A program needs a second one beside it to hide its stalls, and enough rows to amortize loading
    # its weights.
    is_large = tile.programs(pairs, outputs) * height >= _SHORTEST_BAND * gpu.processors
    is_full = -pairs % tile.rows <= pairs / 3 and height >= _SHORTEST_BAND
    wins = _pairs_at_once(gpu, tile) > 1 and is_large and is_full
    return (*fitting, *others) if wins else (*others, *fitting)


@_cached
def band_of_pairs(gpu: Gpu, tile: Tile, strips: int, height: int) -> int:
    """The rows for each program of `conv/pairs.py` that minimize the launch's estimated time."""
    at_once = gpu.processors * _pairs_at_once(gpu, tile)

    def duration(band: int) -> int:
        waves = -(-strips * -(-height // band) // at_once)
        return waves * (band + 2)  # Loading the weights and the halo takes about two rows' time.

    bands = {-(-height // count) for count in range(1, min(height, at_once) + 1)}
    return min(sorted(bands, reverse=True), key=duration)


def _busy_registers(plan: Plan) -> int:
    """Roughly, a thread's registers for a walk's per-channel values and for its largest window."""

    def window(step: Step) -> int:
        if step.op == "resize":  # Behind a shuffle, each column has offsets and weights of its own.
            return 3 * step.frame.columns * (step.frame.shuffle > 1)
        if step.op != "product" or step.product is None:
            return 0
        return 4 * step.product.window.size[0] * step.product.chunks * (1 + (step.low_slot >= 0))

    vectors = sum(step.frame.columns // 4 for step in plan.steps if step.op == "vector")
    return vectors + max(map(window, plan.steps))


def walking(gpu: Gpu, plan: Plan) -> Tile:
    """A walk's tile: pixels, by the terms of one `tl.dot`, by the image rows of one iteration.

    The kernel prefetches `stages - 1` iterations ahead.
    """
    (first, *others) = [step for step in plan.steps if step.op in ("product", "load", "resize")]
    # Adjacent output rows share input rows, so an iteration takes two if the registers suffice.
    product = (
        first.product if not others and first.low_slot < 0 and first.frame.columns <= 32 else None
    )
    is_light = bool(
        product and product.window.stride[0] < product.window.size[0] <= 9 // product.chunks
    )
    # On Hopper, Triton waits for each int8 product, so a long one is better than several.
    columns, is_frugal = 256 if gpu.architecture == 90 else 32, _busy_registers(plan) >= 120
    return Tile(64, columns, 1 + is_light, stages=3 - is_light, is_frugal=is_frugal)


def rows_of_walk(tile: Tile, at_once: int, length: int, height: int) -> int:
    """The rows for each program of a walk, given that the GPU can run `at_once` programs.

    Bands are tall enough for all programs to run in one wave, so that weights are loaded rarely.
    """
    rows = -(-height // max(1, at_once // tile.programs(length, 1)))
    return rows + -rows % tile.depth


@_cached
def averaging(outputs: int, channels: int, window: int, channels_last: bool) -> Tile:
    """Output pixels by channels by window positions, with enough work for every thread."""
    if channels_last:
        columns = _dividing(channels, 16, 16 if window > 1024 else 64)
        depth = _covering(window, 1, 4096 // columns)
    else:
        depth = _covering(window, 1, 4096)
        columns = _covering(channels, 1, min(16, 4096 // depth))
    return Tile(_covering(outputs, 1, min(128, 4096 // (columns * depth))), columns, depth)


@_cached
def like(tile: Tile) -> tuple[Tile, ...]:
    """The candidates for tuning a kernel without tensor cores: `tile`, and variations of it."""
    rows = tile.rows, max(1, tile.rows // 2), tile.rows * 2
    return tuple(dict.fromkeys(replace(tile, rows=r, warps=w) for r in rows for w in (4, 8)))
