"""Exact sums of `(x - x_zero_point) * (weight - weight_zero_point)`, on tensor cores.

The main loop multiplies only signed codes, which for uint8 are the codes minus 128. The terms with
zero points are subtracted separately. Floats count as codes whose zero point is 0, and are summed
in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qops.spec.values import QTensor
from qops.triton.codes import Input, Weight, per_channel, scalar
from qops.triton.launch import IN_INTERPRETER, scratch
from qops.triton.tiles import Loads, Tile
from qops.triton.views import View, load, offsets


def middle_of(dtype: torch.dtype) -> int:
    """What is subtracted from codes of `dtype` to make them signed."""
    return 0 if dtype.is_signed else 128


def is_centred(operand: QTensor) -> bool:
    """Whether the zero point of the signed codes is known to be 0, so needs no correction."""
    zero_point = operand.qparams.zero_point
    return not isinstance(zero_point, Tensor) and zero_point == middle_of(operand.data.dtype)


def loads_of(view: View, run: int) -> Loads:
    """Whether `run` elements along axis 1 can be loaded as aligned words, or only one by one."""
    a, b, c, d = (step * unit.value for step, unit in zip(view.steps, view.units, strict=True))
    aligned = (run | a | c | d) % 4 == 0 and view.data.data_ptr() % 16 == 0
    return "words" if aligned and b == 1 else "bytes"


def phases(out: Tensor, count: int, tile: Tile) -> list[tuple[int, Tensor | None, str]]:
    """The launches that compute `count` tiles, each as (programs, partial sums, phase).

    Usually one launch does the "whole" job. With split-K, for tiles too few to fill the GPU, the
    "part" phase stores partial sums, and the "rest" phase adds them and applies the epilogue.
    """
    if tile.splits == 1:
        return [(count, None, "whole")]
    parts = scratch(out, [count * tile.splits * tile.rows * tile.columns], torch.int32)
    return [(count * tile.splits, parts, "part"), (count, parts, "rest")]


@triton.jit
def share_of(
    number: tl.tensor, terms: tl.tensor, phase: tl.constexpr, tile: tl.constexpr
) -> tl.tuple:
    """The tile that program `number` works on, and the start and the end of its range of K."""
    if phase == "part":
        length = tl.cdiv(tl.cdiv(terms, tile.depth), tile.splits) * tile.depth
        first = (number % tile.splits).to(tl.int32) * length
        return number // tile.splits, first, tl.minimum(first + length, terms)
    else:
        return number, 0, terms


@triton.jit
def _part(parts: tl.tensor, number: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """The addresses of tile `number` in the split-K buffer `parts`."""
    within = tl.arange(0, tile.rows)[:, None] * tile.columns + tl.arange(0, tile.columns)[None, :]
    return parts + number.to(tl.int64) * (tile.rows * tile.columns) + within


@triton.jit
def store_part(parts: tl.tensor, sums: tl.tensor, tile: tl.constexpr) -> None:
    tl.store(_part(parts, tl.program_id(0), tile), sums)


@triton.jit
def add_parts(parts: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """Adds up the split-K partial sums of this program's tile."""
    sums = tl.full((tile.rows, tile.columns), 0, tl.int32)
    for split in range(tile.splits):
        sums += tl.load(_part(parts, tl.program_id(0) * tile.splits + split, tile))
    return sums


@triton.constexpr_function
def middle(pointer: tl.pointer_type) -> int:
    """`middle_of`, for the pointer type of a kernel argument."""
    return 128 if pointer.element_ty == tl.uint8 else 0


@triton.jit
def signed(codes: tl.tensor) -> tl.tensor:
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
def signed_zero_point(x: Input) -> tl.tensor:
    return scalar(x.zero_point).to(tl.int32) - middle(x.view.data.dtype)


@triton.jit
def weight_zero_points(
    weight: Weight, channel: tl.tensor, exists: tl.tensor, shift: tl.constexpr
) -> tl.tensor:
    """The zero points of the filters `channel`, minus the `shift` that made their codes signed.

    Symmetric weights often come with a tensor of zeros, so callers test the values at run time.
    """
    return tl.where(exists, per_channel(weight.zero_point, channel, exists, tl.int32) - shift, 0)


