"""Turns the text of a PTX module with one kernel into instructions."""

import re
from collections import ChainMap
from typing import Any, NamedTuple

from tests.ptxsim.errors import UnsupportedError

# Swizzles read address bits, so the base is aligned to their period. Address 0 stays invalid.
SHARED_BASE = 1024

_STATEMENT = re.compile(r"\s*([{}]|\.loc\s[^\n]*|[\w$]+:(?!:)|[^;]+;)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*);", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_TYPE = re.compile(r"pred|([bsuf]\d+|bf16)(x2)?|tf32")


class Register(NamedTuple):
    name: str
    bits: int  # 1 for a predicate.


class Float(NamedTuple):
    pattern: int
    bits: int


class Address(NamedTuple):
    base: Any
    offset: int


class Instruction(NamedTuple):
    """An operand is a `Register`, a `Float`, an `Address`, an integer, a name or a list."""

    opcode: str
    parts: list[str]
    types: list[str]
    operands: list[Any]
    guard: Register | None
    negated: bool
    text: str


class Kernel(NamedTuple):
    name: str
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]
    tables: dict[str, list[str]]  # The labels that an indexed branch picks from.


def _operand(text: str, registers: ChainMap[str, Register]) -> Any:
    text = text.strip()
    if text.startswith("%"):
        return registers.get(text, text)
    if text.startswith("{"):
        return [_operand(each, registers) for each in text[1:-1].split(",")]
    if text.startswith("["):
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base, registers), int(offset or "0", 0))
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", text):
        return Float(int(text[2:], 16), 4 * len(text[2:]))
    if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", text):
        return int(text.removesuffix("U"), 0)
    return SHARED_BASE if text == "global_smem" else registers.get(text, text)


def _declare(statement: str, registers: ChainMap[str, Register]) -> None:
    kind, names = re.findall(r"\.reg\s*\.(\w+)\s+([^;]*)", statement)[0]
    bits = 1 if kind == "pred" else int(kind[1:])
    for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
        for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
            registers[name] = Register(f"{name}/{len(registers.maps)}/{bits}", bits)


def _instruction(statement: str, registers: ChainMap[str, Register], source: str) -> Instruction:
    negated, guard, opcode, rest = _INSTRUCTION.findall(statement)[0]
    opcode = opcode.replace("::cta", "")
    parts = opcode.split(".")
    return Instruction(
        opcode,
        parts,
        [part for part in parts if _TYPE.fullmatch(part)],
        [_operand(each, registers) for each in _OPERAND.findall(rest)],
        registers[guard] if guard else None,
        bool(negated),
        " ".join(statement.split())[:160] + source,
    )


def parse(ptx: str) -> Kernel:
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx))
    ptx = re.sub(r"//[^\n]*", "", ptx)
    entry = re.search(r"\.entry\s+(\w+)\s*\(([^)]*)\)[^{]*", ptx)
    if entry is None:
        raise UnsupportedError("the module has no kernel")
    kernel = Kernel(entry[1], re.findall(r"\.param [^,]* (\w+)", entry[2]), [], {}, {})
    registers, source = ChainMap[str, Register](), ""
    for match in _STATEMENT.finditer(ptx, entry.end()):
        statement = match[1]
        if statement == "{":
            registers = registers.new_child()
        elif statement == "}":
            registers = registers.parents
            if len(registers.maps) == 1:
                break
        elif statement.startswith(".reg"):
            _declare(statement, registers)
        elif statement.split()[0] == ".loc":
            file, line = statement.split()[1:3]
            source = f" ({files.get(file, file)}:{line})"
        elif statement.endswith(":"):
            if statement[:-1] in kernel.labels:
                raise UnsupportedError(f"a second label {statement}")
            kernel.labels[statement[:-1]] = len(kernel.instructions)
        elif statement.startswith(".branchtargets"):
            kernel.tables[next(reversed(kernel.labels))] = re.findall(r"[\w$]+", statement)[1:]
        elif not statement.startswith(".pragma"):
            kernel.instructions.append(_instruction(statement, registers, source))
    return kernel
