"""A GEMM that first quantizes its float input by the input's own range.

The range, the scale and the zero point stay on the device, so the host never waits for them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qops.spec.kernels import Rounding
from qops.spec.values import NO_EPILOGUE, Epilogue, QTensor
from qops.triton import tiles
from qops.triton.codes import Output, output_of
from qops.triton.gemm import gemm_of_bytes
from qops.triton.launch import launch, scratch
from qops.triton.pointwise import pointwise_4d
from qops.triton.tokens import gemm_of_tokens
from qops.triton.views import View, address, corner, program, view_of, with_unit

# At most this many programs each find the range of a share of the tensor.
_SHARES = tl.constexpr(512)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _range_kernel(
    x: View,
    ranges: tl.tensor,
    m: tl.tensor,
    k_factors: tl.tuple,
    count: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Finds partial minima and maxima of `x` [1, m, k], which has `count` tiles.

    Each program reduces every `num_programs`-th tile. `ranges` is [2, _SHARES], with the minima
    before the maxima. Every range includes 0, and NaN counts as inf.
    """
    k = k_factors[0] * k_factors[1]
    low = tl.full((tile.rows, tile.columns), 0.0, tl.float32)
    high = tl.full((tile.rows, tile.columns), 0.0, tl.float32)
    for first in range(0, count, tl.num_programs(0)):
        first_row, first_column = corner(first + program(x, x), k, tile)
        row = first_row + tl.arange(0, tile.rows)[:, None]
        column = first_column + tl.arange(0, tile.columns)[None, :]
        values = tl.load(address(x, (0, row, column, 0)), (row < m) & (column < k), other=0.0)
        values = tl.where(values == values, values, _INFINITY)
        low, high = tl.minimum(low, values), tl.maximum(high, values)
    tl.store(ranges + tl.program_id(0), tl.min(low))
    tl.store(ranges + _SHARES + tl.program_id(0), tl.max(high))


@triton.jit
def _parameters_kernel(
    ranges: tl.tensor,
    shares: tl.tensor,
    codes: Output,
    eps: tl.tensor,
    symmetric: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Reduces the partial `ranges`, and stores the scale and the zero point of `codes`.

    It runs as one program. See `Rounding` for the formulas.
    """
    share = tl.arange(0, _SHARES)
    low = tl.min(tl.load(ranges + share, share < shares, other=0.0))
    high = tl.max(tl.load(ranges + _SHARES + share, share < shares, other=0.0))
    qmin, qmax = tl.cast(codes.low, tl.float32), tl.cast(codes.high, tl.float32)
    if symmetric:
        scale = tl.div_rn(tl.maximum(-low, high), (qmax - qmin) * 0.5)
    else:
        scale = tl.div_rn(high - low, qmax - qmin)
    is_finite = scale < _INFINITY
    scale = tl.where(is_finite, tl.maximum(scale, tl.cast(eps, tl.float32)), float("nan"))
    # Adding 1.5 × 2**23 rounds half to even.
    below = (tl.div_rn(low, scale) + 12582912.0) - 12582912.0
    middle: tl.constexpr = 128.0 if codes.view.data.dtype.element_ty == tl.uint8 else 0.0
    zero_point = tl.where(is_finite & (not symmetric), tl.minimum(qmin - below, qmax), middle)
    tl.store(codes.scale, scale)
    tl.store(codes.zero_point, zero_point.to(tl.int32))


def _rounded(x: Tensor, rounding: Rounding) -> QTensor:
    """Quantizes `x` in three launches: for its range, for its parameters and for its codes."""
    _, m, k = x.shape
    parameters = rounding.qparams(scratch(x, [1], x.dtype), scratch(x, [1], torch.int32))
    codes = QTensor(scratch(x, x.shape, rounding.dtype), parameters)
    axes, tile = (0, 1, 2, None), tiles.elementwise(1, m, k, False)
    source, target, count = view_of(x, axes), output_of(codes, axes), tile.programs(m, k)
    ranges, shares = scratch(x, [2 * _SHARES.value], x.dtype), min(count, _SHARES.value)
    launch(_range_kernel, shares, tile, x.device, source, ranges, m, with_unit(k), count)
    scalars = rounding.eps, rounding.symmetric
    launch(_parameters_kernel, 1, tiles.Tile(1, 1), x.device, ranges, shares, target, *scalars)
    pointwise_4d(QTensor(x[None]), None, NO_EPILOGUE, codes.with_data(codes.data[None]))
    return codes


def dynamic_gemm(
    x: Tensor,
    rounding: Rounding,
    weight: QTensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    if rounding.per_row:
        return gemm_of_tokens(x, rounding, weight, bias, epilogue, out)
    gemm_of_bytes(_rounded(x, rounding), weight, bias, epilogue, out)