@triton.jit
def any_of(numbers: tl.tensor) -> tl.tensor:
    return tl.max(tl.abs(numbers)) > 0


@triton.constexpr_function
def sum_type(operand: tl.dtype) -> tl.dtype:
    return tl.float32 if operand.is_floating() else tl.int32


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`sums + a @ b.T`."""
    if IN_INTERPRETER and a.dtype == tl.bfloat16:
        # NumPy has no bfloat16, and the interpreter would multiply the bits.
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        # Three TF32 products recover nearly all of float32's precision.
        sums = tl.dot(a, b.trans(), sums, input_precision="tf32x3")
    else:
        sums = tl.dot(a, b.trans(), sums, out_dtype=sums.dtype)
    return sums


@triton.jit
def multiply_by_each(
    codes: tl.tensor, mask: tl.tensor, factors: tl.tensor, sums: tl.tensor
) -> tl.tensor:
    """Adds to `sums[i, j]` the sum of row i of `codes` within `mask`, times `factors[j]`."""
    weights = tl.broadcast_to(factors.to(tl.int8)[:, None], factors.shape[0], codes.shape[1])
    return multiply(tl.where(mask, codes, tl.full((), 0, tl.int8)), weights, sums)


@triton.jit
def _load_terms(
    view: View, rows: tl.tuple, k: tl.tensor, terms: tl.tensor, is_weight: tl.constexpr
) -> tl.tensor:
    """Loads signed codes [row, k]. A weight's masked elements are 0, so that they add nothing."""
    places, mask = rows[0] + offsets(view, 0, k, 0, 0), rows[1] & (k < terms)
    if is_weight and view.data.dtype.element_ty == tl.uint8:
        codes = load(places, mask, 128, False)
    else:
        codes = tl.load(places, mask, other=0)
    return signed(codes)


@triton.jit
def sum_products(
    x: View,
    rows: tl.tuple,
    weight: View,
    columns: tl.tuple,
    span: tl.tuple,
    terms: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """The main loop of a GEMM: a tile of sums of signed products, over the `span` of K.

    K is axis 1 of both views, and has the length `terms`. `rows` and `columns` hold the start
    address and the mask of each row of `x` and of `weight`, with the shape [n, 1].
    """
    k = tl.arange(0, tile.depth)[None, :]
    sums = tl.full((tile.rows, tile.columns), 0, sum_type(x.data.dtype.element_ty))
    if tile.weight_loads != "words":
        ahead = _load_terms(weight, columns, span[0] + k, terms, True)
    for first in range(span[0], span[1], tile.depth):
        codes = _load_terms(x, rows, first + k, terms, False)
        if tile.weight_loads != "words":
            # The compiler pipelines only loads of whole words, so these are fetched ahead by hand.
            weights = ahead
            ahead = _load_terms(weight, columns, first + tile.depth + k, terms, True)
        else:
            weights = _load_terms(weight, columns, first + k, terms, True)
        sums = multiply(codes, weights, sums)
    return sums


@triton.jit
def centre_weights(
    sums: tl.tensor,
    x: Input,
    rows: tl.tuple,
    weight: Weight,
    channel: tl.tensor,
    exists: tl.tensor,
    terms: tl.tensor,
) -> tl.tensor:
    """Corrects `sum_products` for the zero points of the filters `channel`, if any is not 0."""
    zero_points = weight_zero_points(weight, channel, exists, middle(weight.view.data.dtype))
    if any_of(zero_points):
        # Tensor cores only add, and int8 cannot negate -128, so the sums are negated instead.
        sums = -sums
        for first in tl.range(0, terms, 32, num_stages=1):
            k = first + tl.arange(0, 32)[None, :]
            codes = _load_terms(x.view, rows, k, terms, False)
            sums = multiply_by_each(codes, k < terms, zero_points, sums)
        sums = (terms * signed_zero_point(x) * zero_points)[None, :] - sums
    return sums
