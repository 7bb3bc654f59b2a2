"""Matrix products so narrow that reading `x` bounds their speed, so they use no tensor cores.

They multiply "words": four codes packed into an int32, with one `dp4a` instruction, or one float.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from qops.spec.values import Epilogue, QTensor
from qops.triton import tiles
from qops.triton.codes import (
    Input,
    Output,
    Weight,
    input_of,
    output_of,
    per_channel,
    scalar,
    weight_of,
)
from qops.triton.columns import columns_of
from qops.triton.epilogue import EpilogueArgs, channel_factors, epilogue_args_of, finish_sums
from qops.triton.packed import dot
from qops.triton.products import loads_of, sum_type
from qops.triton.tiles import Extent
from qops.triton.tuning import launch_tuned
from qops.triton.views import Axes, View, corner, divide, offsets, program, with_unit

# The axes with which kernels view [batch, row, column]: (batch, column, row, unused). That puts the
# channels on axis 1, as in an image.
MATRIX: Axes = (0, 2, 1, None)


def _words(x: Tensor) -> int:
    """The number of words in each row of `x`."""
    return x.shape[2] if x.is_floating_point() else -(-x.shape[2] // 4)


@triton.jit
def _load_words(
    view: View,
    batch: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    word: tl.tensor,
    k: tl.tensor,
    loads: tl.constexpr,
) -> tl.tensor:
    """Loads the words with the indices `word` from each row. Elements from `k` on read as 0."""
    if view.data.dtype.element_ty.is_floating():
        place = view.data + offsets(view, batch, word, row, 0)
        words = tl.load(place, mask & (word < k), other=0.0).to(tl.float32)
    elif loads == "words":
        first = view.data.to(tl.pointer_type(tl.int32)) + offsets(view, batch, 0, row, 0) // 4
        words = tl.load(first + word, mask & (word < k // 4), other=0)
    else:
        words = 0
        for byte in tl.static_range(4):
            place = view.data + offsets(view, batch, word * 4 + byte, row, 0)
            codes = tl.load(place, mask & (word * 4 + byte < k), other=0)
            words |= codes.to(tl.uint8, bitcast=True).to(tl.int32) << (8 * byte)
    return words


@triton.jit
def _small_nk_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    epilogue_args: EpilogueArgs,
    m: tl.tensor,
    n: tl.constexpr,
    k: tl.constexpr,
    fold: tl.constexpr,
    x_loads: tl.constexpr,
    weight_loads: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """`out = epilogue(x @ weight.T + bias)` for `x` [B, m, k] and `weight` [B, n, k].

    With n ≤ 8 and k ≤ 16, a program holds the whole weight. `out` and the residual are viewed as
    [B, m / fold, fold·n], so that the stores are wide.
    """
    x_type: tl.constexpr = x.view.data.dtype.element_ty
    w_type: tl.constexpr = weight.view.data.dtype.element_ty
    batch, block = divide(program(x.view, out.view), (m + (tile.rows - 1)) // tile.rows)
    row = block * tile.rows + tl.arange(0, tile.rows)[:, None]
    word = tl.arange(0, tile.depth)[None, :]
    x_words = columns_of(_load_words(x.view, batch, row, row < m, word, k, x_loads))
    column = tl.arange(0, tile.columns)[:, None]
    w_words = columns_of(_load_words(weight.view, batch, column, column < n, word, k, weight_loads))

    sums = tl.full((tile.rows, tile.columns), 0, sum_type(x_type))
    if not x_type.is_floating():
        ones = tl.full((), 0x01010101, tl.int32)
        x_sums = tl.full((tile.rows,), 0, tl.int32)
        w_sums = tl.full((tile.columns,), 0, tl.int32)
        for i in tl.static_range(len(x_words)):
            x_sums = dot(x_words[i], x_type, ones, tl.int8, x_sums)
            w_sums = dot(w_words[i], w_type, ones, tl.int8, w_sums)
        channel = tl.arange(0, tile.columns)[None, :]
        x_zero = scalar(x.zero_point).to(tl.int32)
        w_zero = per_channel(weight.zero_point, channel, channel < n, tl.int32)
        sums = x_zero * (k * w_zero - w_sums[None, :]) - x_sums[:, None] * w_zero
    for i in tl.static_range(len(x_words)):
        sums = dot(x_words[i][:, None], x_type, w_words[i][None, :], w_type, sums)

    row = block * (tile.rows // fold) + tl.arange(0, tile.rows // fold)[:, None]
    column = tl.arange(0, fold * tile.columns)[None, :]
    channel = column % tile.columns
    sums = sums.reshape(tile.rows // fold, fold * tile.columns)
    factors = channel_factors(x, weight, epilogue_args, out, channel, channel < n)
    mask = (row < m // fold) & (column < fold * n)
    finish_sums(sums, factors, epilogue_args, out, (batch, column, row, 0), mask)


def small_nk(
    x: QTensor, weight: QTensor, bias: Tensor | None, epilogue: Epilogue, out: QTensor
) -> None:
    (batches, m, n), k = out.data.shape, x.data.shape[2]
    tile, residual = tiles.small_nk(n, _words(x.data)), epilogue.residual
    fold = max(1, 16 // (tile.columns * out.data.element_size()))
    dense = out.data.is_contiguous() and (residual is None or residual.data.is_contiguous())
    if dense and n == tile.columns and m % fold == 0:
        out = out.with_data(out.data.view(batches, -1, fold * n))
        if residual is not None:
            residual = residual.with_data(residual.data.view(out.data.shape))
            epilogue = replace(epilogue, residual=residual)
    else:
        fold = 1
    rows, columns = input_of(x, MATRIX), weight_of(weight, bias, MATRIX)
    launch_tuned(
        _small_nk_kernel,
        Extent(batches, m, n),
        tile,
        out.data,
        *(rows, columns, output_of(out, MATRIX), epilogue_args_of(epilogue, MATRIX)),
        *(m, n, k, fold, loads_of(rows.view, k), loads_of(columns.view, k)),
    )


@triton.jit
def _one_column_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    epilogue_args: EpilogueArgs,
    batches: tl.tensor,
    m: tl.tensor,
    k_factors: tl.tuple,
    x_loads: tl.constexpr,
    weight_loads: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A batched matrix-vector product of `x` [B, m, K] and `weight` [B, 1, K] into `out` [B, m, 1].

    A tile is [batch, row, word].
    """
    x_type: tl.constexpr = x.view.data.dtype.element_ty
    w_type: tl.constexpr = weight.view.data.dtype.element_ty
    k = k_factors[0] * k_factors[1]
    first_batch, first_row = corner(program(x.view, out.view), m, tile)
    batch = first_batch + tl.arange(0, tile.rows)[:, None, None]
    row = first_row + tl.arange(0, tile.columns)[None, :, None]
    mask = (batch < batches) & (row < m)
    x_zero, w_zero = scalar(x.zero_point).to(tl.int32), scalar(weight.zero_point[0]).to(tl.int32)
    ones, zero = tl.full((), 0x01010101, tl.int32), tl.full((), 0, tl.int32)
    sums = tl.full((tile.rows, tile.columns, tile.depth), 0, sum_type(x_type))
    for start in range(0, k if x_type.is_floating() else (k + 3) // 4, tile.depth):
        word = start + tl.arange(0, tile.depth)[None, None, :]
        a = _load_words(x.view, batch, row, mask, word, k, x_loads)
        b = _load_words(weight.view, batch, 0, batch < batches, word, k, weight_loads)
        sums = dot(a, x_type, b, w_type, sums)
        if not x_type.is_floating():
            sums -= w_zero * dot(a, x_type, ones, tl.int8, zero)
            sums -= x_zero * dot(b, w_type, ones, tl.int8, zero)
    total = tl.sum(sums, 2, keep_dims=True) + k * x_zero * w_zero
    factors = channel_factors(x, weight, epilogue_args, out, zero, zero == 0)
    finish_sums(total, factors, epilogue_args, out, (batch, 0, row, 0), mask)


def one_column(
    x: QTensor, weight: QTensor, bias: Tensor | None, epilogue: Epilogue, out: QTensor
) -> None:
    batches, m, k = x.data.shape
    tile = tiles.one_column(m, _words(x.data))
    rows, columns = input_of(x, MATRIX), weight_of(weight, bias, MATRIX)
    launch_tuned(
        _one_column_kernel,
        Extent(1, batches, m),
        tile,
        out.data,
        *(rows, columns, output_of(out, MATRIX), epilogue_args_of(epilogue, MATRIX)),
        *(batches, m, with_unit(k), loads_of(rows.view, k), loads_of(columns.view, k)),
    )
