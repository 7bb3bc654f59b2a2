"""Builds the delegate for the installed ExecuTorch, whose C++ interface changes with releases."""

import ctypes
import functools
import hashlib
import importlib
import importlib.metadata
import os
import shlex
import subprocess
from pathlib import Path

from filelock import FileLock

from qops.native import library

SOURCES = Path(__file__).with_name("csrc")
NATIVE_HEADER = Path(library.__file__).parent / "csrc" / "include" / "qops.h"


def _command(package: Path, native: str) -> list[str]:
    """The compiler command, less its output, for the ExecuTorch installed at `package`."""
    include = package / "include"
    return [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"),
        *("-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
        "-DET_USE_THREADPOOL",
        f"-I{NATIVE_HEADER.parent}",
        f"-I{include}",
        f"-I{include / 'executorch/runtime/core/portable_type/c10'}",
        *map(str, sorted(SOURCES.glob("*.cpp"))),
        # These three libraries are loaded before the delegate, so the loader finds them by name.
        *(native, f"-L{package / 'lib'}", "-lexecutorch", "-lexecutorch_threadpool"),
    ]


def _build(command: list[str], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # When several processes start together, one builds and the rest wait for it.
    with FileLock(target.with_suffix(".lock")):
        if target.exists():
            return
        # Renamed when complete, so that no process loads a partly written file.
        draft = target.with_suffix(".draft")
        try:
            subprocess.run([*command, "-o", draft], check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise RuntimeError(
                "qops cannot build its ExecuTorch delegate, which needs a C++17 compiler as `c++` "
                f"or in CXX: {getattr(error, 'stderr', error)}"
            ) from error
        draft.replace(target)


@functools.cache
def load_runtime() -> None:
    """Lets `executorch.runtime` run programs that `QopsPartitioner` lowered, in this process.

    Call it before loading such a program. It registers the delegate, and ExecuTorch's quantize and
    dequantize kernels. Lowering does not need it.

    The first use compiles the delegate for the installed ExecuTorch, with `$CXX` or else `c++`. The
    result is cached in `$XDG_CACHE_HOME/qops`, or else in `~/.cache/qops`.

    Raises:
        RuntimeError: The delegate cannot be compiled, or qops's CPU kernels cannot be loaded.
    """
    runtime = importlib.import_module("executorch.runtime")
    runtime.Runtime.get()
    importlib.import_module("executorch.kernels.quantized")
    library.load()
    command = _command(Path(str(runtime.__file__)).parents[1], str(library.path()))
    identity = hashlib.sha256(repr((command, importlib.metadata.version("executorch"))).encode())
    for source in (NATIVE_HEADER, *sorted(SOURCES.iterdir())):
        identity.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qops")
    target = cache / f"delegate-{identity.hexdigest()[:16]}.so"
    if not target.exists():
        _build(command, target)
    ctypes.CDLL(str(target))
