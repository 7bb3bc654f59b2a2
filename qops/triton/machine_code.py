"""Compiles a call's kernel for a GPU that need not be there, and reads the machine code."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from qops.triton import devices
from qops.triton.launch import INTERPRETED

ARCHITECTURES = (80, 90)

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")


@dataclass(frozen=True)
class MachineCode:
    """One launch. `loop` counts the instructions of the innermost loop that does the most."""

    kernel: str
    threads: int
    opcodes: tuple[str, ...]
    loop: int
    registers: int
    stack_bytes: int
    shared_bytes: int

    def count(self, *names: str) -> int:
        return sum(opcode.partition(".")[0] in names for opcode in self.opcodes)

    def widths(self, *names: str) -> set[int]:
        """The sizes in bits of the memory accesses made by the instructions `names`."""
        accesses = [opcode for opcode in self.opcodes if opcode.partition(".")[0] in names]
        sizes = (re.search(r"\.[US]?(8|16|64|128)\b", opcode) for opcode in accesses)
        return {int(size[1]) if size else 32 for size in sizes}

    @property
    def load_widths(self) -> set[int]:
        return self.widths("LDG", "LDGSTS")

    @property
    def store_widths(self) -> set[int]:
        return self.widths("STG")

    @property
    def tensor_core_instructions(self) -> int:
        return self.count("IMMA", "IGMMA", "HMMA", "HGMMA")

    @property
    def asynchronous_copies(self) -> int:
        return self.count("LDGSTS")


def compile_call(call: Callable[[], None], architecture: int, launch: int = -1) -> tuple[Any, int]:
    """The kernel of one of `call`'s launches, specialised as Triton would, and its programs."""
    if INTERPRETED:
        raise RuntimeError("the interpreter compiles nothing; unset TRITON_INTERPRET")
    with (
        mock.patch.object(JITFunction, "run", autospec=True) as run,
        mock.patch.object(devices, "architecture", return_value=architecture),
    ):
        call()
    (kernel, *arguments), keywords = run.call_args_list[launch]
    (programs,), _ = keywords.pop("grid"), keywords.pop("warmup")
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialisation = kernel._pack_args(backend, keywords, *bind(*arguments, **keywords))
    return triton.compile(ASTSource(kernel, *specialisation), target, options.__dict__), programs


def disassemble(compiled: Any) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _busiest_loop(instructions: list[tuple[str, str, str]]) -> int:
    branches = [
        (int(operands.split()[-1], 16), int(address, 16))
        for address, opcode, operands in instructions
        if opcode.startswith("BRA")
    ]
    loops = [(start, end) for start, end in branches if start < end]
    # Every instruction is 16 bytes long.
    bodies = [
        [opcode for _, opcode, _ in instructions[start // 16 : end // 16 + 1]]
        for start, end in loops
        if not any(start < inner_start and inner_end < end for inner_start, inner_end in loops)
    ]
    if any("MMA" in opcode for _, opcode, _ in instructions):
        bodies = [body for body in bodies if any("MMA" in opcode for opcode in body)]
    return max(map(len, bodies), default=0)


def machine_code(call: Callable[[], None], architecture: int, launch: int = -1) -> MachineCode:
    compiled, programs = compile_call(call, architecture, launch)
    text = disassemble(compiled)
    instructions = _INSTRUCTION.findall(text)
    registers, stack_bytes = re.findall(r"REG:(\d+) STACK:(\d+)", text)[0]
    return MachineCode(
        compiled.name,
        programs * compiled.metadata.num_warps * 32,
        tuple(opcode for _, opcode, _ in instructions if opcode != "NOP"),
        _busiest_loop(instructions),
        int(registers),
        int(stack_bytes),
        compiled.metadata.shared,
    )
