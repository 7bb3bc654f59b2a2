"""`python -m qops.triton.report` prints each case's machine code figures. It needs no GPU."""

import argparse

import triton

from qops.triton.cases import CASES
from qops.triton.machine_code import ARCHITECTURES, compile_call, disassemble, machine_code

HEADINGS = (
    *("Case", "Instructions", "In the loop", "Per byte", "Load bits", "Store bits"),
    *("Registers", "Spilled bytes", "Shared KiB", "Tensor core", "Async copies"),
)


def row(name: str, architecture: int) -> tuple[object, ...]:
    case = CASES[name]
    code = machine_code(case, architecture, case.launch)
    is_straight = not (code.loop or code.tensor_core_instructions)
    per_byte = len(code.opcodes) * code.threads / case.bytes_moved if case.bytes_moved else 0
    return (
        name,
        len(code.opcodes),
        code.loop or "",
        f"{per_byte:.1f}" if is_straight and case.launch == -1 and per_byte else "",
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
                compiled, _ = compile_call(CASES[name], architecture, CASES[name].launch)
                print(name, disassemble(compiled))
            continue
        print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
        for name in names:
            print("|", " | ".join(map(str, row(name, architecture))), "|", flush=True)


if __name__ == "__main__":
    main()
