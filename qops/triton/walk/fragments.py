"""Arranges a walk's codes, filters and sums in the layouts of the tensor cores' registers.

A "chunk" is 32 terms of a sum, which one tensor-core instruction takes. The order of the terms, of
the filters and of the pixels does not affect the result. Each is chosen to match the registers, so
that the reshapes here move no data between threads.
"""

import triton
import triton.language as tl

from qops.triton.products import signed
from qops.triton.walk.images import channel_of

DEPTH = tl.constexpr(32)


@triton.jit
def _side_by_side(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.join(a, b).permute(0, 2, 1).reshape(a.shape[0], 2 * a.shape[1])


@triton.jit
def joined(chunks: tl.tuple, most: tl.constexpr) -> tl.tuple:
    """Concatenates `chunks` along K into as few tiles as it can, with at most `most` in each."""
    if most == 1:
        return chunks
    else:
        halves = joined(chunks, most // 2)
        pairs: tl.constexpr = len(chunks) // most
        tiles: tl.tuple = ()
        for i in tl.static_range(pairs):
            tiles += (_side_by_side(halves[2 * i], halves[2 * i + 1]),)
        for i in tl.static_range(2 * pairs, len(halves)):
            tiles += (halves[i],)
        return tiles


@triton.constexpr_function
def first_chunk(count: int, most: int, index: int) -> int:
    """The chunk at which tile `index` begins, of those that `joined` makes of `count` chunks."""
    sizes = [most] * (count // most) + [2**i for i in range(8, -1, -1) if count % most & 2**i]
    return sum(sizes[:index])


@triton.jit
def in_fragments(codes: tl.tensor, warps: tl.constexpr) -> tl.tensor:
    """Makes a [pixel, 32] tile of codes signed, and reorders its pixels for the tensor cores.

    A warp loads eight consecutive pixels at a time, but multiplies sixteen.
    """
    parts = signed(codes).reshape(codes.shape[0] // (16 * warps), 2, warps, 8, DEPTH)
    return parts.permute(0, 2, 1, 3, 4).reshape(codes.shape)


@triton.jit
def as_operand(codes: tl.tensor, warps: tl.constexpr) -> tl.tensor:
    """Turns a tile of codes from an earlier step into a chunk for the tensor cores.

    They expect each thread to hold four codes from each half of the 32 terms.
    """
    if codes.shape[1] == DEPTH:
        codes = codes.reshape(codes.shape[0], 4, 2, 4).permute(0, 2, 1, 3)
    else:
        # A tile of 16 channels is repeated to fill the chunk. The weights of the copy are 0.
        codes = tl.broadcast_to(codes[:, None, :], codes.shape[0], 2, 16)
    return in_fragments(codes.reshape(codes.shape[0], DEPTH), warps)


@triton.jit
def from_sums(sums: tl.tensor, warps: tl.constexpr) -> tl.tensor:
    """Undoes the pixel order of `in_fragments` and the column order of `filter_order`."""
    parts = sums.reshape(sums.shape[0] // (16 * warps), warps, 2, 8, sums.shape[1] // 8, 4, 2)
    return parts.permute(0, 2, 1, 3, 5, 4, 6).reshape(sums.shape)


@triton.jit
def filter_order(step: tl.constexpr, b: tl.constexpr) -> tl.tuple:
    """The output channel and the mask of each row of block `b`'s weight tile.

    In the accumulator, a thread holds two adjacent columns out of every eight. With the filters in
    this order, those columns are consecutive channels.
    """
    block: tl.constexpr = step.frame.blocks[b]
    row = tl.arange(0, block.width)[:, None]
    column = row // 2 % 4 * (block.width // 4) + row // 8 * 2 + row % 2
    return channel_of(block.first + column, step), column < block.count


@triton.jit
def term_order(width: tl.constexpr) -> tl.tensor:
    """Which of a chunk's `width` channels `as_operand` puts in each column."""
    k = tl.arange(0, DEPTH)
    if width == DEPTH:
        k = tl.max_contiguous(tl.multiple_of(k // 4 % 4 * 8 + k // 16 * 4 + k % 4, 4), 4)
    return k[None, :]
