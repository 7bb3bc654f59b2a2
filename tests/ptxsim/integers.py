"""Integer, bit and predicate instructions."""

import operator

import numpy as np

from tests.ptxsim.isa import implements
from tests.ptxsim.parse import Instruction
from tests.ptxsim.threads import Array, Threads, dtype_of

_INTEGER = r"[su](16|32|64)"
_PLAIN = {
    **{"add": operator.add, "sub": operator.sub, "neg": operator.neg, "abs": np.abs},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    **{"min": np.minimum, "max": np.maximum, "popc": np.bitwise_count},
}
COMPARISONS = {
    **{"eq": operator.eq, "ne": operator.ne, "lt": operator.lt},
    **{"le": operator.le, "gt": operator.gt, "ge": operator.ge},
}


def _widened(value: Array) -> Array:
    return value.astype(f"{value.dtype.kind}{2 * value.itemsize}")


@implements(rf"(add|sub|neg|abs|min|max)\.{_INTEGER}|(and|or|xor|not|popc)\.(pred|b16|b32|b64)")
def _plain(t: Threads, i: Instruction) -> None:
    t.put(i.operands[0], _PLAIN[i.parts[0]](*t.sources(i)))


@implements(rf"(mul|mad)\.(lo|hi)\.{_INTEGER}|(mul|mad)\.wide\.[su](16|32)")
def _multiply(t: Threads, i: Instruction) -> None:
    a, b = (t.get(each, i.types[0]) for each in i.operands[1:3])
    if i.parts[1] == "lo":
        product = a * b
    elif i.parts[1] == "wide":
        product = _widened(a) * _widened(b)
    else:
        widen = _widened if a.itemsize < 8 else lambda value: value.astype(object)
        product = (widen(a) * widen(b) >> 8 * a.itemsize).astype(a.dtype)
    if i.parts[0] == "mad":
        product = product + t.get(i.operands[3], f"{i.types[0][0]}{8 * product.itemsize}")
    t.put(i.operands[0], product)


@implements(rf"(div|rem)\.{_INTEGER}")
def _divide(t: Threads, i: Instruction) -> None:
    """Truncates. Division by zero is unspecified, and gives all ones."""
    a, b = t.sources(i)
    remainder = np.fmod(a, b)
    result = remainder if i.parts[0] == "rem" else (a - remainder) // b
    t.put(i.operands[0], np.where(b == 0, ~np.zeros_like(result), result))


@implements(r"sh[lr]\.[bsu](16|32|64)")
def _shift(t: Threads, i: Instruction) -> None:
    """NumPy, like PTX, shifts everything out when the count reaches the width."""
    a = t.get(i.operands[1], i.types[0])
    count = np.minimum(t.get(i.operands[2], "u32"), 64).astype(a.dtype)
    t.put(i.operands[0], a << count if i.parts[0] == "shl" else a >> count)


@implements(r"shf\.[lr]\.(wrap|clamp)\.b32")
def _funnel_shift(t: Threads, i: Instruction) -> None:
    low, high, count = map(_widened, t.sources(i))
    both, count = high << 32 | low, count & 31 if "wrap" in i.parts else np.minimum(count, 32)
    t.put(i.operands[0], both << count >> 32 if i.parts[1] == "l" else both >> count)


@implements(r"bfe\.[su](32|64)")
def _extract_bits(t: Threads, i: Instruction) -> None:
    a = t.get(i.operands[1], i.types[0])
    start, length = ((t.get(each, "u32") & 255).astype(a.dtype) for each in i.operands[2:])
    spare = 8 * a.itemsize - np.minimum(length, 8 * a.itemsize)
    t.put(i.operands[0], a >> start << spare >> spare)


@implements(r"bfi\.b32")
def _insert_bits(t: Threads, i: Instruction) -> None:
    field, into, start, length = t.sources(i)
    mask = ((np.uint32(1) << (length & 255)) - 1) << (start & 255)
    t.put(i.operands[0], into & ~mask | field << (start & 255) & mask)


@implements(r"prmt\.b32")
def _permute(t: Threads, i: Instruction) -> None:
    """Each nibble picks one of eight bytes, and its top bit asks for that byte's sign instead."""
    a, b, selector = map(_widened, t.sources(i))
    both, result = b << 32 | a, np.zeros(1, np.uint64)
    for place in range(4):
        nibble = selector >> 4 * place
        byte = both >> 8 * (nibble & 7) & 255
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    t.put(i.operands[0], result)


@implements(r"dp4a\.[su]32\.[su]32|dp2a\.(lo|hi)\.[su]32\.[su]32")
def _dot(t: Threads, i: Instruction) -> None:
    terms = int(i.parts[0][2])
    a = np.ascontiguousarray(t.get(i.operands[1], "b32")).view(
        dtype_of(f"{i.types[0][0]}{32 // terms}")
    )
    b = np.ascontiguousarray(t.get(i.operands[2], "b32")).view(dtype_of(f"{i.types[1][0]}8"))
    first = 2 * ("hi" in i.parts)
    products = a.reshape(-1, terms).astype(np.int32) * b.reshape(-1, 4)[:, first : first + terms]
    t.put(i.operands[0], products.sum(1, np.int32) + t.get(i.operands[3], "s32"))


@implements(r"setp\.(eq|ne|lt|le|gt|ge)\.[bsu](16|32|64)")
def _compare(t: Threads, i: Instruction) -> None:
    t.put(i.operands[0], COMPARISONS[i.parts[1]](*t.sources(i)))


@implements(r"selp\.[bsuf](16|32|64)")
def _select(t: Threads, i: Instruction) -> None:
    a, b = (t.get(each, i.types[0]) for each in i.operands[1:3])
    t.put(i.operands[0], np.where(t.get(i.operands[3], "pred"), a, b))


@implements(r"mov\.(pred|[bsuf](16|32|64))")
def _move(t: Threads, i: Instruction) -> None:
    """A list on either side holds the parts of a value, from the lowest."""
    (target, source), kind = i.operands, i.types[0]
    if isinstance(source, list):
        bits = int(kind[1:]) // len(source)
        parts = [t.get(each, f"b{bits}").astype(dtype_of(kind)) for each in source]
        t.put(target, sum(part << bits * n for n, part in enumerate(parts)))
    elif isinstance(target, list):
        bits, value = int(kind[1:]) // len(target), t.get(source, kind)
        for n, register in enumerate(target):
            t.put(register, (value >> bits * n).astype(dtype_of(f"b{bits}")))
    else:
        t.put(target, t.get(source, kind))


@implements(r"cvt\.[su](8|16|32|64)\.[su](8|16|32|64)")
def _convert(t: Threads, i: Instruction) -> None:
    t.put(i.operands[0], t.get(i.operands[1], i.types[1]).astype(dtype_of(i.types[0])))


@implements(r"cvt\.pack\.sat\.[su]8\.s32\.b32")
def _pack(t: Threads, i: Instruction) -> None:
    """From the lowest byte: `b`, `a`, and the low half of `c`."""
    limits = np.iinfo(dtype_of(i.types[0]))
    a, b = (t.get(each, "s32").clip(limits.min, limits.max) & 255 for each in i.operands[1:3])
    t.put(i.operands[0], t.get(i.operands[3], "s32") << 16 | a << 8 | b)


@implements(r"(min|max)\.relu\.s32")
def _extreme_or_zero(t: Threads, i: Instruction) -> None:
    extreme = np.minimum if i.parts[0] == "min" else np.maximum
    t.put(i.operands[0], np.maximum(extreme(*t.sources(i)), 0))
