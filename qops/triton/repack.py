"""Repacks images and filters so that they can be loaded as aligned words, and sums each filter.

These launches run on every call, so that even a CUDA graph sees updated weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qops.spec.values import whole_words
from qops.triton import tiles
from qops.triton.launch import launch, scratch
from qops.triton.products import signed
from qops.triton.views import (
    IN_ORDER,
    Axes,
    View,
    address,
    constant,
    divide,
    program,
    unravel,
    view_of,
    with_unit,
)


@triton.jit
def _repack_kernel(
    source: View,
    packed: View,
    sums: tl.tensor,
    rows: tl.tensor,
    size: tl.tuple,
    channel_factors: tl.tuple,
    pitch_factors: tl.tuple,
    runs: tl.constexpr,
    is_filter: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Copies `source` [N, C, H, W] into the rows of `packed`, and stores each row's sum in `sums`.

    There is a row for each (n, y, x), where `size` is the number of y and of x. `runs` is (groups,
    kH, kW). For each (group, i, j), a row holds that group's channels of the pixel (y + i, x + j),
    zero-padded to the pitch. `packed` or `sums` may be None. With `is_filter`, uint8 codes are
    stored as signed, but the sums are those of the original codes.
    """
    channels, pitch = channel_factors[0] * channel_factors[1], pitch_factors[0] * pitch_factors[1]
    count: tl.constexpr = runs[0] * runs[1] * runs[2]
    row = program(source, source if packed is None else packed) * tile.rows
    row += tl.arange(0, tile.rows)[:, None]
    n, y, x = unravel(row, size[0], size[1])
    total = tl.full((tile.rows, tile.columns), 0, tl.int32)
    for first in range(0, count * pitch, tile.columns):
        k = first + tl.arange(0, tile.columns)[None, :]
        if count == 1:
            index, exists = (n, k, y, x), k < channels
        else:
            run, c = k // pitch, k % pitch
            group, tap = divide(run, runs[1] * runs[2])
            index = (n, group * channels + c, y + tap // runs[2], x + tap % runs[2])
            exists = (run < count) & (c < channels)
        codes = tl.load(address(source, index), (row < rows) & exists, other=0)
        total += codes.to(tl.int32)
        if packed is not None:
            if is_filter and codes.dtype == tl.uint8:
                codes = tl.where(exists, signed(codes), 0)
            tl.store(address(packed, (row, k, 0, 0)), codes, (row < rows) & (k < count * pitch))
    if sums is not None:
        tl.store(sums + row, tl.sum(total, 1, keep_dims=True), row < rows)


def _repack(
    source: View,
    packed: Tensor | None,
    sums: Tensor | None,
    pixels: tuple[int, int, int],
    channels: int,
    runs: tuple[int, int, int],
    is_filter: bool,
) -> None:
    rows, count = pixels[0] * pixels[1] * pixels[2], runs[0] * runs[1] * runs[2]
    pitch = channels if packed is None else packed.numel() // (rows * count)
    # Dividing by a constant is quick, and only a matrix's width varies from call to call.
    lengths = [with_unit(n) if count == 1 else (1, constant(n)) for n in (channels, pitch)]
    tile = tiles.repacking(rows, count * pitch)
    target = None if packed is None else view_of(packed.view(rows, -1), (0, 1, None, None))
    arguments = source, target, sums, rows, pixels[1:], *lengths, runs, is_filter
    launch(_repack_kernel, tile.programs(rows, 1), tile, source.data.device, *arguments)


def pack_image(x: Tensor, groups: int, word: int = 4) -> Tensor:
    """Copies [N, C, H, W] to channels-last, with each group zero-padded to a multiple of `word`."""
    n, channels, height, width = x.shape
    pitch = groups * whole_words(channels // groups, word)
    packed = scratch(x, [n, height, width, pitch], x.dtype)
    _repack(view_of(x), packed, None, (n, height, width), channels // groups, (groups, 1, 1), False)
    return packed.permute(0, 3, 1, 2)


def prepare_filters(
    weight: Tensor, packs: bool, adds: bool, word: int = 4
) -> tuple[Tensor | None, Tensor | None]:
    """The packed filters if `packs`, and their sums if `adds`, of a weight [O, C, kH, kW].

    One launch computes what `pack_filters` and `sum_codes` in `qops.ops.prepared` do.
    """
    filters, channels, height, width = weight.shape
    shape = filters, height, width, whole_words(channels, word)
    packed = scratch(weight, shape, torch.int8) if packs else None
    sums = scratch(weight, [filters], torch.int32) if adds else None
    if packs or adds:
        source = view_of(weight, IN_ORDER, fixed=True)
        _repack(source, packed, sums, (filters, 1, 1), channels, (1, height, width), True)
    return packed, sums


def sum_rows(matrices: Tensor, axes: Axes) -> Tensor:
    """Sums [B, N, K] over K. A matrix that the whole batch shares is summed once."""
    batches, n, k = matrices.shape
    distinct = batches if matrices.stride(0) else 1
    sums = scratch(matrices, [distinct, n], torch.int32)
    _repack(view_of(matrices, axes), None, sums, (distinct, n, 1), k, (1, 1, 1), True)
    return sums.expand(batches, n)
