"""The `qops` command."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import qops

# These have parsers of their own, and need Triton.
_GPU_TOOLS = {
    "tune": "Times the kernels' tiles on this GPU, and saves the fastest in its table.",
    "report": "Compiles the GPU's kernels, with no GPU, and counts their machine code.",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="qops", description=qops.__doc__)
    parser.add_argument("--version", action="version", version=f"qops {qops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Checks and times qops on this machine, and prints a block for a bug report."
    commands.add_parser("doctor", help=about, description=about)
    about = "Lists the format version, the sizes and the layers of a file from qops.save."
    commands.add_parser("inspect", help=about, description=about).add_argument("file", type=Path)
    for name, about in _GPU_TOOLS.items():
        commands.add_parser(name, help=about)
    return parser


def _inspect(file: Path) -> None:
    from qops.quantizer.model.summary import summary

    try:
        print(summary(file.read_bytes()))
    except (OSError, ValueError) as error:
        sys.exit(f"qops: cannot inspect {file}: {error}")


def _run_gpu_tool(name: str, arguments: Sequence[str]) -> None:
    if importlib.util.find_spec("triton") is None:
        sys.exit(f"qops: {name} needs Triton, which is not installed")
    importlib.import_module(f"qops.triton.tools.{name}").main(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in _GPU_TOOLS:
        _run_gpu_tool(arguments[0], arguments[1:])
    elif (given := _parser().parse_args(arguments)).command == "inspect":
        _inspect(given.file)
    else:
        from qops import doctor

        return doctor.main()
    return 0
