"""Attention with an online softmax, as in FlashAttention, so that no score is stored to memory.

Scores are exact int8 products. The probabilities are never quantized to int8. They multiply the
values in float16, which holds every code minus its zero point exactly. A 16-bit code takes a
float16 product for each of its bytes.
"""

import triton
import triton.language as tl
from torch import Tensor

from qops.spec.kernels import Scoring
from qops.spec.values import QTensor
from qops.spec.windows import Windows
from qops.triton import tiles
from qops.triton.codes import (
    Input,
    Output,
    centred,
    input_of,
    output_of,
    per_channel,
    per_channel_of,
    quantize,
    scalar,
)
from qops.triton.launch import launch
from qops.triton.products import multiply, signed, signed_zero_point
from qops.triton.views import View, address, divide, program, unravel, view_of, with_unit
from qops.triton.windows import destination

_LOWEST = tl.constexpr(-3.4028234663852886e38)
# Probabilities are scaled by 2**14, so that small ones do not become subnormal in float16. The
# division by their total cancels the factor.
_LIFT = tl.constexpr(14.0)


@triton.jit
def _load_signed(x: Input, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """Loads codes as int8, with 0 where `mask` is false."""
    codes = signed(tl.load(address(x.view, index), mask))
    return tl.where(mask, codes, tl.full((), 0, tl.int8))


@triton.jit
def _load_bytes(x: Input, index: tl.tuple, mask: tl.tensor) -> tl.tuple:
    """Loads `codes - zero_point` as 256 * high + low in float16, with 0 where `mask` is false."""
    steps = tl.where(mask, centred(tl.load(address(x.view, index), mask), scalar(x.zero_point)), 0)
    high = tl.floor(steps * (1 / 256) + 0.5)
    return high.to(tl.float16), (steps - 256 * high).to(tl.float16)


@triton.jit
def _weighted(
    weights: tl.tensor, values: tl.tensor, sums: tl.tensor, is_fine: tl.constexpr
) -> tl.tensor:
    """`sums + weights @ values`. With `is_fine`, the weights' float16 error is added back."""
    halves = weights.to(tl.float16)
    sums = tl.dot(halves, values, sums)
    if is_fine:
        sums = tl.dot((weights - halves.to(tl.float32)).to(tl.float16), values, sums)
    return sums


@triton.jit
def _attention_kernel(
    query: Input,
    key: Input,
    value: Input,
    out: Output,
    bias: View,
    mask: View,
    gains: tl.tuple,
    periods: tl.tuple,
    windows: tl.tuple,
    heads: tl.tensor,
    sharing: tl.tensor,
    length: tl.tensor,
    key_factors: tl.tuple,
    depth_factors: tl.tuple,
    width_factors: tl.tuple,
    scale: tl.tensor,
    is_causal: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """`out = (softmax(scale * query @ key.mT + bias + mask) @ value) * gains`.

    `query` is [B, H, L, D], `key` [B, G, S, D], `value` [B, G, S, E] and `out` [B, H, L, E].
    `sharing` is H / G, and `periods` holds the batch sizes of `bias` and `mask`. A program takes
    `tile.rows` queries of one head, and loops over the keys.

    An 8-bit key's zero point is ignored: it shifts a whole row of scores, which a softmax cancels.
    """
    keys, depth = key_factors[0] * key_factors[1], depth_factors[0] * depth_factors[1]
    width = width_factors[0] * width_factors[1]
    pieces = (length + (tile.rows - 1)) // tile.rows
    b, h, piece = unravel(program(query.view, out.view), heads, pieces)
    shared = divide(h, sharing)[0]
    row = piece * tile.rows + tl.arange(0, tile.rows)[:, None]
    d = tl.arange(0, tile.depth)[None, :]
    are_wide: tl.constexpr = (
        tl.int16 == query.view.data.dtype.element_ty or tl.int16 == key.view.data.dtype.element_ty
    )
    if are_wide:
        queries = _load_bytes(query, (b, h, row, d), (row < length) & (d < depth))
    else:
        queries = _load_signed(query, (b, h, row, d), (row < length) & (d < depth))
    factor = scalar(scale) * scalar(query.scale) * scalar(key.scale)

    highest = tl.full((tile.rows, 1), _LOWEST, tl.float32)
    totals = tl.full((tile.rows, 1), 0.0, tl.float32)
    sums = tl.full((tile.rows, tile.depth), 0.0, tl.float32)
    end = keys
    if is_causal:
        end = tl.minimum(keys, (piece + 1) * tile.rows)
    for first in range(0, end, tile.columns):
        column = first + tl.arange(0, tile.columns)
        index, exists = (b, shared, column[:, None], d), column[:, None] < keys
        if are_wide:
            high, low = _load_bytes(key, index, exists & (d < depth))
            products = tl.dot(queries[0], low.T, 256 * tl.dot(queries[0], high.T))
            products = tl.dot(queries[1], low.T, 256 * tl.dot(queries[1], high.T, products))
        else:
            codes = _load_signed(key, index, exists & (d < depth))
            products = multiply(queries, codes, tl.full((tile.rows, tile.columns), 0, tl.int32))
            products -= (signed_zero_point(query) * tl.sum(codes.to(tl.int32), 1))[None, :]
        scores = products.to(tl.float32) * factor
        seen = (row < length) & (column[None, :] < keys)
        if bias is not None:
            place = address(bias, (divide(b, periods[0])[1], h, row, column[None, :]))
            scores += tl.load(place, seen, other=0.0)
        if mask is not None:
            place = address(mask, (divide(b, periods[1])[1], h, row, column[None, :]))
            scores += tl.load(place, seen, other=0.0)
        if is_causal:
            seen &= column[None, :] <= row
        scores = tl.where(seen, scores, float("-inf"))

        higher = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
        fading = tl.exp2((highest - higher) * 1.4426950408889634)
        weights = tl.exp2((scores - higher) * 1.4426950408889634 + _LIFT)
        highest, totals = higher, totals * fading + tl.sum(weights, 1, keep_dims=True)
        if value.view.data.dtype.element_ty == tl.int16:
            high, low = _load_bytes(value, index, exists & (d < width))
            upper = _weighted(weights, high, tl.full(sums.shape, 0.0, tl.float32), True)
            sums = _weighted(weights, low, sums * fading + 256 * upper, True)
        else:
            codes = tl.load(address(value.view, index), exists & (d < width))
            values = centred(codes, scalar(value.zero_point)).to(tl.float16)
            is_fine: tl.constexpr = out.view.data.dtype.element_ty.primitive_bitwidth > 8
            sums = _weighted(weights, values, sums * fading, is_fine)

    result = sums * (scalar(value.scale) / tl.where(totals == 0, 1.0, totals))
    result *= per_channel(gains, h * width + d, d < width)
    to = destination(b, row, length, windows)
    place = address(out.view, (to[0], h, to[1], d))
    tl.store(place, quantize(result, out, True), (row < length) & (d < width))


def attention(
    query: QTensor,
    key: QTensor,
    value: QTensor,
    scoring: Scoring,
    gains: Tensor | None,
    windows: Windows,
    out: QTensor,
) -> None:
    (batch, heads, length, width), (_, shared, keys, depth) = out.data.shape, key.data.shape
    is_wide = any(each.data.element_size() > 1 for each in (query, key, value))
    tile = tiles.attending(length, keys, max(depth, width), is_wide)
    addends = scoring.bias, scoring.mask
    launch(
        _attention_kernel,
        batch * heads * tile.programs(length, 1),
        tile,
        out.data.device,
        *(input_of(query), input_of(key), input_of(value), output_of(out)),
        *(None if each is None else view_of(each) for each in addends),
        per_channel_of(1.0 if gains is None else gains),
        tuple(1 if each is None else len(each) for each in addends),
        windows and tuple(windows),
        *(heads, heads // shared, length, *map(with_unit, (keys, depth, width))),
        *(float(scoring.scale), scoring.is_causal),
    )
