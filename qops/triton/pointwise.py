"""Elementwise work, including changes of layout."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import triton
import triton.language as tl

from qops.spec.values import Epilogue, QTensor
from qops.triton import tiles
from qops.triton.codes import (
    Input,
    Output,
    input_of,
    keeps_codes,
    load_values,
    output_of,
    requantize,
    scalar,
)
from qops.triton.epilogue import EpilogueArgs, epilogue_args_of, finish
from qops.triton.tiles import Extent
from qops.triton.tuning import launch_tuned
from qops.triton.views import Axes, View, address, divide, program, view_of, with_unit


def _words_of(table: Sequence[int]) -> tuple[int, ...]:
    """Packs a table into 64 kernel arguments of four entries each.

    Bits 0 and 40 are always set, so that each argument is an odd int64. Otherwise Triton would
    specialize on their values, and compile again for each table.
    """
    data = np.array(table).astype(np.uint8).view("<u4")
    return tuple(int(word) << 1 | 1 | 1 << 40 for word in data)


@triton.jit
def _look_up(codes: tl.tensor, table: tl.tuple) -> tl.tensor:
    """The entries of `codes` in a `table` from `_words_of`, each in the low byte of an int32.

    The table comes as kernel arguments, so a CUDA graph needs no memory to be kept alive for it.
    """
    words = tl.full((64,), 0, tl.int32)
    for i in tl.static_range(64):
        words = tl.where(tl.arange(0, 64) == i, (table[i] >> 1).to(tl.int32), words)
    index = codes.to(tl.int32) + (128 if codes.dtype == tl.int8 else 0)
    found = tl.gather(words, (index >> 2).reshape(index.numel), 0).reshape(index.shape)
    return found >> (index & 3) * 8


@triton.jit
def _pointwise_kernel(
    x: Input,
    factor: Input,
    slopes: View,
    table: tl.tuple,
    entries: tl.tensor,
    out: Output,
    epilogue_args: EpilogueArgs,
    planes: tl.tensor,
    second_size: tl.tensor,
    row_factors: tl.tuple,
    column_factors: tl.tuple,
    only_moves: tl.constexpr,
    keep: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """`out = epilogue(x * factor)`, or `table[x]`, for tensors [A, second_size, rows, columns].

    The first two axes are flattened into `planes`. With `only_moves`, `x` is only requantized. The
    compiler transposes any operand that is contiguous along the rows instead of the columns. A
    table with 16 bits on either side is too large for arguments, and is in memory at `entries`.
    """
    rows, columns = row_factors[0] * row_factors[1], column_factors[0] * column_factors[1]
    rest, across = divide(program(x.view, out.view), (columns + (tile.columns - 1)) // tile.columns)
    rest, down = divide(rest, (rows + (tile.rows - 1)) // tile.rows)
    plane = rest * tile.depth + tl.arange(0, tile.depth)[:, None, None]
    row = down * tile.rows + tl.arange(0, tile.rows)[None, :, None]
    column = across * tile.columns + tl.arange(0, tile.columns)[None, None, :]
    a, b = divide(plane, second_size)
    index, mask = (a, b, row, column), (plane < planes) & (row < rows) & (column < columns)
    if entries is not None:
        codes = tl.load(address(x.view, index), mask)
        lowest = codes.dtype.get_int_min_value()
        found = tl.load(entries + (codes.to(tl.int32) - lowest), mask)
        tl.store(address(out.view, index), found, mask)
    elif table is not None:
        found = _look_up(tl.load(address(x.view, index), mask), table)
        tl.store(address(out.view, index), found.to(out.view.data.dtype.element_ty), mask)
    elif only_moves:
        codes = tl.load(address(x.view, index), mask)
        tl.store(address(out.view, index), requantize(codes, x, out, keep), mask)
    else:
        values = load_values(x, index, mask)
        if factor is not None:
            values *= load_values(factor, index, mask)
        if slopes is not None:
            slope = tl.load(address(slopes, index), mask)
        else:
            slope = scalar(epilogue_args.slope[0])
        finish(values, slope, epilogue_args, out, index, mask)


def pointwise_4d(
    x: QTensor,
    factor: QTensor | None,
    epilogue: Epilogue,
    out: QTensor,
    table: Sequence[int] | None = None,
) -> None:
    """Launches the kernel on 4D tensors that all have one shape, the slope included.

    The dimensions must be ordered from `out`'s largest stride to its smallest.
    """
    shape = out.data.shape
    inputs = [operand.data for operand in (x, factor, epilogue.residual) if operand is not None]
    # Rows run along an axis in which an input is contiguous, or else along the longest one.
    crossing = [
        i for t in inputs if t.stride(3) > 1 for i in range(3) if t.stride(i) == 1 < shape[i]
    ]
    row_axis = crossing[0] if crossing else max(range(3), key=shape.__getitem__)
    a, b = (axis for axis in range(3) if axis != row_axis)
    axes, rows, columns = cast(Axes, (a, b, row_axis, 3)), shape[row_axis], shape[3]
    planes = shape[a] * shape[b]
    tile = tiles.elementwise(planes, rows, columns, bool(crossing))
    entries = None
    if table and torch.int16 in (x.data.dtype, out.data.dtype):
        table, entries = None, out.data.new_tensor(table)
    launch_tuned(
        _pointwise_kernel,
        Extent(-(-planes // tile.depth), rows, columns),
        tile,
        out.data,
        input_of(x, axes),
        factor and input_of(factor, axes),
        None if epilogue.slope is None else view_of(epilogue.slope, axes),
        table and _words_of(table),
        entries,
        output_of(out, axes),
        epilogue_args_of(epilogue, axes),
        planes,
        shape[b],
        with_unit(rows),
        with_unit(columns),
        factor is None and epilogue.is_identity,
        keeps_codes(x, out),
    )
