"""Exact sums of `(x - x_zero_point) * (weight - weight_zero_point)`, on tensor cores.

Weights are read where they lie and their sums are taken on the way, so nothing is prepared.
Floats count as codes whose zero point is 0, and are summed in float32.
"""

import triton
import triton.language as tl
from torch import Tensor

from qops.ops.values import QTensor
from qops.triton.codes import Input, Weight, per_channel, scalar
from qops.triton.launch import IN_INTERPRETER
from qops.triton.tiles import Loads
from qops.triton.views import View, load, offsets


def is_centred(operand: QTensor) -> bool:
    """Whether the zero point is known to be the middle of its type, so that it costs nothing."""
    zero_point = operand.qparams.zero_point
    middle = 0 if operand.data.dtype.is_signed else 128
    return not isinstance(zero_point, Tensor) and zero_point == middle


def loads_of(view: View, run: int) -> Loads:
    """How runs of `run` terms along axis 1 can be loaded, if they are not scattered."""
    a, b, c, d = (step * unit.value for step, unit in zip(view.steps, view.units, strict=True))
    aligned = (run | a | c | d) % 4 == 0 and view.data.data_ptr() % 16 == 0
    return "words" if aligned and b == 1 else "bytes"


@triton.jit
def real_values(
    sums: tl.tensor, x: Input, weight: Weight, channel: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    scale = scalar(x.scale) * per_channel(weight.scale, channel, mask)
    return tl.fma(sums.to(tl.float32), scale, per_channel(weight.bias, channel, mask))


@triton.jit
def _taps(start: tl.tensor, k: tl.tensor, run: tl.tensor, window: tl.constexpr) -> tl.tuple:
    """The channel, row and column in the window of the terms `start + k`. Channels run fastest."""
    start = tl.cast(start, tl.int32)
    if window is None:
        c, i, j = start + k, 0, 0
    else:
        if run % k.numel.value == 0:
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
    k: tl.tensor,
    terms: tl.tensor,
    run: tl.tensor,
    window: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    c, i, j = _taps(start, k, run, window)
    inside = rows[1] & (start + k < terms)
    if window is None:
        codes = tl.load(rows[0] + offsets(view, 0, c, 0, 0), inside, other=0)
    else:
        if view.wide:
            i, j = i.to(tl.int64), j.to(tl.int64)
        i, j = i * window.dilation[0], j * window.dilation[1]
        y, x = rows[2] + i, rows[3] + j
        inside = inside & (y >= 0) & (y < rows[4]) & (x >= 0) & (x < rows[5])
        places = rows[0] + offsets(view, 0, c, i, j)
        if tile.x_loads == "words":
            # A copy to shared memory can fill gaps only with 0, so they are read from elsewhere.
            codes = tl.load(tl.where(inside, places, rows[6] + k % 16))
        else:
            codes = load(places, inside, rows[6], tile.x_loads == "scattered")
    return codes


@triton.jit
def _signed(codes: tl.tensor) -> tl.tensor:
    """Tensor cores take int8, so unsigned codes move down by 128."""
    if codes.dtype == tl.uint8:
        if IN_INTERPRETER:
            codes = (codes ^ 128).to(tl.int8, bitcast=True)
        else:
            # For sm_80 the compiler would unpack every byte to do this.
            text: tl.constexpr = "xor.b32 $0, $1, 0x80808080;"
            codes = tl.inline_asm_elementwise(text, "=r,r", (codes,), tl.int8, True, 4)
    return codes


@triton.jit
def _load_weights(
    view: View,
    filters: tl.tensor,
    has_channel: tl.tensor,
    start: tl.tensor,
    terms: tl.tensor,
    run: tl.tensor,
    window: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """[column, term] as int8, with 0 in the gaps."""
    k = tl.arange(0, tile.depth)[None, :]
    c, i, j = _taps(start, k, run, window)
    middle: tl.constexpr = 128 if view.data.dtype.element_ty == tl.uint8 else 0
    mask = has_channel[:, None] & (start + k < terms)
    places = filters[:, None] + offsets(view, 0, c, i, j)
    return _signed(load(places, mask, middle, tile.weight_loads == "scattered"))


@triton.constexpr_function
def sum_type(operand: tl.dtype) -> tl.dtype:
    return tl.float32 if operand.is_floating() else tl.int32


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if IN_INTERPRETER and a.dtype == tl.bfloat16:
        # NumPy has no bfloat16, and the interpreter would multiply the bits.
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        # Three TF32 products recover nearly all of float32's precision.
        sums = tl.dot(a, b, sums, input_precision="tf32x3")
    else:
        sums = tl.dot(a, b, sums, out_dtype=sums.dtype)
    return sums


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

    `rows` holds each row's first address and mask. With a window, which has `run` channels, it
    goes on with each row's top and left, the image's height and width, and the zero point, or
    the address of 16 of them if `x` loads in words. `filters` is each column's first address.
    """
    x_shift: tl.constexpr = 128 if x.view.data.dtype.element_ty == tl.uint8 else 0
    w_shift: tl.constexpr = 128 if weight.view.data.dtype.element_ty == tl.uint8 else 0
    x_zero = scalar(x.zero_point).to(tl.int32)
    k = _as_terms(tl.arange(0, tile.depth), tile)
    sums = tl.full((tile.rows, tile.columns), 0, sum_type(x.view.data.dtype.element_ty))
    weight_sums = tl.full((16, tile.columns), 0, tl.int32)
    prefetches: tl.constexpr = tile.weight_loads != "words" and tile.unrolled == 1
    if prefetches:
        ahead = _load_weights(weight.view, filters, has_channel, 0, terms, run, window, tile)
    for start in tl.range(0, terms, tile.depth, loop_unroll_factor=tile.unrolled):
        codes = _signed(_load_x(x.view, rows, start, k, terms, run, window, tile))
        if tile.x_loads == "scattered":
            codes = codes.trans()
        if prefetches:
            # The compiler pipelines only copies of whole words.
            weights = ahead.trans()
            ahead = _load_weights(
                weight.view, filters, has_channel, start + tile.depth, terms, run, window, tile
            )
        else:
            weights = _load_weights(
                weight.view, filters, has_channel, start, terms, run, window, tile
            ).trans()
        if not x_is_centred:
            ones = tl.full((16, tile.depth), 1, tl.int8)
            weight_sums = tl.dot(ones, weights, weight_sums, out_dtype=tl.int32)
        sums = _dot(codes, weights, sums)
    if not x_is_centred:
        sums -= (x_zero - x_shift) * tl.max(weight_sums, 0)[None, :]
    if not weight_is_centred:
        w_zero = per_channel(weight.zero_point, channel, has_channel, tl.int32) - w_shift
        # Symmetric weights often come with a tensor of zeros, and then skip this second pass.
        if tl.max(tl.where(has_channel, tl.abs(w_zero), 0)) > 0:
            few = _as_terms(tl.arange(0, 16), tile)
            axis: tl.constexpr = 0 if tile.x_loads == "scattered" else 1
            x_sums = tl.full((tile.rows,), 0, tl.int32)
            for first in range(0, terms, 16):
                again = _load_x(x.view, rows, first, few, terms, run, window, tile).to(tl.int32)
                x_sums += tl.sum(tl.where(first + few < terms, again - x_zero, 0), axis)
            sums -= x_sums[:, None] * w_zero[None, :]
    return sums


@triton.jit
def as_rows(vector: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """Lays rows out as `sum_products` loads them. Gathering is cheapest with a row to a thread."""
    return vector[None, :] if tile.x_loads == "scattered" else vector[:, None]


@triton.jit
def _as_terms(vector: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    return vector[:, None] if tile.x_loads == "scattered" else vector[None, :]
