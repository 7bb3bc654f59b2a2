"""Inline PTX, mostly for four 8-bit codes packed into a 32-bit word.

Triton's interpreter cannot run PTX, so each helper also has a plain Triton form for it.
"""

import triton
import triton.language as tl

from qops.triton.launch import IN_INTERPRETER


@triton.jit
def dot(
    a: tl.tensor, a_type: tl.constexpr, b: tl.tensor, b_type: tl.constexpr, total: tl.tensor
) -> tl.tensor:
    """`total` plus the dot product of `a` and `b`: `dp4a` for four packed codes, or a float FMA."""
    if a_type.is_floating():
        total = tl.fma(a, b, total)
    elif IN_INTERPRETER:
        for shift in tl.static_range(0, 32, 8):
            total += (a >> shift).to(a_type).to(tl.int32) * (b >> shift).to(b_type).to(tl.int32)
    else:
        a_name: tl.constexpr = ".s32" if a_type == tl.int8 else ".u32"
        b_name: tl.constexpr = ".s32" if b_type == tl.int8 else ".u32"
        text: tl.constexpr = "dp4a" + a_name + b_name + " $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(text, "=r,r,r,r", (a, b, total), tl.int32, True, 1)
    return total


@triton.jit
def lifted(codes: tl.tensor, in_words: tl.constexpr) -> tl.tensor:
    """Converts codes to float32 with a constant offset, which is faster than a true conversion.

    The result is 1.5 × 2**23 plus the code, and plus 128 for int8. At that magnitude a float's
    lowest bit is worth 1, so the code only has to be placed in its low bits. Subtracting
    `lift(zero_point)` cancels the offset. `in_words` converts four 8-bit codes at a time.
    """
    signed: tl.constexpr = codes.dtype == tl.int8
    if codes.dtype == tl.int16:
        bits = codes.to(tl.int32) + 0x4B400000
    elif IN_INTERPRETER or not in_words:
        bits = codes.to(tl.uint8, bitcast=True).to(tl.int32) ^ (0x4B400000 + 128 * signed)
    else:
        text: tl.constexpr = _lifting(0x80808080 * signed)
        bits = tl.inline_asm_elementwise(text, "=r,=r,=r,=r,r", (codes,), tl.int32, True, 4)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def lift(code: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Adds the offset of `lifted` to a code of `dtype` that is already held as a float."""
    return code + (12582912.0 + 128 * (dtype == tl.int8))


@triton.constexpr_function
def _lifting(signs: int) -> str:
    """PTX for `lifted`: flips the bits `signs` of four codes, and places each in its own float."""
    places = " ".join(f"prmt.b32 ${i}, codes, 0x4B400000, 0x765{i};" for i in range(4))
    return f"{{ .reg .b32 codes; xor.b32 codes, $4, {signs:#x}; {places} }}"


@triton.constexpr_function
def _saturating(kind: str) -> str:
    """PTX that rounds four floats and packs them as saturated bytes: two instructions on sm_90."""
    return f"""{{
        .reg .b32 a, b, c, d, high;
        cvt.rni.s32.f32 a, $1;
        cvt.rni.s32.f32 b, $2;
        cvt.rni.s32.f32 c, $3;
        cvt.rni.s32.f32 d, $4;
        cvt.pack.sat.{kind}.s32.b32 high, d, c, 0;
        cvt.pack.sat.{kind}.s32.b32 $0, b, a, high;
    }}"""


@triton.jit
def saturate(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest codes to float32 `values`, with ties to even and 0 for NaN."""
    if IN_INTERPRETER or dtype == tl.int16:
        low: tl.constexpr = -128.0 if dtype == tl.int8 else 0.0 if dtype == tl.uint8 else -32768.0
        high: tl.constexpr = 255.0 if dtype == tl.uint8 else -1.0 - low
        clamped = tl.minimum(tl.maximum(tl.where(values == values, values, 0.0), low), high)
        codes = (clamped + 12582912.0).to(tl.int32, bitcast=True).to(dtype)
    else:
        text: tl.constexpr = _saturating("s8" if dtype == tl.int8 else "u8")
        codes = tl.inline_asm_elementwise(text, "=r,f,f,f,f", (values,), dtype.value, True, 4)
    return codes


@triton.jit
def nearest_integers(x: tl.tensor) -> tl.tensor:
    """Rounds floats to the nearest integers, with ties to even, and keeps them as floats."""
    if IN_INTERPRETER:
        shift = tl.where(tl.abs(x) >= 8388608.0, 0.0, tl.where(x < 0, -8388608.0, 8388608.0))
        return x + shift - shift
    else:
        return tl.inline_asm_elementwise(
            "cvt.rni.f32.f32 $0, $1;", "=f,f", (x,), tl.float32, True, 1
        )


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """A fast sigmoid that flushes subnormals, which saves five instructions over Triton's `exp`."""
    if IN_INTERPRETER:
        return 1.0 / (1.0 + tl.exp(-x))
    else:
        text: tl.constexpr = """{
            .reg .f32 t;
            ex2.approx.ftz.f32 t, $1;
            add.f32 t, t, 0f3F800000;
            rcp.approx.ftz.f32 $0, t;
        }"""
        power = x * -1.4426950408889634
        return tl.inline_asm_elementwise(text, "=f,f", (power,), tl.float32, True, 1)


@triton.jit
def side_by_side(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Packs the 8-bit codes `a`, `b`, `c` and `d` elementwise into int32s, with `a` lowest."""
    if IN_INTERPRETER:
        words = a.to(tl.int32) & 255 | (b.to(tl.int32) & 255) << 8
        words |= (c.to(tl.int32) & 255) << 16 | d.to(tl.int32) << 24
    else:
        text: tl.constexpr = """{
            .reg .b32 ab, cd, AB, CD;
            prmt.b32 ab, $4, $5, 0x5140;
            prmt.b32 AB, $4, $5, 0x7362;
            prmt.b32 cd, $6, $7, 0x5140;
            prmt.b32 CD, $6, $7, 0x7362;
            prmt.b32 $0, ab, cd, 0x5410;
            prmt.b32 $1, ab, cd, 0x7632;
            prmt.b32 $2, AB, CD, 0x5410;
            prmt.b32 $3, AB, CD, 0x7632;
        }"""
        operands: tl.constexpr = "=r,=r,=r,=r,r,r,r,r"
        words = tl.inline_asm_elementwise(text, operands, (a, b, c, d), tl.int32, True, 4)
    return words


@triton.jit
def prefetch(places: tl.tensor) -> None:
    """Prefetches the cache lines of `places` into L2. Unlike a load, this ties up no register."""
    if not IN_INTERPRETER:
        text: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(text, "=r,l", (places,), tl.int32, False, 1)


@triton.jit
def opaque(code: tl.tensor) -> tl.tensor:
    """Returns `code`, but hides from Triton that it is a constant. The assembler still sees it."""
    if not IN_INTERPRETER:
        word = code.to(tl.int32)
        word = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", (word,), tl.int32, True, 1)
        code = word.to(code.dtype)
    return code
