"""Padding, as a gather along each dimension."""

from collections.abc import Sequence

import triton
import triton.language as tl

from qops.spec.values import QTensor
from qops.triton import tiles
from qops.triton.codes import (
    Input,
    Output,
    input_of,
    keeps_codes,
    output_of,
    quantize,
    requantize,
    scalar,
)
from qops.triton.launch import launch
from qops.triton.views import address, corner, divide, program, unravel, with_unit


@triton.jit
def _source(index: tl.tensor, start: tl.tensor, size: tl.tensor, mode: tl.constexpr) -> tl.tuple:
    """The input index that the output `index` reads, and whether it lay inside to begin with."""
    index -= start
    inside = (index >= 0) & (index < size)
    if mode == "reflect":
        index = tl.minimum(tl.abs(index), 2 * (size - 1) - index)
    elif mode == "replicate":
        index = tl.minimum(tl.maximum(index, 0), size - 1)
    elif mode == "circular":
        index = tl.where(index < 0, index + size, tl.where(inside, index, index - size))
    return index, inside


@triton.jit
def _pad_kernel(
    x: Input,
    out: Output,
    outer_strides: tl.tuple,
    starts: tl.tuple,
    sizes: tl.tuple,
    padded: tl.tuple,
    rows: tl.tensor,
    column_factors: tl.tuple,
    value: tl.tensor,
    mode: tl.constexpr,
    pads_columns: tl.constexpr,
    keep: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Pads `x` [outer, *sizes] to `out` [outer, *padded], in which `x` begins at `starts`.

    The four padded axes are in the result's memory order. A tile's columns run along the innermost,
    and its rows along all the others. Views have only four axes, so the strides of `outer` come
    separately.
    """
    columns = column_factors[0] * column_factors[1]
    first_row, first_column = corner(program(x.view, out.view), columns, tile)
    row = first_row + tl.arange(0, tile.rows)[:, None]
    column = first_column + tl.arange(0, tile.columns)[None, :]
    rest, b, c = unravel(row, padded[1], padded[2])
    outer, a = divide(rest, padded[0])
    mask = (row < rows) & (column < columns)
    i, has_i = _source(a, starts[0], sizes[0], mode)
    j, has_j = _source(b, starts[1], sizes[1], mode)
    k, has_k = _source(c, starts[2], sizes[2], mode)
    source, inside = column, mask & has_i & has_j & has_k
    if pads_columns:
        source, has_column = _source(column, starts[3], sizes[3], mode)
        inside &= has_column
    place = address(x.view, (i, j, k, source)) + outer.to(tl.int64) * outer_strides[0]
    result = requantize(tl.load(place, inside if mode == "constant" else mask), x, out, keep)
    if mode == "constant":
        result = tl.where(inside, result, quantize(scalar(value), out, True))
    place = address(out.view, (a, b, c, column)) + outer.to(tl.int64) * outer_strides[1]
    tl.store(place, result, mask)


def pad(x: QTensor, starts: Sequence[int], mode: str, value: float, out: QTensor) -> None:
    order = sorted(range(1, 5), key=lambda dim: (out.data.shape[dim] > 1, -out.data.stride()[dim]))
    axes = order[0], order[1], order[2], order[3]
    sizes, padded = (tuple(each.data.shape[dim] for dim in order) for each in (x, out))
    rows, columns = out.data.numel() // padded[3], padded[3]
    tile, starts = (
        tiles.elementwise(1, rows, columns, False),
        tuple(starts[dim - 1] for dim in order),
    )
    launch(
        _pad_kernel,
        tile.programs(rows, columns),
        tile,
        out.data.device,
        *(input_of(x, axes), output_of(out, axes)),
        tuple(each.data.stride(0) * (len(each.data) > 1) for each in (x, out)),
        *(starts, sizes, padded, rows, with_unit(columns), float(value), mode),
        *(starts[3] != 0 or sizes[3] != columns, keeps_codes(x, out)),
    )
