"""The convolutions of a walk. Weights stay in shared memory, and codes go straight to registers.

Each window is loaded afresh, but the L1 cache still holds all of its rows except the last. A
"chunk" is 32 terms of a sum, which one tensor-core instruction takes. The order of the terms, of
the filters and of the pixels does not affect the result. Each is chosen to match the tensor cores'
register layout, so that the reshapes below move no data between threads.
"""

import triton
import triton.language as tl

from qops.triton.packed import opaque
from qops.triton.products import middle, signed
from qops.triton.views import View, address, offsets
from qops.triton.walk.images import Strip, channel_of, in_quarters

_DEPTH = tl.constexpr(32)


@triton.jit
def _side_by_side(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.join(a, b).permute(0, 2, 1).reshape(a.shape[0], 2 * a.shape[1])


@triton.jit
def _joined(chunks: tl.tuple, most: tl.constexpr) -> tl.tuple:
    """Concatenates `chunks` along K into as few tiles as it can, with at most `most` in each."""
    if most == 1:
        return chunks
    else:
        halves = _joined(chunks, most // 2)
        pairs: tl.constexpr = len(chunks) // most
        tiles: tl.tuple = ()
        for i in tl.static_range(pairs):
            tiles += (_side_by_side(halves[2 * i], halves[2 * i + 1]),)
        for i in tl.static_range(2 * pairs, len(halves)):
            tiles += (halves[i],)
        return tiles


@triton.jit
def _in_fragments(codes: tl.tensor, warps: tl.constexpr) -> tl.tensor:
    """Makes a [pixel, 32] tile of codes signed, and reorders its pixels for the tensor cores.

    A warp loads eight consecutive pixels at a time, but multiplies sixteen.
    """
    parts = signed(codes).reshape(codes.shape[0] // (16 * warps), 2, warps, 8, _DEPTH)
    return parts.permute(0, 2, 1, 3, 4).reshape(codes.shape)


@triton.jit
def _as_operand(codes: tl.tensor, warps: tl.constexpr) -> tl.tensor:
    """Turns a tile of codes from an earlier step into a chunk for the tensor cores.

    They expect each thread to hold four codes from each half of the 32 terms.
    """
    if codes.shape[1] == _DEPTH:
        codes = codes.reshape(codes.shape[0], 4, 2, 4).permute(0, 2, 1, 3)
    else:
        # A tile of 16 channels is repeated to fill the chunk. The weights of the copy are 0.
        codes = tl.broadcast_to(codes[:, None, :], codes.shape[0], 2, 16)
    return _in_fragments(codes.reshape(codes.shape[0], _DEPTH), warps)


@triton.jit
def _from_sums(sums: tl.tensor, warps: tl.constexpr) -> tl.tensor:
    """Undoes the pixel order of `_in_fragments` and the column order of `_filter_order`."""
    parts = sums.reshape(sums.shape[0] // (16 * warps), warps, 2, 8, sums.shape[1] // 8, 4, 2)
    return parts.permute(0, 2, 1, 3, 5, 4, 6).reshape(sums.shape)


@triton.jit
def _filter_order(step: tl.constexpr, b: tl.constexpr) -> tl.tuple:
    """The output channel and the mask of each row of block `b`'s weight tile.

    In the accumulator, a thread holds two adjacent columns out of every eight. With the filters in
    this order, those columns are consecutive channels.
    """
    block: tl.constexpr = step.frame.blocks[b]
    row = tl.arange(0, block.width)[:, None]
    column = row // 2 % 4 * (block.width // 4) + row // 8 * 2 + row % 2
    return channel_of(block.first + column, step), column < block.count


@triton.jit
def _term_order(width: tl.constexpr) -> tl.tensor:
    """Which of a chunk's `width` channels `_as_operand` puts in each column."""
    k = tl.arange(0, _DEPTH)
    if width == _DEPTH:
        k = tl.max_contiguous(tl.multiple_of(k // 4 % 4 * 8 + k // 16 * 4 + k % 4, 4), 4)
    return k[None, :]


@triton.jit
def _terms(product: tl.constexpr, chunk: tl.tensor) -> tl.tuple:
    """For each column of `chunk`, its offset within a row of the packed filter, and its mask."""
    if product.source is None:
        k = chunk * _DEPTH + tl.arange(0, _DEPTH)[None, :]
        return k, k < product.window.size[1] * product.pitch
    else:
        block: tl.constexpr = product.source.blocks[chunk]
        is_last: tl.constexpr = chunk == product.chunks - 1
        count: tl.constexpr = product.pitch - block.first if is_last else block.count
        k = _term_order(block.width)
        return block.first + k, k < min(count, block.width)


@triton.jit
def load_filters(views: tl.tuple, step: tl.constexpr, tile: tl.constexpr) -> tl.tuple:
    """Loads the weights, as a tuple of `_joined` tiles for each block of output channels.

    One more item follows the blocks: whether any filter's signed zero point is not 0.
    """
    product: tl.constexpr = step.product
    loaded: tl.tuple = ()
    for b in tl.static_range(len(step.frame.blocks)):
        channel, exists = _filter_order(step, b)
        chunks: tl.tuple = ()
        for i in tl.static_range(product.window.size[0] * product.chunks):
            k, is_real = _terms(product, i % product.chunks)
            row = address(views[step.slot], (channel, i // product.chunks, 0, 0))
            chunks += (tl.load(row + k, exists & is_real, other=0),)
        loaded += (_joined(chunks, tile.columns // _DEPTH),)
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

    `source` holds the input's height and width, and the code to pad with. Each load fetches one
    32-bit word, straight into its register of the operand. A wider load would have to be split
    between registers, and the assembler then waits for each load before it starts the next.
    """
    window: tl.constexpr = product.window
    k = (tl.arange(0, 2 * tile.rows) // tile.rows * 16)[:, None] + in_quarters(16)
    left = _twice(strip.across) * window.stride[1] - window.padding[1]
    tap = (chunk * _DEPTH + k) // product.pitch
    across = left + tap * window.dilation[1]
    is_inside = _twice(strip.exists) & (across >= 0) & (across < source[1])
    # Offsets in 64 bits are not merged with the others, so all loads share a few addresses.
    places = view.data + offsets(view, _twice(strip.n), k, 0, left)
    places += offsets(view, 0, 0, y, 0).to(tl.int64)
    gap: tl.constexpr = window.dilation[1] * view.units[3] - product.pitch
    if gap != 0:
        places += tap.to(tl.int64) * gap
    places += tl.cast(chunk * _DEPTH, tl.int64)
    codes = tl.load(places, is_inside & ((y >= 0) & (y < source[0])), other=source[2])
    codes = codes.reshape(2, tile.rows, 16).permute(1, 0, 2).reshape(tile.rows, _DEPTH)
    return _in_fragments(codes, tile.warps)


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
    channel, exists = _filter_order(step, b)
    product: tl.constexpr = step.product
    zero_points = _zero_points(views, product, tl.where(exists, channel, 0))
    k, is_real = _terms(product, chunk)
    weights = tl.where(is_real & (k % product.pitch < product.inputs), zero_points, 0)
    return tl.dot(codes, weights.to(tl.int8).trans(), sums, out_dtype=tl.int32)


@triton.jit
def _sum(chunks: tl.tuple, weights: tl.tuple, sums: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """Adds `chunks @ weights.T` to `sums`, and returns them as floats in the walk's layout."""
    codes = _joined(chunks, tile.columns // _DEPTH)
    for i in tl.static_range(len(codes)):
        sums = tl.dot(codes[i], weights[i].trans(), sums, out_dtype=tl.int32)
    return _from_sums(sums, tile.warps).to(tl.float32)


@triton.jit
def multiply_windows(
    views: tl.tuple,
    filters: tl.tuple,
    source: tl.tuple,
    strip: Strip,
    top: tl.tensor,
    step: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """Convolves an image in memory, for the `tile.depth` output rows from `top` on.

    Where the windows of those rows overlap, the loads are identical and the compiler merges them.
    """
    product: tl.constexpr = step.product
    window: tl.constexpr = product.window
    count: tl.constexpr = window.size[0] * product.chunks
    pointer: tl.constexpr = views[step.slot].data.dtype
    fill = (source[2].to(tl.int32) + middle(pointer)).to(pointer.element_ty)
    source, first = (source[0], source[1], fill), top * window.stride[0] - window.padding[0]
    tiles: tl.tuple = ()
    for row in tl.static_range(tl.constexpr(tile.depth)):
        chunks: tl.tuple = ()
        for i in tl.static_range(count):
            y = first + (row * window.stride[0] + i // product.chunks * window.dilation[0])
            chunk = i % product.chunks
            chunks += (_load_chunk(views[step.slot], source, strip, y, chunk, product, tile),)
        for b in tl.static_range(len(step.frame.blocks)):
            start = first + row * window.stride[0]
            sums = _start(views, filters[-1], source, strip, start, step, b, tile)
            tiles += (_sum(chunks, filters[b], sums, tile),)
    if count > 9:
        # Without a barrier, the assembler would start loading the next window too, and spill.
        tl.debug_barrier()
    return tiles


@triton.jit
def _start(
    views: tl.tuple,
    is_shifted: tl.tensor,
    source: tl.tuple,
    strip: Strip,
    first: tl.tensor,
    step: tl.constexpr,
    b: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """The initial sums: 0, or if `is_shifted`, the correction for the weights' zero points."""
    product: tl.constexpr = step.product
    sums = tl.full((tile.rows, step.frame.blocks[b].width), 0, tl.int32)
    if product.zero_points >= 0:  # noqa: SIM102  Only the outer test is made when compiling.
        if is_shifted:
            # Given a constant, the compiler would unroll this loop.
            count = opaque(tl.full((), product.window.size[0] * product.chunks, tl.int32))
            for i in tl.range(count, num_stages=1):
                y, chunk = (
                    first + i // product.chunks * product.window.dilation[0],
                    i % product.chunks,
                )
                codes = _load_chunk(views[step.slot], source, strip, y, chunk, product, tile)
                sums = _add_shift(views, codes, chunk, sums, step, b)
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
            chunks += (_as_operand(codes[row * count + i], tile.warps),)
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
