"""`mma.sync` and `wgmma`. Matrices are [warp, row, term], and lane 4g + q holds part of row g."""

from typing import Any

import numpy as np

from tests.ptxsim.errors import SimulationError, UnsupportedError
from tests.ptxsim.floats import from_bfloat16
from tests.ptxsim.isa import implements
from tests.ptxsim.parse import Instruction, Register
from tests.ptxsim.races import SEVERAL_WARPS
from tests.ptxsim.threads import Array, Threads, dtype_of

_TYPES = r"(s32\.[su]8\.[su]8|f32\.(f16\.f16|bf16\.bf16|tf32\.tf32))"
_SWIZZLE_BYTES = np.array([16, 128, 64, 32])  # By a descriptor's mode. 16 is no swizzle.


def _numbers(data: Array, kind: str) -> Array:
    """Reads the last axis as elements of `kind`. TF32 ignores a float's low 13 bits."""
    data = np.ascontiguousarray(data)
    if kind == "tf32":
        data = data.view(np.uint32) & 0xFFFFE000
    values = data.view(dtype_of(kind))
    return (from_bfloat16(values) if kind == "bf16" else values).astype(np.float64)


def _fragments(t: Threads, registers: list[Any], rows: int, kind: str) -> Array:
    """A register is 8 rows of 4 words. Registers go down the rows, and then along the terms."""
    words = np.stack([t.each(each, "b32") for each in registers])
    words = words.reshape(-1, rows // 8, t.count // 32, 8, 4).transpose(2, 1, 3, 0, 4)
    return _numbers(words.reshape(t.count // 32, rows, -1), kind)


def _accumulate(t: Threads, i: Instruction, a: Array, b: Array, addends: list[Array]) -> None:
    """Each four registers are 8 columns: two neighbours in row g, and two in row g + 8."""
    products = (a @ b.swapaxes(1, 2)).reshape(t.count // 32, 2, 8, -1, 4, 2)
    sums = products.transpose(3, 1, 5, 0, 2, 4).reshape(-1, t.count) + np.stack(addends)
    if i.types[0] == "s32":
        sums = (sums.clip(-(2**31), 2**31 - 1) if "satfinite" in i.parts else sums).astype(np.int64)
    for target, value in zip(i.operands[0], sums.astype(dtype_of(i.types[0])), strict=True):
        t.put(target, value)
    if t.costs:
        t.costs.multiply_adds += len(t.active) * len(addends) * a.shape[2]


@implements(rf"mma\.sync\.aligned\.m16n8k\d+\.row\.col(\.satfinite)?\.{_TYPES}\.[sf]32", "warp")
def _multiply(t: Threads, i: Instruction) -> None:
    _, a, b, c = i.operands
    a, b = _fragments(t, a, 16, i.types[1]), _fragments(t, b, 8, i.types[2])
    _accumulate(t, i, a, b, [t.each(each, i.types[3]) for each in c])


def _chunk_addresses(descriptors: Array, rows: int, transposed: bool) -> Array:
    """The address of each 16 bytes: [group, row, half], or else [group, term, 8 rows]."""
    descriptors = descriptors[:, None, None]
    start, leading, stride = ((descriptors >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = _SWIZZLE_BYTES[descriptors >> 62 & 3]
    if (descriptors >> 49 & 7).any():
        raise UnsupportedError("a descriptor with a base offset")
    if transposed:
        line, byte = np.arange(16)[:, None], np.arange(0, 2 * rows, 16)
        swaps = width == 16
        leading, stride = np.where(swaps, stride, leading), np.where(swaps, leading, stride)
    else:
        line, byte = np.arange(rows)[:, None], np.array([0, 16])
    plain = start + line % 8 * width + line // 8 * stride + byte % width + byte // width * leading
    return plain ^ (plain >> 7 & width // 16 - 1) << 4


def _described(t: Threads, operand: Register, rows: int, kind: str, transposed: bool) -> Array:
    """[warpgroup, row, term] from shared memory, which stays in use until a wait covers it."""
    leaders = t.active[::128]
    descriptors = t.each(operand, "s64")[t.active].reshape(-1, 128)
    if (descriptors != descriptors[:, :1]).any():
        raise SimulationError("the threads of a warpgroup give different descriptors")
    addresses = _chunk_addresses(descriptors[:, 0], rows, transposed)
    who = leaders.repeat(addresses[0].size)
    places = t.shared.rows(t.block[who], addresses.ravel(), 16)
    data = t.shared.read(places, 16, t.stamps[who] | SEVERAL_WARPS)
    t.products.add(who, places, 16)
    values = _numbers(data.reshape(*addresses.shape[:2], -1), kind)
    values = values.swapaxes(1, 2) if transposed else values
    matrices = np.zeros((t.count // 128, *values.shape[1:]))
    matrices[leaders // 128] = values
    return matrices


@implements(rf"wgmma\.mma_async\.sync\.aligned\.m64n\d+k\d+(\.satfinite)?\.{_TYPES}", "warpgroup")
def _multiply_by_warpgroup(t: Threads, i: Instruction) -> None:
    d, a, b, keeps, *options = i.operands
    sign, transposes = np.prod(options[:2]), [0, 0, *options[2:]]
    if isinstance(a, list):
        a = _fragments(t, a, 16, i.types[1])
    else:
        a = _described(t, a, 64, i.types[1], transposes[-2]).reshape(t.count // 32, 16, -1)
    b = _described(t, b, 2 * len(d), i.types[2], transposes[-1]).repeat(4, 0)
    keeps = t.get(keeps, "pred")
    _accumulate(t, i, sign * a, b, [np.where(keeps, t.each(each, i.types[0]), 0) for each in d])


@implements(r"wgmma\.commit_group\.sync\.aligned", "warpgroup")
def _commit_products(t: Threads, i: Instruction) -> None:
    t.products.commit(t.active)


@implements(r"wgmma\.wait_group\.sync\.aligned", "warpgroup")
def _wait_for_products(t: Threads, i: Instruction) -> None:
    for who, rows, size in t.products.wait(t.active, i.operands[0]):
        t.shared.shadow.read(rows, size, t.stamps[who] | SEVERAL_WARPS)


@implements(r"wgmma\.fence\.sync\.aligned|fence\.proxy\.async(\.shared)?")
def _fence(t: Threads, i: Instruction) -> None:
    """Registers and shared memory have one view here, so there is nothing to order."""
