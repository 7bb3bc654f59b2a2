"""A walk's convolutions. Weights stay in shared memory, and codes go straight to registers.

Each window is read anew through the L1 cache, which still holds all its rows but the last. The
order of a sum's terms, of the filters and of the pixels is free. Each is chosen so that the
reshapes below only rename a thread's registers.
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
    """As few tiles as hold `chunks`, with at most `most` in each."""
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
    """[pixel, 32 terms], signed. A warp loads eight pixels at a time, and multiplies sixteen."""
    parts = signed(codes).reshape(codes.shape[0] // (16 * warps), 2, warps, 8, _DEPTH)
    return parts.permute(0, 2, 1, 3, 4).reshape(codes.shape)


@triton.jit
def _as_operand(codes: tl.tensor, warps: tl.constexpr) -> tl.tensor:
    """Of an earlier step's tile. The tensor cores want a word of each half in a thread."""
    if codes.shape[1] == _DEPTH:
        codes = codes.reshape(codes.shape[0], 4, 2, 4).permute(0, 2, 1, 3)
    else:
        # The second half meets weights of 0.
        codes = tl.broadcast_to(codes[:, None, :], codes.shape[0], 2, 16)
    return _in_fragments(codes.reshape(codes.shape[0], _DEPTH), warps)


@triton.jit
def _from_sums(sums: tl.tensor, warps: tl.constexpr) -> tl.tensor:
    """Undoes the order of `_in_fragments`'s pixels and of `_filter_order`."""
    parts = sums.reshape(sums.shape[0] // (16 * warps), warps, 2, 8, sums.shape[1] // 8, 4, 2)
    return parts.permute(0, 2, 1, 3, 5, 4, 6).reshape(sums.shape)


@triton.jit
def _filter_order(step: tl.constexpr, b: tl.constexpr) -> tl.tuple:
    """Each row's filter and mask. A thread sums two neighbours in every eight columns."""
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
    """The places in a row of the packed window that a chunk's columns hold, and their mask."""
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
    """For each block of the result its joined tiles, and last whether any zero point counts."""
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
    """For the first 16 terms of a chunk, and below them for the others."""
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
    """32 terms of the windows' row `y` of the input. `source` has its sizes and zero point.

    Each word goes to its own register of the operand. The halves of a longer load would have to
    be moved apart, and the assembler then waits for each load before it starts the next.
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
    """Adds a chunk's codes times the weights' zero points."""
    channel, exists = _filter_order(step, b)
    product: tl.constexpr = step.product
    zero_points = _zero_points(views, product, tl.where(exists, channel, 0))
    k, is_real = _terms(product, chunk)
    weights = tl.where(is_real & (k % product.pitch < product.inputs), zero_points, 0)
    return tl.dot(codes, weights.to(tl.int8).trans(), sums, out_dtype=tl.int32)


@triton.jit
def _sum(chunks: tl.tuple, weights: tl.tuple, sums: tl.tensor, tile: tl.constexpr) -> tl.tensor:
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
    """Of codes in memory. The rows of a step share the loads that their windows have in common."""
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
        tl.debug_barrier()  # Or the assembler would load the next window too, and spill.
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
    """The share of the weights' zero points in a tile of sums. Few weights have any."""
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
    """A 1×1 convolution of codes that an earlier step gave."""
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
    sums = tl.full((chunks[0].shape[0], step.frame.blocks[b].width), 0, tl.int32)
    if step.product.zero_points >= 0:  # noqa: SIM102  Only the outer test is made when compiling.
        if is_shifted:
            for i in tl.static_range(len(chunks)):
                sums = _add_shift(views, chunks[i], i, sums, step, b)
            sums = -sums
    return sums
