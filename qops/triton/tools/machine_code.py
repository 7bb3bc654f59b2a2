"""Compiles a call's kernel for a GPU that need not be present, and analyses its SASS."""

import re
import struct
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from qops.triton import devices
from qops.triton.launch import INTERPRETED
from qops.triton.tiles import Tile

ARCHITECTURES = tuple(devices.TYPICAL)
PRODUCTS = ("IMMA", "IGMMA", "HMMA", "HGMMA")  # The tensor cores' instructions.

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_INSTRUCTION_BYTES = 16


@dataclass(frozen=True)
class Compiled:
    kernel: Any
    programs: int
    tile: Tile


@dataclass(frozen=True)
class MachineCode:
    """The machine code of one launch, and the resources that it uses.

    `loop` counts the instructions of the busiest innermost loop. `by_depth` counts the instructions
    at each depth of loop nesting, starting with those outside every loop.
    """

    threads: int
    opcodes: tuple[str, ...]
    loop: int
    by_depth: tuple[int, ...]
    registers: int
    stack_bytes: int
    shared_bytes: int

    def count(self, *names: str) -> int:
        return sum(opcode.partition(".")[0] in names for opcode in self.opcodes)

    def widths(self, *names: str) -> list[int]:
        """The sizes in bits of the memory accesses made by the instructions `names`."""
        accesses = [opcode for opcode in self.opcodes if opcode.partition(".")[0] in names]
        sizes = (re.search(r"\.[US]?(8|16|64|128)\b", opcode) for opcode in accesses)
        return sorted({int(size[1]) if size else 32 for size in sizes})


def compile_call(call: Callable[[], None], architecture: int, launch: int = -1) -> Compiled:
    """Compiles one of the launches that `call` makes for `architecture`, and runs none of them."""
    if INTERPRETED:
        raise RuntimeError("the interpreter compiles nothing; unset TRITON_INTERPRET")
    with (
        mock.patch.object(jit.JITFunction, "run", autospec=True) as run,
        mock.patch.object(devices, "describe", return_value=devices.TYPICAL[architecture]),
    ):
        call()
    (kernel, *arguments), keywords = run.call_args_list[launch]
    absent_gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=absent_gpu)),
        triton.knobs.compilation.scope(),
    ):
        # Nothing reads source lines, and every stage of the compiler would carry them.
        triton.knobs.compilation.disable_line_info = True
        binary = kernel.run(*arguments, **keywords | {"warmup": True})
    return Compiled(binary, keywords["grid"][0], arguments[-1])


def _run_tool(tool: Any, data: bytes, *options: str) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        command = [tool.path, *options, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def disassemble(compiled: Compiled) -> str:
    return _run_tool(triton.knobs.nvidia.cuobjdump, compiled.kernel.asm["cubin"], "-sass")


def _code_section(elf: bytes) -> bytes:
    """The one executable section of a cubin."""
    table, _, _, _, _, entry_bytes, entries = struct.unpack_from("<QIHHHHH", elf, 0x28)
    sections = (struct.unpack_from("<IIQQQQ", elf, table + i * entry_bytes) for i in range(entries))
    executable = 0x4
    (code,) = [elf[at : at + size] for _, _, flags, _, at, size in sections if flags & executable]
    return code


def _loops(instructions: list[tuple[str, str, str]]) -> list[tuple[int, int]]:
    """The first and the last address of each loop, found from its backward branch."""
    branches = [
        (int(re.findall(r"0x\w+", operands)[-1], 16), int(address, 16))
        for address, opcode, operands in instructions
        if opcode.startswith("BRA")
    ]
    return [(start, end) for start, end in branches if start < end]


def _by_depth(instructions: list[tuple[str, str, str]]) -> tuple[int, ...]:
    loops = _loops(instructions)
    depths = [
        sum(start <= int(address, 16) <= end for start, end in loops)
        for address, opcode, _ in instructions
        if opcode != "NOP"
    ]
    return tuple(map(depths.count, range(max(depths) + 1)))


def _busiest_loop(instructions: list[tuple[str, str, str]]) -> int:
    loops = _loops(instructions)
    bodies = [
        [opcode for address, opcode, _ in instructions if start <= int(address, 16) <= end]
        for start, end in loops
        if not any(start < inner_start and inner_end < end for inner_start, inner_end in loops)
    ]

    def work(body: list[str]) -> tuple[bool, int, int]:
        # The main loop is the one with asynchronous copies (LDGSTS). The loop that corrects for the
        # weights' zero points also multiplies, but has none.
        products = sum(opcode.startswith(PRODUCTS) for opcode in body)
        return bool(products) and any(op.startswith("LDGSTS") for op in body), products, len(body)

    return len(max(bodies, key=work, default=[]))


def _read(compiled: Compiled, instructions: list[tuple[str, str, str]]) -> MachineCode:
    usage = _run_tool(triton.knobs.nvidia.cuobjdump, compiled.kernel.asm["cubin"], "-res-usage")
    registers, stack_bytes = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return MachineCode(
        compiled.programs * compiled.kernel.metadata.num_warps * 32,
        tuple(opcode for _, opcode, _ in instructions if opcode != "NOP"),
        _busiest_loop(instructions),
        _by_depth(instructions),
        int(registers),
        int(stack_bytes),
        compiled.kernel.metadata.shared,
    )


def machine_code(launches: Sequence[Compiled], architecture: int) -> list[MachineCode]:
    """Analyses `launches` in one run of the disassembler, which takes half a second to start."""
    sections = [_code_section(compiled.kernel.asm["cubin"]) for compiled in launches]
    target = f"SM{architecture}" + ("a" if architecture >= 90 else "")
    text = _run_tool(triton.knobs.nvidia.nvdisasm, b"".join(sections), "-b", target)
    instructions, codes = _INSTRUCTION.findall(text), []
    if len(instructions) * _INSTRUCTION_BYTES != sum(map(len, sections)):
        raise RuntimeError("nvdisasm printed instructions in a form that is not understood")
    for compiled, section in zip(launches, sections, strict=True):
        count = len(section) // _INSTRUCTION_BYTES
        codes.append(_read(compiled, instructions[:count]))
        del instructions[:count]
    return codes
