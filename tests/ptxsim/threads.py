"""The state of several blocks that run in step. A register is an array over all their threads."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tests.ptxsim import races
from tests.ptxsim.costs import Costs
from tests.ptxsim.errors import UnsupportedError
from tests.ptxsim.memory import GlobalMemory, SharedMemory
from tests.ptxsim.parse import Address, Float, Instruction, Register

Array = np.ndarray
_POISON = 0xDEAD_BEEF_DEAD_BEEF


@functools.cache
def dtype_of(kind: str) -> np.dtype:
    """How a PTX type is held. bfloat16 and pairs are held as their bits."""
    if kind == "pred":
        return np.dtype(bool)
    kind = "b32" if kind.endswith("x2") else {"bf16": "b16", "tf32": "f32"}.get(kind, kind)
    return np.dtype({"b": "u", "s": "i"}.get(kind[0], kind[0]) + str(int(kind[1:]) // 8))


def _unsigned(bits: int) -> np.dtype:
    return dtype_of("pred" if bits == 1 else f"b{bits}")


@functools.cache
def _constant(value: int, bits: int) -> Array:
    return np.array([value % (1 << bits)], _unsigned(bits))


class Threads:
    """A value that all threads share may be an array of one element. None is changed in place."""

    def __init__(
        self,
        grid: Sequence[int],
        blocks: Array,
        block_size: int,
        shared_bytes: int,
        parameters: dict[str, Array],
        memory: GlobalMemory,
        costs: Costs | None,
    ) -> None:
        self.block_size, self.count = block_size, len(blocks) * block_size
        self.everyone = np.arange(self.count)
        self.block, self.tid = np.divmod(self.everyone, block_size)
        self.mask: Array | None = None  # Who executes this instruction. None is everyone.
        self.memory, self.shared = memory, SharedMemory(len(blocks), shared_bytes)
        self.stamps = races.first_stamps(blocks[self.block], self.tid // 32)
        self.copies, self.products = races.Pending(self.count), races.Pending(self.count)
        self.costs = costs
        special = {"%laneid": self.tid % 32, "%warpid": self.tid // 32}
        places = np.unravel_index(blocks[self.block], grid, order="F")
        for axis, place, size in zip("xyz", places, grid, strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": np.array([size])}
        special |= {"%tid.x": self.tid, "%ntid.x": np.array([block_size])}
        self.named = parameters | {name: v.astype(np.uint32) for name, v in special.items()}
        self.registers: dict[str, Array] = {}

    @property
    def active(self) -> Array:
        return self.everyone if self.mask is None else np.flatnonzero(self.mask)

    def _bits(self, register: Register) -> Array:
        held = self.registers.get(register.name)
        return _constant(_POISON, register.bits) if held is None else held

    def get(self, operand: Any, kind: str) -> Array:
        """A register that is wider than `kind` gives its low bits."""
        dtype = dtype_of(kind)
        bits = 1 if kind == "pred" else 8 * dtype.itemsize
        if isinstance(operand, Register):
            value = self._bits(operand)
        elif isinstance(operand, int):
            value = _constant(operand, bits)
        elif isinstance(operand, Float) and operand.bits == bits:
            value = _constant(operand.pattern, bits)
        elif operand in self.named:
            value = self.named[operand]
        else:
            raise UnsupportedError(f"unknown operand {operand}")
        return value.astype(_unsigned(bits), copy=False).view(dtype)

    def each(self, operand: Any, kind: str) -> Array:
        """`get`, with an element for every thread."""
        value = self.get(operand, kind)
        return value if len(value) == self.count else value.repeat(self.count)

    def sources(self, instruction: Instruction) -> list[Array]:
        return [self.get(each, instruction.types[-1]) for each in instruction.operands[1:]]

    def put(self, register: Register | str, value: Array) -> None:
        """A register that is wider than `value` takes its sign, if it has one."""
        if register == "_":
            return
        if not isinstance(register, Register):
            raise UnsupportedError(f"unknown destination {register}")
        if value.dtype.kind == "f":
            value = value.view(f"u{value.itemsize}")
        value = value.astype(_unsigned(register.bits), copy=False)
        if self.mask is not None:
            value = np.where(self.mask, value, self._bits(register))
        self.registers[register.name] = value

    def addresses(self, address: Address, space: str) -> Array:
        if space == "global":
            return self.each(address.base, "s64") + address.offset
        return (self.each(address.base, "s32") + np.int32(address.offset)).astype(np.int64)
