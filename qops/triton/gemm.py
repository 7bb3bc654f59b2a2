"""Matrix products of codes, or of floats of one type: the shape picks one of three kernels."""

import triton
import triton.language as tl
from torch import Tensor

from qops.ops.values import Epilogue, QTensor
from qops.triton import devices, tiles
from qops.triton.codes import Input, Output, Weight, input_of, output_of, per_channel, weight_of
from qops.triton.epilogue import Tail, finish, tail_of
from qops.triton.products import as_rows, is_centred, loads_of, real_values, sum_products
from qops.triton.skinny import MATRIX, one_column, small_nk
from qops.triton.tiles import Extent
from qops.triton.tuning import launch_tuned
from qops.triton.views import corner, divide, offsets, program, with_unit


@triton.jit
def _gemm_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    tail: Tail,
    m: tl.tensor,
    n_factors: tl.tuple,
    k_factors: tl.tuple,
    x_is_centred: tl.constexpr,
    weight_is_centred: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    n, k = n_factors[0] * n_factors[1], k_factors[0] * k_factors[1]
    down, across = (m - 1) // tile.rows + 1, (n - 1) // tile.columns + 1
    batch, number = divide(program(x.view, out.view), down * across)
    first_row, first_column = corner(number, n, tile)
    row = as_rows(first_row + tl.arange(0, tile.rows), tile)
    column = first_column + tl.arange(0, tile.columns)
    rows = (x.view.data + offsets(x.view, batch, 0, row, 0), row < m)
    filters = weight.view.data + offsets(weight.view, batch, 0, column, 0)
    has_column = column < n
    sums = sum_products(
        x,
        rows,
        weight,
        filters,
        column,
        has_column,
        k,
        k,
        None,
        x_is_centred,
        weight_is_centred,
        tile,
    )
    row = first_row + tl.arange(0, tile.rows)[:, None]
    column, has_column = column[None, :], has_column[None, :]
    values = real_values(sums, x, weight, column, has_column)
    slope = per_channel(tail.slope, column, has_column)
    finish(values, slope, tail, out, (batch, column, row, 0), (row < m) & has_column)


def gemm(
    x: QTensor, weight: QTensor, bias: Tensor | None, epilogue: Epilogue, out: QTensor
) -> None:
    (batches, m, n), k = out.data.shape, x.data.shape[2]
    if n == 1 and (k > 16 or batches > 1):
        return one_column(x, weight, bias, epilogue, out)
    if n <= 8 and k <= 16:
        return small_nk(x, weight, bias, epilogue, out)
    rows, columns = input_of(x, MATRIX), weight_of(weight, bias, MATRIX)
    architecture = devices.architecture(out.data.device)
    loads = loads_of(rows.view, k), loads_of(columns.view, k)
    tile = tiles.tensor_core(architecture, batches, m, n, k, k, *loads, x.data.element_size())
    launch_tuned(
        _gemm_kernel,
        Extent(batches, m, n, k),
        tile,
        out.data,
        *(rows, columns, output_of(out, MATRIX), tail_of(epilogue, MATRIX)),
        *(m, with_unit(n), with_unit(k), is_centred(x), is_centred(weight)),
    )
