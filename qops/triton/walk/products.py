"""The convolutions of a walk. Weights stay in shared memory, and codes go straight to registers.

Each window is loaded afresh, but the L1 cache still holds all of its rows except the last.
`fragments.py` says what a chunk is.
"""

import triton
import triton.language as tl

from qops.triton.packed import opaque
from qops.triton.products import middle
from qops.triton.views import View, address, offsets
from qops.triton.walk.fragments import (
    DEPTH,
    as_operand,
    filter_order,
    first_chunk,
    from_sums,
    in_fragments,
    joined,
    term_order,
)
from qops.triton.walk.images import Strip, in_quarters


@triton.jit
def _terms(product: tl.constexpr, chunk: tl.tensor) -> tl.tuple:
    """For each column of `chunk`, its offset within a row of the packed filter, and its mask."""
    if product.source is None:
        k = chunk * DEPTH + tl.arange(0, DEPTH)[None, :]
        return k, k < product.window.size[1] * product.pitch
    else:
        block: tl.constexpr = product.source.blocks[chunk]
        is_last: tl.constexpr = chunk == product.chunks - 1
        count: tl.constexpr = product.pitch - block.first if is_last else block.count
        k = term_order(block.width)
        return block.first + k, k < min(count, block.width)


@triton.jit
def load_filters(views: tl.tuple, step: tl.constexpr, tile: tl.constexpr) -> tl.tuple:
    """Loads the weights, as a tuple of `joined` tiles for each block of output channels.

    One more item follows the blocks: whether any filter's signed zero point is not 0.
    """
    product: tl.constexpr = step.product
    loaded: tl.tuple = ()
    for b in tl.static_range(len(step.frame.blocks)):
        channel, exists = filter_order(step, b)
        chunks: tl.tuple = ()
        for i in tl.static_range(product.window.size[0] * product.chunks):
            k, is_real = _terms(product, i % product.chunks)
            row = address(views[step.slot], (channel, i // product.chunks, 0, 0))
            chunks += (tl.load(row + k, exists & is_real, other=0),)
        loaded += (joined(chunks, tile.columns // DEPTH),)
    is_shifted = tl.full((), 0, tl.int1)
    if product.zero_points >= 0:
        channel = tl.minimum(tl.arange(0, 128), step.frame.channels - 1)
        is_shifted = tl.max(tl.abs(_zero_points(views, product, channel))) > 0
    return loaded + (is_shifted,)  # noqa: RUF005  Triton has no starred tuples.


@triton.jit
def _zero_points(views: tl.tuple, product: tl.constexpr, channel: tl.tensor) -> tl.tensor:
    codes = tl.load(address(views[product.zero_points], (0, channel, 0, 0)))
    return codes.to(tl.int32) - product.middle


@triton.jit
def _twice(pixels: tl.tensor) -> tl.tensor:
    """Stacks [pixel, 1] on itself: once for a chunk's first 16 terms, and once for its last 16."""
    return tl.broadcast_to(pixels[None], 2, pixels.shape[0], 1).reshape(2 * pixels.shape[0], 1)


@triton.jit
def _load_chunk(
    view: View,
    source: tl.tuple,
    strip: Strip,
    y: tl.tensor,
    chunk: tl.tensor,
    product: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """Loads one chunk of each pixel's window from input row `y`.

    Each load fetches one 32-bit word, straight into its register of the operand. A wider load would
    have to be split between registers, and the assembler then waits for each before the next.
    """
    height, width, fill = source
    window: tl.constexpr = product.window
    k = (tl.arange(0, 2 * tile.rows) // tile.rows * 16)[:, None] + in_quarters(16)
    left = _twice(strip.across) * window.stride[1] - window.padding[1]
    tap = (chunk * DEPTH + k) // product.pitch
    across = left + tap * window.dilation[1]
    is_inside = _twice(strip.exists) & (across >= 0) & (across < width)
    # Offsets in 64 bits are not merged with the others, so all loads share a few addresses.
    places = view.data + offsets(view, _twice(strip.n), k, 0, left)
    places += offsets(view, 0, 0, y, 0).to(tl.int64)
    gap: tl.constexpr = window.dilation[1] * view.units[3] - product.pitch
    if gap != 0:
        places += tap.to(tl.int64) * gap
    places += tl.cast(chunk * DEPTH, tl.int64)
    codes = tl.load(places, is_inside & ((y >= 0) & (y < height)), other=fill)
    codes = codes.reshape(2, tile.rows, 16).permute(1, 0, 2).reshape(tile.rows, DEPTH)
    return in_fragments(codes, tile.warps)


@triton.jit
def _add_shift(
    views: tl.tuple,
    codes: tl.tensor,
    chunk: tl.tensor,
    sums: tl.tensor,
    step: tl.constexpr,
    b: tl.constexpr,
) -> tl.tensor:
    """Adds to `sums` the sum of a chunk's codes, times each filter's zero point."""
    channel, exists = filter_order(step, b)
    product: tl.constexpr = step.product
    zero_points = _zero_points(views, product, tl.where(exists, channel, 0))
    k, is_real = _terms(product, chunk)
    weights = tl.where(is_real & (k % product.pitch < product.inputs), zero_points, 0)
    return tl.dot(codes, weights.to(tl.int8).trans(), sums, out_dtype=tl.int32)


@triton.jit
def _sum(chunks: tl.tuple, weights: tl.tuple, sums: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """Adds `chunks @ weights.T` to `sums`, and returns them as floats in the walk's layout."""
    codes = joined(chunks, tile.columns // DEPTH)
    for i in tl.static_range(len(codes)):
        sums = tl.dot(codes[i], weights[i].trans(), sums, out_dtype=tl.int32)
    return from_sums(sums, tile.warps).to(tl.float32)


@triton.jit
def _padded_with(view: View, source: tl.tuple, zero_point: tl.tensor) -> tl.tuple:
    """An input's height and width, and the code to pad it with, as `_load_chunk` takes them."""
    pointer: tl.constexpr = view.data.dtype
    return source[0], source[1], (zero_point.to(tl.int32) + middle(pointer)).to(pointer.element_ty)


@triton.jit
def _load_bytes(
    views: tl.tuple,
    sources: tl.tuple,
    strip: Strip,
    first: tl.tensor,
    i: tl.tensor,
    step: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """Chunk `i` of the windows whose top row is `first`, with any low bytes as further rows."""
    product: tl.constexpr = step.product
    y, chunk = first + i // product.chunks * product.window.dilation[0], i % product.chunks
    codes = _load_chunk(views[step.slot], sources[0], strip, y, chunk, product, tile)
    if step.low_slot >= 0:
        low = _load_chunk(views[step.low_slot], sources[1], strip, y, chunk, product, tile)
        codes = tl.join(codes, low).permute(2, 0, 1).reshape(2 * tile.rows, DEPTH)
    return codes


@triton.jit
def _add_tile(
    views: tl.tuple,
    sources: tl.tuple,
    filters: tl.tuple,
    sums: tl.tuple,
    strip: Strip,
    first: tl.tensor,
    index: tl.constexpr,
    step: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """Adds the products of weight tile `index` to the `sums` of each block."""
    most: tl.constexpr = tile.columns // DEPTH
    count: tl.constexpr = step.product.window.size[0] * step.product.chunks
    begin: tl.constexpr = first_chunk(count, most, index)
    chunks: tl.tuple = ()
    for i in tl.static_range(begin, first_chunk(count, most, index + 1)):
        chunks += (_load_bytes(views, sources, strip, first, i, step, tile),)
    codes = joined(chunks, most)[0]
    added: tl.tuple = ()
    for b in tl.static_range(len(sums)):
        added += (tl.dot(codes, filters[b][index].trans(), sums[b], out_dtype=tl.int32),)
    return added


@triton.jit
def multiply_windows(
    views: tl.tuple,
    given: tl.tuple,
    source: tl.tuple,
    strip: Strip,
    top: tl.tensor,
    step: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """Convolves an image in memory, for the `tile.depth` output rows from `top` on.

    Where the windows of those rows overlap, the loads are identical and the compiler merges them.
    The two bytes of a 16-bit input are rows of one product. For two products, the compiler would
    hold the weights twice in shared memory, and then in registers, and spill.
    """
    product: tl.constexpr = step.product
    blocks: tl.constexpr = len(step.frame.blocks)
    filters = given[0]
    sources: tl.tuple = (_padded_with(views[step.slot], source, given[1][0]),)
    if step.low_slot >= 0:
        sources += (_padded_with(views[step.low_slot], source, given[2][0]),)
    tiles: tl.tuple = ()
    for row in tl.static_range(tl.constexpr(tile.depth)):
        first = (top + row) * product.window.stride[0] - product.window.padding[0]
        sums: tl.tuple = ()
        for b in tl.static_range(blocks):
            sums += (_starts(views, filters[-1], sources, strip, first, step, b, tile),)
        for i in tl.static_range(len(filters[0])):
            sums = _add_tile(views, sources, filters, sums, strip, first, i, step, tile)
        for b in tl.static_range(blocks):
            total = sums[b].to(tl.float32)
            if len(sources) > 1:
                high, low = total.reshape(2, tile.rows, total.shape[1]).permute(1, 2, 0).split()
                total = tl.fma(low, given[3][0], high)
            tiles += (from_sums(total, tile.warps),)
    if product.window.size[0] * product.chunks > 9:
        # Without a barrier, the assembler would start loading the next window too, and spill.
        tl.debug_barrier()
    return tiles


@triton.jit
def _starts(
    views: tl.tuple,
    is_shifted: tl.tensor,
    sources: tl.tuple,
    strip: Strip,
    first: tl.tensor,
    step: tl.constexpr,
    b: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """The initial sums: 0, or if `is_shifted`, the correction for the weights' zero points."""
    product: tl.constexpr = step.product
    sums = tl.full((len(sources) * tile.rows, step.frame.blocks[b].width), 0, tl.int32)
    if product.zero_points >= 0:  # noqa: SIM102  Only the outer test is made when compiling.
        if is_shifted:
            # Given a constant, the compiler would unroll this loop.
            count = opaque(tl.full((), product.window.size[0] * product.chunks, tl.int32))
            for i in tl.range(count, num_stages=1):
                codes = _load_bytes(views, sources, strip, first, i, step, tile)
                sums = _add_shift(views, codes, i % product.chunks, sums, step, b)
            sums = -sums
    return sums


@triton.jit
def multiply_pixels(
    views: tl.tuple, filters: tl.tuple, codes: tl.tuple, step: tl.constexpr, tile: tl.constexpr
) -> tl.tuple:
    """A 1×1 convolution of `codes` that an earlier step left in registers."""
    count: tl.constexpr = step.product.chunks
    tiles: tl.tuple = ()
    for row in tl.static_range(tl.constexpr(tile.depth)):
        chunks: tl.tuple = ()
        for i in tl.static_range(count):
            chunks += (as_operand(codes[row * count + i], tile.warps),)
        for b in tl.static_range(len(step.frame.blocks)):
            sums = _start_of_pixels(views, filters[-1], chunks, step, b)
            tiles += (_sum(chunks, filters[b], sums, tile),)
    return tiles


@triton.jit
def _start_of_pixels(
    views: tl.tuple, is_shifted: tl.tensor, chunks: tl.tuple, step: tl.constexpr, b: tl.constexpr
) -> tl.tensor:
    """Like `_start`, for `chunks` that are already in registers."""
    sums = tl.full((chunks[0].shape[0], step.frame.blocks[b].width), 0, tl.int32)
    if step.product.zero_points >= 0:  # noqa: SIM102  Only the outer test is made when compiling.
        if is_shifted:
            for i in tl.static_range(len(chunks)):
                sums = _add_shift(views, chunks[i], i, sums, step, b)
            sums = -sums
    return sums
