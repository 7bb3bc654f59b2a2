"""Repacks images and filters so that they can be loaded as aligned words, and sums each filter.

These launches run on every call, so that even a CUDA graph sees updated weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qops.spec.values import whole_words
from qops.triton import tiles
from qops.triton.launch import launch, scratch
from qops.triton.products import signed
from qops.triton.tiles import Tile
from qops.triton.views import (
    IN_ORDER,
    Axes,
    Factors,
    View,
    address,
    constant,
    divide,
    program,
    unravel,
    view_of,
    with_unit,
)


class _Rows(NamedTuple):
    """What `_repack_rows` copies, and in what tiles. Triton 3.6 takes no constant tuple here."""

    total: int
    size: tuple[int, int]
    channels: Factors
    pitch: Factors
    runs: tuple[tl.constexpr, ...]
    is_filter: tl.constexpr
    tile: tuple[tl.constexpr, tl.constexpr]  # Its rows and columns.


class _Share(NamedTuple):
    """The programs that one weight takes in a launch for many, and what they write for it."""

    first: tl.constexpr
    end: tl.constexpr
    packs: tl.constexpr
    adds: tl.constexpr


@triton.jit
def _repack_rows(
    start: tl.constexpr, source: View, packed: View, sums: tl.tensor, rows: _Rows
) -> None:
    """Copies `source` [N, C, H, W] into the rows of `packed`, and stores each row's sum in `sums`.

    There is a row for each (n, y, x), where `size` is the number of y and of x. `runs` is (groups,
    kH, kW). For each (group, i, j), a row holds that group's channels of the pixel (y + i, x + j),
    zero-padded to the pitch. `packed` or `sums` may be None. With `is_filter`, uint8 codes are
    stored as signed, but the sums are those of the original codes. Program `start` takes row 0.
    """
    channels, pitch = rows.channels[0] * rows.channels[1], rows.pitch[0] * rows.pitch[1]
    taps: tl.constexpr = rows.runs[1] * rows.runs[2]
    count: tl.constexpr = rows.runs[0] * taps
    number = program(source, source if packed is None else packed) - start
    row = number * rows.tile[0] + tl.arange(0, rows.tile[0])[:, None]
    n, y, x = unravel(row, rows.size[0], rows.size[1])
    has_row = row < rows.total
    total = tl.full((rows.tile[0], rows.tile[1]), 0, tl.int32)
    for first in range(0, pitch * count, rows.tile[1]):
        k = first + tl.arange(0, rows.tile[1])[None, :]
        if count == 1:
            index, exists = (n, k, y, x), k < channels
        else:
            run, c = k // pitch, k % pitch
            group, tap = divide(run, taps)
            index = (n, group * channels + c, y + tap // rows.runs[2], x + tap % rows.runs[2])
            exists = (run < count) & (c < channels)
        codes = tl.load(address(source, index), has_row & exists, other=0)
        total += codes.to(tl.int32)
        if packed is not None:
            if rows.is_filter and codes.dtype == tl.uint8:
                codes = tl.where(exists, signed(codes), 0)
            tl.store(address(packed, (row, k, 0, 0)), codes, has_row & (k < pitch * count))
    if sums is not None:
        tl.store(sums + row, tl.sum(total, 1, keep_dims=True), has_row)


@triton.jit
def _repack_kernel(
    source: View, packed: View, sums: tl.tensor, rows: _Rows, tile: tl.constexpr
) -> None:
    _repack_rows(0, source, packed, sums, rows)


@triton.jit
def _repack_many_kernel(
    sources: tl.tuple,
    packed: tl.tuple,
    sums: tl.tuple,
    rows: tl.tuple,
    shares: tl.tuple,
    tile: tl.constexpr,
) -> None:
    """`_repack_kernel` for each of `sources`, on its share of the grid."""
    number = tl.program_id(0)
    for i in tl.static_range(len(sources)):
        if (shares[i].first <= number) & (number < shares[i].end):
            _repack_rows(
                shares[i].first,
                sources[i],
                packed[i] if shares[i].packs else None,
                sums[i] if shares[i].adds else None,
                rows[i],
            )


def _layout(
    packed: Tensor | None,
    pixels: tuple[int, int, int],
    channels: int,
    runs: tuple[int, int, int],
    is_filter: bool,
) -> tuple[View | None, _Rows, Tile]:
    rows, count = pixels[0] * pixels[1] * pixels[2], runs[0] * runs[1] * runs[2]
    pitch = channels if packed is None else packed.numel() // (rows * count)
    # Dividing by a constant is quick, and only a matrix's width varies from call to call.
    lengths = [with_unit(n) if count == 1 else (1, constant(n)) for n in (channels, pitch)]
    tile = tiles.repacking(rows, count * pitch)
    target = None if packed is None else view_of(packed.view(rows, -1), (0, 1, None, None))
    fixed = tuple(map(constant, runs)), constant(is_filter)
    block = constant(tile.rows), constant(tile.columns)
    return target, _Rows(rows, pixels[1:], lengths[0], lengths[1], *fixed, block), tile


def _repack(source: View, packed: Tensor | None, sums: Tensor | None, *shape: Any) -> None:
    target, rows, tile = _layout(packed, *shape)
    programs = tile.programs(rows.total, 1)
    launch(_repack_kernel, programs, tile, source.data.device, source, target, sums, rows)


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


def refresh_filters(
    weights: Sequence[Tensor], packed: Sequence[Tensor | None], sums: Sequence[Tensor | None]
) -> None:
    jobs, end = [], 0
    for weight, copy, totals in zip(weights, packed, sums, strict=True):
        filters, channels, height, width = (*weight.shape, 1, 1)[:4]
        source = view_of(weight, IN_ORDER if weight.dim() == 4 else (0, 1, None, None), fixed=True)
        target, rows, tile = _layout(copy, (filters, 1, 1), channels, (1, height, width), True)
        first, end = end, end + tile.programs(filters, 1)
        share = _Share(*map(constant, (first, end, copy is not None, totals is not None)))
        # Triton 3.6 mistypes what follows a None in a tuple, so the weight stands in for one.
        jobs.append((source, target or source, weight if totals is None else totals, rows, share))
    launch(_repack_many_kernel, end, Tile(1, 1), weights[0].device, *zip(*jobs, strict=True))


def sum_rows(matrices: Tensor, axes: Axes) -> Tensor:
    """Sums [B, N, K] over K. A matrix that the whole batch shares is summed once."""
    batches, n, k = matrices.shape
    distinct = batches if matrices.stride(0) else 1
    sums = scratch(matrices, [distinct, n], torch.int32)
    _repack(view_of(matrices, axes), None, sums, (distinct, n, 1), k, (1, 1, 1), True)
    return sums.expand(batches, n)
