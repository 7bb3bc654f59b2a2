"""Layer norm in one launch, and group norm in three: partial moments, statistics and the result."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from qops.spec.kernels import Norm
from qops.spec.values import Epilogue, QTensor
from qops.spec.windows import Windows
from qops.triton import tiles
from qops.triton.codes import (
    Input,
    Output,
    PerChannel,
    gains_of,
    input_of,
    load_values,
    output_of,
    per_channel,
    per_channel_of,
    quantize,
    scalar,
)
from qops.triton.epilogue import EpilogueArgs, apply_epilogue, epilogue_args_of
from qops.triton.launch import launch, scratch
from qops.triton.skinny import MATRIX
from qops.triton.views import Axes, address, divide, program, unravel, with_unit
from qops.triton.windows import destination

_PLANES: Axes = (0, 1, 2, None)


class Affine(NamedTuple):
    """The per-channel vectors of a norm: the gains of a `Gained` input, and those of `Norm`."""

    x_gains: PerChannel
    weight: PerChannel
    bias: PerChannel
    gains: PerChannel


def _affine(x: QTensor, norm: Norm) -> Affine:
    given = (norm.weight, 1.0), (norm.bias, 0.0), (norm.gains, 1.0)
    return Affine(gains_of(x), *(per_channel_of(n if t is None else t) for t, n in given))


@triton.jit
def _summed(
    x: Input, addend: Input, affine: Affine, index: tl.tuple, exists: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The real values of `x + addend` at `index`, with 0 where `mask` is false."""
    values = load_values(x, index, mask) * per_channel(affine.x_gains, index[1], exists)
    if addend is not None:
        values += load_values(addend, index, mask)
    return tl.where(mask, values, 0.0)


@triton.jit
def _finish(
    normal: tl.tensor,
    affine: Affine,
    epilogue_args: EpilogueArgs,
    out: Output,
    index: tl.tuple,
    exists: tl.tensor,
    mask: tl.tensor,
    place: tl.tuple,
) -> None:
    """Applies `affine` and the epilogue to the `normal` values of `index`. Stores at `place`."""
    gains = per_channel(affine.gains, index[1], exists)
    weight = per_channel(affine.weight, index[1], exists) * gains
    values = normal * weight + per_channel(affine.bias, index[1], exists) * gains
    values = apply_epilogue(
        values, per_channel(epilogue_args.slope, index[1], exists), epilogue_args, index, mask
    )
    tl.store(address(out.view, place), quantize(values, out, True), mask)


