"""Exact sums of `(x - x_zero_point) * (weight - weight_zero_point)`, on tensor cores.

Weights are read where they lie and their sums are taken on the way, so nothing is prepared.
"""

import triton
import triton.language as tl
from torch import Tensor

from qops.ops.values import QTensor
from qops.triton.codes import Input, Weight, per_channel, scalar
from qops.triton.views import View, offsets


def is_centred(operand: QTensor) -> bool:
    """Whether the zero point is known to be the middle of its type, so that it costs nothing."""
    zero_point = operand.qparams.zero_point
    middle = 0 if operand.data.dtype.is_signed else 128
    return not isinstance(zero_point, Tensor) and zero_point == middle


def loads_in_words(view: View, run: int) -> bool:
    """Whether runs along axis 1 can be copied at least four bytes at a time."""
    strides = [step * unit.value for step, unit in zip(view.steps, view.units, strict=True)]
    aligned = not any(number % 4 for number in (run, strides[0], *strides[2:]))
    return aligned and strides[1] == 1 and view.data.data_ptr() % 16 == 0


@triton.jit
def real_values(
    sums: tl.tensor, x: Input, weight: Weight, channel: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    scale = scalar(x.scale) * per_channel(weight.scale, channel, mask)
    return tl.fma(sums.to(tl.float32), scale, per_channel(weight.bias, channel, mask))


@triton.jit
def _taps(start: tl.tensor, k: tl.tensor, run: tl.tensor, window: tl.constexpr) -> tl.tuple:
    """The channel, row and column in the window of the terms `start + k`. Channels run fastest."""
    if window is None:
        c, i, j = start + k, 0, 0
    else:
        if run % k.numel == 0:
            tap = start // run
            c = start - tap * run + k
        else:
            tap, c = (start + k) // run, (start + k) % run
        i, j = tap // window.size[1], tap % window.size[1]
    return c, i, j


@triton.jit
def _load_x(
    view: View,
    rows: tl.tuple,
    start: tl.tensor,
    terms: tl.tensor,
    run: tl.tensor,
    window: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tuple:
    """Codes with 0 in the gaps, and where in the image they are. See `sum_products` for `rows`."""
    k = tl.arange(0, depth)[None, :]
    c, i, j = _taps(start, k, run, window)
    inside = rows[1]
    if window is not None:
        if view.wide:
            i, j = i.to(tl.int64), j.to(tl.int64)
        i, j = i * window.dilation[0], j * window.dilation[1]
        y, x = rows[2] + i, rows[3] + j
        inside = inside & (y >= 0) & (y < rows[4]) & (x >= 0) & (x < rows[5])
    codes = tl.load(rows[0] + offsets(view, 0, c, i, j), inside & (start + k < terms), other=0)
    return codes, inside


@triton.jit
def sum_products(
    x: Input,
    rows: tl.tuple,
    weight: Weight,
    filters: tl.tensor,
    channel: tl.tensor,
    has_channel: tl.tensor,
    terms: tl.tensor,
    run: tl.tensor,
    window: tl.constexpr,
    x_is_centred: tl.constexpr,
    weight_is_centred: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """A tile of sums of `terms` products, along axis 1 of both views and over `window`.

    `rows` holds each row's first address and mask; with a window, also its top and left, and the
    image's height and width. `filters` is each column's first address. A window has `run` channels.
    """
    # Tensor cores take int8, so unsigned codes and their zero points move down by 128.
    x_shift: tl.constexpr = 128 if x.view.data.dtype.element_ty == tl.uint8 else 0
    w_shift: tl.constexpr = 128 if weight.view.data.dtype.element_ty == tl.uint8 else 0
    x_zero = scalar(x.zero_point).to(tl.int32)
    sums = tl.full((tile.rows, tile.columns), 0, tl.int32)
    weight_sums = tl.full((16, tile.columns), 0, tl.int32)
    k = tl.arange(0, tile.depth)[:, None]
    for start in range(0, terms, tile.depth):
        codes, inside = _load_x(x.view, rows, start, terms, run, window, tile.depth)
        if window is not None and (x_shift or not x_is_centred):
            # One XOR both shifts the codes and turns the padding's 0 into the zero point.
            flip = tl.where(inside, x_shift, x_zero - x_shift)
            codes = codes.to(tl.int8, bitcast=True) ^ flip.to(tl.int8)
        elif x_shift:
            codes = (codes ^ 128).to(tl.int8, bitcast=True)
        c, i, j = _taps(start, k, run, window)
        place = filters + offsets(weight.view, 0, c, i, j)
        weights = tl.load(place, has_channel & (start + k < terms), other=w_shift)
        if w_shift:
            weights = (weights ^ 128).to(tl.int8, bitcast=True)
        if not x_is_centred:
            ones = tl.full((16, tile.depth), 1, tl.int8)
            weight_sums = tl.dot(ones, weights, weight_sums, out_dtype=tl.int32)
        sums = tl.dot(codes, weights, sums, out_dtype=tl.int32)
    if not x_is_centred:
        sums -= (x_zero - x_shift) * tl.max(weight_sums, 0)[None, :]
    if not weight_is_centred:
        w_zero = per_channel(weight.zero_point, channel, has_channel).to(tl.int32) - w_shift
        w_zero = tl.where(has_channel, w_zero, 0)
        x_sums = tl.full((tile.rows,), 0, tl.int32)
        # Symmetric weights often come with a tensor of zeros, and then skip this second pass.
        for start in range(0, tl.where(tl.max(tl.abs(w_zero)) > 0, terms, 0), 16):
            codes, inside = _load_x(x.view, rows, start, terms, run, window, 16)
            counts = inside & (start + tl.arange(0, 16)[None, :] < terms)
            x_sums += tl.sum(tl.where(counts, codes.to(tl.int32) - x_zero, 0), 1)
        sums -= x_sums[:, None] * w_zero
    return sums
