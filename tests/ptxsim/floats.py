"""Floating-point instructions, and conversions from and to floats."""

import operator

import numpy as np

from tests.ptxsim.integers import COMPARISONS
from tests.ptxsim.isa import implements
from tests.ptxsim.parse import Instruction
from tests.ptxsim.threads import Array, Threads, dtype_of

_FLOAT = r"(b?f16|f32|f64)"
_ANY = rf"(\.ftz\.f32|\.{_FLOAT})"  # Only float32 may be flushed here.
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _rounded_to_odd(near: Array, error: Array) -> Array:
    """Of the two floats around `near + error`, the odd one, which is safe to round again."""
    moves = np.isfinite(near) & (error != 0) & (near.view(f"i{near.itemsize}") & 1 == 0)
    return np.where(moves, np.nextafter(near, np.copysign(np.inf, error).astype(near.dtype)), near)


def _narrowed(value: Array, kind: str) -> Array:
    """Rounds to nearest, with ties to even. A NaN becomes the GPU's: all ones but the sign."""
    if kind == "bf16":
        near = value.astype(np.float32)
        bits = _rounded_to_odd(near, value - near).view(np.uint32)
        bits = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)
    else:
        bits = value.astype(dtype_of(kind)).view(dtype_of(f"b{kind[1:]}"))
    return np.where(np.isnan(value), ~np.zeros_like(bits) >> 1, bits)


def _flushed(value: Array, i: Instruction) -> Array:
    return np.where(np.abs(value) < 2.0**-126, value * 0, value) if "ftz" in i.parts else value


def _get(t: Threads, i: Instruction, operand: object) -> Array:
    value = t.get(operand, i.types[-1])
    return _flushed(from_bfloat16(value) if i.types[-1] == "bf16" else value, i)


def _fused(a: Array, b: Array, c: Array) -> Array:
    """The product is exact in float64, and so is the error of the sum."""
    product = a.astype(np.float64) * b
    total = product + c
    part = total - product
    return _rounded_to_odd(total, (product - (total - part)) + (c - part))


def _rough_quotient(a: Array, b: Array) -> Array:
    """Multiplies by a float32 reciprocal, so that code which needs an exact quotient fails."""
    fraction, exponent = np.frexp(1 / b.astype(np.float64))
    return a * np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)


_FUNCTIONS = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv},
    **{"neg": operator.neg, "abs": np.abs, "sqrt": np.sqrt, "rcp": np.reciprocal, "fma": _fused},
    **{"ex2": np.exp2, "lg2": np.log2, "copysign": lambda sign, value: np.copysign(value, sign)},
}


@implements(rf"((add|sub|mul)(\.rn)?|neg|abs){_ANY}|copysign\.f(32|64)")
@implements(r"fma\.rn((\.ftz)?\.f32|\.b?f16)")
@implements(r"(div|rcp|sqrt)\.rn((\.ftz)?\.f32|\.f64)|div\.full(\.ftz)?\.f32")
@implements(r"(ex2|lg2|rcp|sqrt)\.approx(\.ftz)?\.f32")
def _compute(t: Threads, i: Instruction) -> None:
    function = _rough_quotient if "full" in i.parts else _FUNCTIONS[i.parts[0]]
    result = function(*(_get(t, i, each) for each in i.operands[1:]))
    t.put(i.operands[0], _narrowed(_flushed(result, i), i.types[0]))


@implements(rf"(min|max)((\.NaN)?\.{_FLOAT}|\.ftz(\.NaN)?\.f32)")
def _extreme(t: Threads, i: Instruction) -> None:
    """A NaN loses unless `.NaN` is given, and -0 is less than +0."""
    sign = -1 if i.parts[0] == "min" else 1
    a, *others = (sign * _get(t, i, each) for each in i.operands[1:])  # From sm_100 on, two others.
    for b in others:
        larger = np.maximum(a, b) if "NaN" in i.parts else np.fmax(a, b)
        a = np.where((a == 0) & (b == 0), a + b, larger)
    t.put(i.operands[0], _narrowed(sign * a, i.types[0]))


@implements(rf"setp\.((eq|ne|lt|le|gt|ge)u?|num|nan){_ANY}")
def _compare(t: Threads, i: Instruction) -> None:
    (a, b), test = (_get(t, i, each) for each in i.operands[1:]), i.parts[1]
    unordered = np.isnan(a) | np.isnan(b)
    if test in ("num", "nan"):
        t.put(i.operands[0], unordered == (test == "nan"))
    else:
        t.put(i.operands[0], np.where(unordered, test.endswith("u"), COMPARISONS[test[:2]](a, b)))


@implements(rf"cvt(\.rn)?\.{_FLOAT}\.({_FLOAT}|[su](8|16|32|64))")
def _to_float(t: Threads, i: Instruction) -> None:
    t.put(i.operands[0], _narrowed(_get(t, i, i.operands[1]), i.types[0]))


@implements(r"cvt\.rn\.b?f16x2\.f32")
def _to_pair(t: Threads, i: Instruction) -> None:
    high, low = (_narrowed(each, i.types[0][:-2]).astype(np.uint32) for each in t.sources(i))
    t.put(i.operands[0], high << 16 | low)


@implements(r"cvt\.rna\.tf32\.f32")
def _to_tf32(t: Threads, i: Instruction) -> None:
    (value,) = t.sources(i)
    bits = value.view(np.uint32)
    t.put(i.operands[0], np.where(np.isfinite(value), bits + 0x1000, bits) & 0xFFFFE000)


@implements(r"cvt\.r[nzmp]i((\.ftz)?\.f32\.f32|\.f64\.f64)")
def _round(t: Threads, i: Instruction) -> None:
    t.put(i.operands[0], _narrowed(_TO_INTEGER[i.parts[1]](_get(t, i, i.operands[1])), i.types[0]))


@implements(rf"cvt\.r[nzmp]i(\.ftz(?=.*f32))?\.[su](8|16|32|64)\.{_FLOAT}")
def _to_integer(t: Threads, i: Instruction) -> None:
    """Saturates. NaN gives 0, or the top bit alone if either type has 64 bits."""
    value = _TO_INTEGER[i.parts[1]](_get(t, i, i.operands[1]).astype(np.float64))
    dtype = dtype_of(i.types[0])
    limits = np.iinfo(dtype)
    result = value.clip(limits.min, limits.max).astype(dtype)
    result = np.where(value >= limits.max, dtype.type(limits.max), result)
    nan = np.full(1, "64" in i.opcode, dtype) << limits.bits - 1
    t.put(i.operands[0], np.where(np.isnan(value), nan, result))