@triton.jit
def _layer_norm_kernel(
    x: Input,
    addend: Input,
    affine: Affine,
    out: Output,
    epilogue_args: EpilogueArgs,
    count: tl.tensor,
    m: tl.tensor,
    factors: tl.tuple,
    eps: tl.tensor,
    windows: tl.tuple,
    rms: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Normalizes each row of `x + addend` [B, m, C]: `(v - mean) / sqrt(variance + eps)`.

    `count` is B·m, and `factors` multiply to C. The mean, the variance and the result each take a
    pass over the row, which avoids the cancellation in `E[v²] - E[v]²`. The later passes read from
    the cache. With `rms`, the mean is taken to be 0.
    """
    channels = factors[0] * factors[1]
    flat = program(x.view, out.view) * tile.rows + tl.arange(0, tile.rows)[:, None]
    batch, row = divide(flat, m)
    pivots = tl.full((tile.rows, 1), 0.0, tl.float32)
    means = pivots
    if not rms:
        # Subtracting the first value makes a constant row exactly zero, however its mean rounds.
        zero = tl.full((1, 1), 0, tl.int32)
        pivots = _summed(x, addend, affine, (batch, zero, row, 0), zero == 0, flat < count)
        sums = tl.full((tile.rows, tile.columns), 0.0, tl.float32)
        for first in range(0, channels, tile.columns):
            c = first + tl.arange(0, tile.columns)[None, :]
            mask = (flat < count) & (c < channels)
            values = _summed(x, addend, affine, (batch, c, row, 0), c < channels, mask)
            sums += tl.where(mask, values - pivots, 0.0)
        means = tl.sum(sums, 1, keep_dims=True) / channels
    squares = tl.full((tile.rows, tile.columns), 0.0, tl.float32)
    for first in range(0, channels, tile.columns):
        c = first + tl.arange(0, tile.columns)[None, :]
        mask = (flat < count) & (c < channels)
        values = _summed(x, addend, affine, (batch, c, row, 0), c < channels, mask) - pivots - means
        squares += tl.where(mask, values * values, 0.0)
    to = destination(batch, row, m, windows)
    inverse = 1.0 / tl.sqrt_rn(tl.sum(squares, 1, keep_dims=True) / channels + scalar(eps))
    for first in range(0, channels, tile.columns):
        c = first + tl.arange(0, tile.columns)[None, :]
        index, mask = (batch, c, row, 0), (flat < count) & (c < channels)
        values = _summed(x, addend, affine, index, c < channels, mask) - pivots - means
        _finish(
            values * inverse,
            affine,
            epilogue_args,
            out,
            index,
            c < channels,
            mask,
            (to[0], c, to[1], 0),
        )


@triton.jit
def _locate(
    number: tl.tensor, pieces: tl.tensor, channels: tl.tensor, tile: tl.constexpr
) -> tl.tuple:
    """The image, the index of the block of pixels, and the channels [1, columns] of a program."""
    n, piece, across = unravel(number, pieces, (channels + (tile.columns - 1)) // tile.columns)
    return n, piece, across * tile.columns + tl.arange(0, tile.columns)[None, :]


@triton.jit
def _moments_kernel(
    x: Input,
    addend: Input,
    affine: Affine,
    moments: tl.tensor,
    pixel_factors: tl.tuple,
    channel_factors: tl.tuple,
    parts: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Stores partial moments of `x + addend` [N, C, S] in `moments` [N, C, parts, 2].

    A part is `tile.depth` tiles of pixels. Its moments are its mean and its sum of squared
    deviations from that mean.
    """
    pixels, channels = pixel_factors[0] * pixel_factors[1], channel_factors[0] * channel_factors[1]
    n, part, c = _locate(program(x.view, x.view), parts, channels, tile)
    start = part * (tile.rows * tile.depth)
    count = tl.minimum(pixels - start, tile.rows * tile.depth)
    corner = start + tl.full((1, 1), 0, tl.int32)
    pivots = _summed(x, addend, affine, (n, c, corner, 0), c < channels, c < channels)
    sums = tl.full((tile.rows, tile.columns), 0.0, tl.float32)
    for first in range(0, count, tile.rows):
        pixel = start + first + tl.arange(0, tile.rows)[:, None]
        mask = (pixel < pixels) & (c < channels)
        values = _summed(x, addend, affine, (n, c, pixel, 0), c < channels, mask)
        sums += tl.where(mask, values - pivots, 0.0)
    means = pivots + tl.sum(sums, 0, keep_dims=True) / count
    squares = tl.full((tile.rows, tile.columns), 0.0, tl.float32)
    for first in range(0, count, tile.rows):
        pixel = start + first + tl.arange(0, tile.rows)[:, None]
        mask = (pixel < pixels) & (c < channels)
        values = _summed(x, addend, affine, (n, c, pixel, 0), c < channels, mask) - means
        squares += tl.where(mask, values * values, 0.0)
    place = moments + 2 * ((n.to(tl.int64) * channels + c) * parts + part)
    tl.store(place, means, c < channels)
    tl.store(place + 1, tl.sum(squares, 0, keep_dims=True), c < channels)


@triton.jit
def _statistics_kernel(
    moments: tl.tensor,
    statistics: tl.tensor,
    entries: tl.tensor,
    parts: tl.tensor,
    lengths: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Combines a group's moments into `statistics`: its mean and `1 / sqrt(variance + eps)`.

    A program takes one group of one image, which has `entries` pairs of moments and `count`
    elements. `lengths` holds the number of pixels in a full part and in the last part.
    """
    group = tl.program_id(0).to(tl.int64)
    # Summing deviations from the first part's mean keeps the mean of a constant group exact.
    mean = tl.load(moments + 2 * group * entries)
    for step in tl.static_range(2):
        sums = tl.full((tile.columns,), 0.0, tl.float32)
        for first in range(0, entries, tile.columns):
            i = first + tl.arange(0, tile.columns)
            place = moments + 2 * (group * entries + i)
            length = tl.where(i % parts == parts - 1, scalar(lengths[1]), scalar(lengths[0]))
            offset = tl.load(place, i < entries, other=0.0) - mean
            term = length * offset
            if step == 1:
                term = term * offset + tl.load(place + 1, i < entries, other=0.0)
            sums += tl.where(i < entries, term, 0.0)
        if step == 0:
            mean += tl.sum(sums) / scalar(count)
    tl.store(statistics + 2 * group, mean)
    tl.store(
        statistics + 2 * group + 1, 1.0 / tl.sqrt_rn(tl.sum(sums) / scalar(count) + scalar(eps))
    )


@triton.jit
def _group_norm_kernel(
    x: Input,
    addend: Input,
    affine: Affine,
    out: Output,
    epilogue_args: EpilogueArgs,
    statistics: tl.tensor,
    pixel_factors: tl.tuple,
    channel_factors: tl.tuple,
    groups: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Normalizes `x + addend` [N, C, S] by the `statistics` [N, groups, 2] of its groups."""
    pixels, channels = pixel_factors[0] * pixel_factors[1], channel_factors[0] * channel_factors[1]
    pieces = (pixels + (tile.rows - 1)) // tile.rows
    n, piece, c = _locate(program(x.view, out.view), pieces, channels, tile)
    pixel = piece * tile.rows + tl.arange(0, tile.rows)[:, None]
    index, exists = (n, c, pixel, 0), c < channels
    place = statistics + 2 * (n.to(tl.int64) * groups + c // (channels // groups))
    mask = (pixel < pixels) & exists
    values = _summed(x, addend, affine, index, exists, mask) - tl.load(place, exists)
    _finish(
        values * tl.load(place + 1, exists), affine, epilogue_args, out, index, exists, mask, index
    )


def _operands(x: QTensor, addend: QTensor | None, norm: Norm, axes: Axes) -> tuple:
    return input_of(x, axes), addend and input_of(addend, axes), _affine(x, norm)


def layer_norm(
    norm: Norm,
    rms: bool,
    windows: Windows,
    x: QTensor,
    addend: QTensor | None,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    batch, m, channels = out.data.shape
    tile = tiles.whole_rows(channels)
    launch(
        _layer_norm_kernel,
        tile.programs(batch * m, 1),
        tile,
        out.data.device,
        *(
            *_operands(x, addend, norm, MATRIX),
            output_of(out, MATRIX),
            epilogue_args_of(epilogue, MATRIX),
        ),
        *(batch * m, m, with_unit(channels), float(norm.eps), windows and tuple(windows), rms),
    )


def group_norm(
    norm: Norm, groups: int, x: QTensor, addend: QTensor | None, epilogue: Epilogue, out: QTensor
) -> None:
    (batch, channels, pixels), device = out.data.shape, out.data.device
    tile = tiles.normalizing(pixels, channels, x.data.stride(1) < x.data.stride(2))
    operands, sizes = _operands(x, addend, norm, _PLANES), (with_unit(pixels), with_unit(channels))
    length = tile.rows * tile.depth
    parts, width = -(-pixels // length), channels // groups
    moments = scratch(out.data, [batch, channels, parts, 2], torch.float32)
    statistics = scratch(out.data, [batch, groups, 2], torch.float32)

    programs = batch * parts * tile.programs(1, channels)
    launch(_moments_kernel, programs, tile, device, *operands, moments, *sizes, parts)
    lengths = float(length), float(pixels - (parts - 1) * length)
    counts = width * parts, parts, lengths, float(width * pixels), float(norm.eps)
    launch(
        _statistics_kernel, batch * groups, tiles.Tile(1, 256), device, moments, statistics, *counts
    )
    ending = (
        output_of(out, _PLANES),
        epilogue_args_of(epilogue, _PLANES),
        statistics,
        *sizes,
        groups,
    )
    programs = batch * tile.programs(pixels, channels)
    launch(_group_norm_kernel, programs, tile, device, *operands, *ending)
