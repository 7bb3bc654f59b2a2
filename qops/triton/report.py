"""`python -m qops.triton.report` prints each case's machine code figures. It needs no GPU."""

import argparse

import triton

from qops.triton.cases import CASES
from qops.triton.machine_code import ARCHITECTURES, compile_call, disassemble, machine_code

_HEADINGS = (
    *("Case", "Instructions", "In the loop", "Per byte", "Load bits", "Store bits"),
    *("Registers", "Spilled bytes", "Shared KiB", "Tensor core", "Async copies"),
)


def row(name: str, architecture: int) -> tuple[object, ...]:
    code = machine_code(CASES[name], architecture)
    per_byte = len(code.opcodes) * code.threads / CASES[name].bytes_moved
    return (
        name,
        len(code.opcodes),
        code.loop or "",
        "" if code.loop or code.tensor_core_instructions else f"{per_byte:.1f}",
        *(" ".join(map(str, sorted(w))) for w in (code.load_widths, code.store_widths)),
        code.registers,
        code.stack_bytes,
        -(-code.shared_bytes // 1024),
        code.tensor_core_instructions,
        code.asynchronous_copies,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--sm", type=int, nargs="+", default=ARCHITECTURES, help="architectures")
    parser.add_argument("--sass", action="store_true", help="print the machine code itself")
    arguments = parser.parse_args()
    names = [name for name in CASES if any(word in name for word in arguments.words or [""])]
    if not names:
        parser.error(f"no case matches; the cases are: {'; '.join(CASES)}")
    for architecture in arguments.sm:
        print(f"\nsm_{architecture}, Triton {triton.__version__}\n")
        if arguments.sass:
            for name in names:
                print(name, disassemble(compile_call(CASES[name], architecture)[0]))
            continue
        print("|", " | ".join(_HEADINGS), "|\n" + "|---" * len(_HEADINGS) + "|")
        for name in names:
            print("|", " | ".join(map(str, row(name, architecture))), "|", flush=True)


if __name__ == "__main__":
    main()
