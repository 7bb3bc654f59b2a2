"""Prints figures on the machine code of representative kernel launches. It needs no GPU.

It fails if a launch spills registers or does not fit the shared memory.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import triton

import qops.triton as kernels
from qops.triton.devices import TYPICAL
from qops.triton.tiles import Tile
from qops.triton.tools.cases import CASES, Case
from qops.triton.tools.machine_code import (
    ARCHITECTURES,
    PRODUCTS,
    Compiled,
    MachineCode,
    compile_call,
    disassemble,
    machine_code,
)

# How much a count may grow before it is a regression. Edits elsewhere move registers a little.
_SLACK = 1.1


class Figures(NamedTuple):
    """One row of the report.

    Attributes:
        per_byte: The instructions executed per byte read or written. It is 0 for a kernel that uses
            tensor cores, or whose case does not give the trip counts of its loops.
        per_result_byte: The same, per byte of the result.
        per_64_deep: For tensor cores, a warp's instructions in the main loop per 64 terms of K.
    """

    instructions: int
    in_loop: int
    per_byte: float
    load_bits: list[int]
    store_bits: list[int]
    registers: int
    spilled_bytes: int
    shared_kib: int
    tensor_core: int
    async_copies: int
    per_result_byte: float
    per_64_deep: int


def _executed(case: Case, code: MachineCode, tile: Tile) -> float:
    """The instructions that all threads execute together, or 0 if the trip counts are unknown."""
    turns = [1, *(each * tile.rows + extra for each, extra in case.loops)]
    if case.launch != -1 or len(turns) != len(code.by_depth):
        return 0
    executed = sum(count * times for count, times in zip(code.by_depth, turns, strict=True))
    return executed * code.threads


def _figures(case: Case, code: MachineCode, tile: Tile) -> Figures:
    products = code.count(*PRODUCTS)
    executed = 0 if products else _executed(case, code, tile)
    is_deep = products and case.function is not kernels.walk  # A walk's loop runs over rows, not K.
    return Figures(
        len(code.opcodes),
        code.loop,
        executed and round(executed / case.bytes_moved, 1),
        code.widths("LDG", "LDGSTS"),
        code.widths("STG"),
        code.registers,
        code.stack_bytes,
        -(-code.shared_bytes // 1024),
        products,
        code.count("LDGSTS"),
        executed and round(executed / case.arguments[-1].data.nbytes, 1),
        round(code.loop * 64 / (tile.depth * (9 if tile.in_pairs else 1))) if is_deep else 0,
    )


def _compile(name: str, architecture: int) -> Compiled:
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.store_binary_only = True
        return compile_call(CASES[name], architecture, CASES[name].launch)


def measure(names: Sequence[str], architecture: int) -> dict[str, Figures]:
    launches = [_compile(name, architecture) for name in names]
    each = zip(names, machine_code(launches, architecture), launches, strict=True)
    return {name: _figures(CASES[name], code, launch.tile) for name, code, launch in each}


def misfits(architecture: int, figures: dict[str, Figures]) -> list[str]:
    """A message for each launch that spills more than its case allows, or exceeds shared memory."""
    room = TYPICAL[architecture].shared_bytes // 1024
    return [
        f"{name} on sm_{architecture} {fault}"
        for name, each in figures.items()
        for fault, holds in (
            (f"spills {each.spilled_bytes} bytes", each.spilled_bytes > CASES[name].spills),
            (f"needs {each.shared_kib} KiB of shared memory, of {room}", each.shared_kib > room),
        )
        if holds
    ]


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")[:2]))


def _read(path: Path) -> list[list]:
    """A baseline has a line for each Triton version, architecture and case."""
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def save(path: Path, architecture: int, figures: dict[str, Figures]) -> None:
    """Merges `figures` into the baseline at `path`, and drops its rows for unknown cases."""
    version = ".".join(map(str, _version(triton.__version__)))
    rows = {tuple(row[:3]): row[3:] for row in (_read(path) if path.exists() else [])}
    rows.update({(version, architecture, name): list(each) for name, each in figures.items()})
    kept = ([*key, *rows[key]] for key in sorted(rows) if key[2] in CASES)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in kept), "utf-8")


def _worse(old: Figures, new: Figures) -> Iterator[str]:
    """Yields a message for each figure that has regressed."""
    for field, before, now in zip(Figures._fields, old, new, strict=True):
        if isinstance(before, list) and isinstance(now, list):
            is_worse = now[0] < before[0] or now[-1] < before[-1]
        elif field in ("tensor_core", "async_copies"):
            is_worse = bool(before and not now)
        else:
            is_worse = now > before * _SLACK  # type: ignore[operator]
        if is_worse:
            yield f"{field} went from {before} to {now}"


def regressions(path: Path, architecture: int, figures: dict[str, Figures]) -> list[str]:
    """Compares with the figures of the newest saved Triton that is no newer than this one."""
    rows = [row for row in _read(path) if _version(row[0]) <= _version(triton.__version__)]
    rows.sort(key=lambda row: _version(row[0]))
    saved = {name: Figures(*rest) for _, sm, name, *rest in rows if sm == architecture}
    return [
        f"{name} on sm_{architecture}: {fault}"
        for name, now in figures.items()
        for fault in (_worse(saved[name], now) if name in saved else ["not in the baseline"])
    ]


def _print_table(figures: dict[str, Figures]) -> None:
    headings = ["case", *(field.replace("_", " ") for field in Figures._fields)]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for name, each in figures.items():
        cells = (" ".join(map(str, v)) if isinstance(v, list) else str(v or "") for v in each)
        print("|", " | ".join([name, *cells]), "|")


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("qops report", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--sm", type=int, nargs="+", choices=ARCHITECTURES, default=[86, 90])
    parser.add_argument("--sass", action="store_true", help="print the machine code itself")
    parser.add_argument("--check", type=Path, metavar="FILE", help="fail if worse than a baseline")
    parser.add_argument("--save", type=Path, metavar="FILE", help="update a baseline")
    arguments = parser.parse_args(given)
    names = [name for name in CASES if any(word in name for word in arguments.words or [""])]
    if not names:
        parser.error(f"no case matches; the cases are: {'; '.join(CASES)}")
    if arguments.check and not arguments.check.is_file():
        parser.error(f"--check: {arguments.check} is not a file")
    faults = []
    for architecture in arguments.sm:
        print(f"\nsm_{architecture}, Triton {triton.__version__}\n", flush=True)
        if arguments.sass:
            for name in names:
                print(name, disassemble(_compile(name, architecture)))
        figures = measure(names, architecture)
        _print_table(figures)
        faults += misfits(architecture, figures)
        if arguments.check:
            faults += regressions(arguments.check, architecture, figures)
        if arguments.save:
            save(arguments.save, architecture, figures)
    if faults:
        sys.exit("\n".join(faults))
