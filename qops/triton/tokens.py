"""A GEMM that first quantizes each row (token) of its float input by that row's own range.

The GEMM itself takes a single zero point, so it is given `qmin`. One extra input row of ones makes
it also return the sum of each filter, with which a last kernel corrects each row's zero point.
"""

import triton
import triton.language as tl
from torch import Tensor

from qops.spec.kernels import Rounding
from qops.spec.values import NO_EPILOGUE, Epilogue, QTensor
from qops.triton import tiles
from qops.triton.codes import Output, output_of, per_channel, per_channel_of
from qops.triton.epilogue import EpilogueArgs, epilogue_args_of, finish
from qops.triton.gemm import gemm_of_bytes
from qops.triton.launch import launch, scratch
from qops.triton.skinny import MATRIX
from qops.triton.views import View, address, corner, program, view_of, with_unit

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _round_tokens_kernel(
    x: View,
    codes: Output,
    scales: tl.tensor,
    offsets: tl.tensor,
    m: tl.tensor,
    k_factors: tl.tuple,
    eps: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Quantizes each row of `x` [1, m, K] into `codes` [1, m + 1, K], whose last row is `qmin + 1`.

    It stores each row's scale in `scales`, and its zero point minus `qmin` in `offsets`. NaN counts
    as inf in a row's range.
    """
    k = k_factors[0] * k_factors[1]
    row = program(x, codes.view) * tile.rows + tl.arange(0, tile.rows)[:, None]
    lows = tl.full((tile.rows, tile.columns), 0.0, tl.float32)
    highs = tl.full((tile.rows, tile.columns), 0.0, tl.float32)
    for first in range(0, k, tile.columns):
        column = first + tl.arange(0, tile.columns)[None, :]
        values = tl.load(address(x, (0, column, row, 0)), (row < m) & (column < k), other=0.0)
        values = tl.where(values == values, values, _INFINITY)
        lows, highs = tl.minimum(lows, values), tl.maximum(highs, values)
    low, high = tl.min(lows, 1, keep_dims=True), tl.max(highs, 1, keep_dims=True)
    qmin, qmax = tl.cast(codes.low, tl.float32), tl.cast(codes.high, tl.float32)
    scale = tl.maximum(tl.div_rn(high - low, qmax - qmin), tl.cast(eps, tl.float32))
    low, high = tl.div_rn(low, scale), tl.div_rn(high, scale)
    zero_point = tl.where((qmin + low) + (qmax + high) > 0, qmin - low, qmax - high)
    # Adding 1.5 × 2**23, or 1.5 × 2**52 in fp64, rounds half to even.
    zero_point = (tl.minimum(tl.maximum(zero_point, qmin), qmax) + 12582912.0) - 12582912.0
    tl.store(scales + row, tl.where(scale < _INFINITY, scale, float("nan")), row < m)
    tl.store(offsets + row, zero_point - qmin, row < m)

    inverse, ones_place = 1.0 / scale.to(tl.float64), tl.full((), 1.5 * 2**52, tl.float64)
    for first in range(0, k, tile.columns):
        column = first + tl.arange(0, tile.columns)[None, :]
        values = tl.load(address(x, (0, column, row, 0)), (row < m) & (column < k), other=0.0)
        rounded = values.to(tl.float64) * inverse + zero_point.to(tl.float64) + ones_place
        result = rounded.to(tl.int64, bitcast=True).to(tl.int32)
        result = tl.minimum(tl.maximum(result, qmin.to(tl.int32)), qmax.to(tl.int32))
        result = tl.where(row < m, result, qmin.to(tl.int32) + 1)
        place = address(codes.view, (0, column, row, 0))
        tl.store(place, result.to(place.dtype.element_ty), (row <= m) & (column < k))


@triton.jit
def _finish_tokens_kernel(
    sums: View,
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tuple,
    out: Output,
    epilogue_args: EpilogueArgs,
    m: tl.tensor,
    n_factors: tl.tuple,
    tile: tl.constexpr,
) -> None:
    """`out[i] = epilogue((sums[i] - offsets[i] * sums[m]) * scales[i] + bias)` for each row i < m.

    `sums` is [1, m + 1, N], and `out` is [1, m, N].
    """
    n = n_factors[0] * n_factors[1]
    first_row, first_column = corner(program(sums, out.view), n, tile)
    row = first_row + tl.arange(0, tile.rows)[:, None]
    column = first_column + tl.arange(0, tile.columns)[None, :]
    index, exists = (0, column, row, 0), column < n
    totals = tl.load(address(sums, (0, column, m, 0)), exists)
    values = tl.load(address(sums, index), (row < m) & exists)
    values = tl.fma(totals, -tl.load(offsets + row, row < m), values)
    values = values * tl.load(scales + row, row < m) + per_channel(bias, column, exists)
    finish(
        values,
        per_channel(epilogue_args.slope, column, exists),
        epilogue_args,
        out,
        index,
        (row < m) & exists,
    )


def gemm_of_tokens(
    x: Tensor,
    rounding: Rounding,
    weight: QTensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    (_, m, k), n = x.shape, out.data.shape[2]
    codes = QTensor(scratch(x, [1, m + 1, k], rounding.dtype), rounding.qparams(1.0, rounding.qmin))
    rows = scratch(x, [m], x.dtype), scratch(x, [m], x.dtype)
    sums = scratch(x, [1, m + 1, n], x.dtype)

    tile = tiles.whole_rows(k)
    arguments = view_of(x, MATRIX), output_of(codes, MATRIX), *rows, m, with_unit(k), rounding.eps
    launch(_round_tokens_kernel, tile.programs(m + 1, 1), tile, x.device, *arguments)
    gemm_of_bytes(codes, weight, None, NO_EPILOGUE, QTensor(sums))
    tile = tiles.elementwise(1, m, n, False)
    launch(
        _finish_tokens_kernel,
        tile.programs(m, n),
        tile,
        x.device,
        *(view_of(sums, MATRIX), *rows, per_channel_of(0.0 if bias is None else bias)),
        *(output_of(out, MATRIX), epilogue_args_of(epilogue, MATRIX), m, with_unit(n)),
    )
