"""Matrix products of codes or floats: the tensor-core kernel, and the choice of `skinny` ones."""

import triton
import triton.language as tl
from torch import Tensor

from qops.spec.values import Epilogue, Prepared, QTensor
from qops.triton import devices, tiles
from qops.triton.codes import Input, Output, Weight, input_of, output_of, weight_of
from qops.triton.epilogue import (
    EpilogueArgs,
    channel_factors,
    epilogue_args_of,
    finish_sums,
    fold_clamp,
)
from qops.triton.launch import launch
from qops.triton.products import (
    add_parts,
    centre_weights,
    is_centred,
    loads_of,
    middle,
    phases,
    share_of,
    signed_zero_point,
    store_part,
    sum_products,
)
from qops.triton.repack import sum_rows
from qops.triton.skinny import MATRIX, one_column, small_nk
from qops.triton.tiles import Extent, Tile
from qops.triton.tuning import run_tuned
from qops.triton.views import View, address, corner, divide, program, view_of, with_unit


@triton.jit
def _gemm_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    epilogue_args: EpilogueArgs,
    m: tl.tensor,
    n_factors: tl.tuple,
    k_factors: tl.tuple,
    weight_sums: View,
    weight_is_centred: tl.constexpr,
    parts: tl.tensor,
    phase: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """`out[b] = epilogue(x[b] @ weight[b].T + bias)` on tensor cores, for codes or floats.

    `x` is [B, M, K], `weight` [B, N, K] and `out` [B, M, N], all viewed with the axes `MATRIX`.
    `weight_sums` holds the sum of each weight row's codes, or is None if the input's signed zero
    point is 0. See `products.phases` for `parts` and `phase`.
    """
    n, k = n_factors[0] * n_factors[1], k_factors[0] * k_factors[1]
    number, first, end = share_of(program(x.view, out.view), k, phase, tile)
    down, across = (m - 1) // tile.rows + 1, (n - 1) // tile.columns + 1
    batch, number = divide(number, down * across)
    first_row, first_column = corner(number, n, tile)
    row = first_row + tl.arange(0, tile.rows)[:, None]
    column = first_column + tl.arange(0, tile.columns)
    rows = (address(x.view, (batch, 0, row, 0)), row < m)
    if phase == "rest":
        sums = add_parts(parts, tile)
    else:
        columns = (address(weight.view, (batch, 0, column[:, None], 0)), column[:, None] < n)
        sums = sum_products(x.view, rows, weight.view, columns, (first, end), k, tile)
    if phase == "part":
        store_part(parts, sums, tile)
    else:
        if not weight_is_centred:
            sums = centre_weights(sums, x, rows, weight, column, column < n, k)
        column, exists = column[None, :], column[None, :] < n
        if weight_sums is not None:
            totals = tl.load(address(weight_sums, (batch, column, 0, 0)), exists)
            sums -= signed_zero_point(x) * (totals - k * middle(weight.view.data.dtype))
        factors = channel_factors(x, weight, epilogue_args, out, column, exists)
        finish_sums(sums, factors, epilogue_args, out, (batch, column, row, 0), (row < m) & exists)


def _sums_of(weight: QTensor) -> View:
    if isinstance(weight, Prepared):
        return view_of(weight.sums, (None, 0, None, None))
    return view_of(sum_rows(weight.data, MATRIX), (0, 1, None, None))


def gemm_of_bytes(
    x: QTensor, weight: QTensor, bias: Tensor | None, epilogue: Epilogue, out: QTensor
) -> None:
    """`gemm` for an 8-bit or float `x`. `qops.triton.wide` builds the int16 case on it."""
    (batches, m, n), k = out.data.shape, x.data.shape[2]
    epilogue, out = fold_clamp(epilogue, out)
    if n == 1 and (k > 16 or batches > 1):
        return one_column(x, weight, bias, epilogue, out)
    if n <= 8 and k <= 16:
        return small_nk(x, weight, bias, epilogue, out)
    rows, columns = input_of(x, MATRIX), weight_of(weight, bias, MATRIX)
    operands = rows, columns, output_of(out, MATRIX), epilogue_args_of(epilogue, MATRIX)
    centring = None if is_centred(x) else _sums_of(weight), is_centred(weight)
    arguments = *operands, m, with_unit(n), with_unit(k), *centring

    def run(tile: Tile) -> None:
        for programs, *phase in phases(out.data, batches * tile.programs(m, n), tile):
            launch(_gemm_kernel, programs, tile, out.data.device, *arguments, *phase)

    gpu, extent = devices.describe(out.data.device), Extent(batches, m, n, k)
    loads = loads_of(rows.view, k), loads_of(columns.view, k)
    choices = tiles.tensor_core(gpu, extent, k, *loads, x.data.element_size())
    run_tuned("gemm_kernel", extent, choices, x.data.dtype, out.data, run)
