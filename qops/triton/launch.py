"""Launches a kernel on its tensors' device and the current stream, and records it for replay."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from qops.triton import devices
from qops.triton.tiles import Tile

INTERPRETED = triton.knobs.runtime.interpret
IN_INTERPRETER = tl.constexpr(INTERPRETED)  # The same flag, for use inside kernels.

# Launches are serialized, since Triton's interpreter keeps its state in globals, and a kernel's
# first launch loads it in several steps.
_LOCK = threading.Lock()


class Launch(NamedTuple):
    kernel: Any
    compiled: Any  # None in the interpreter.
    programs: int
    tile: Tile
    arguments: tuple[Any, ...]


class Recording(NamedTuple):
    launches: list[Launch]
    scratch: list[torch.Tensor]


_RECORDING = ContextVar[Recording | None]("qops_triton_recording", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """Collects this thread's launches and scratch. An enclosing recording does not see them."""
    made = Recording([], [])
    token = _RECORDING.set(made)
    try:
        yield made
    finally:
        _RECORDING.reset(token)


def scratch(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocates temporary memory on `like`'s device, and notes it in the current recording.

    Only kernels may write to it, since a replay allocates it afresh and repeats only the launches.
    """
    memory = like.new_empty(shape, dtype=dtype)
    if made := _RECORDING.get():
        made.scratch.append(memory)
    return memory


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Turns off the interpreter's overflow checks, and NumPy's warnings about masked lanes.

    The checks are set on its builder, since the interpreter ignores a launch's options.
    """
    from triton.runtime.interpreter import interpreter_builder as builder

    usual = builder.options
    builder.options = dataclasses.replace(usual, sanitize_overflow=False)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        builder.options = usual


def _run(
    kernel: Any, programs: int, tile: Tile, device: torch.device, arguments: Any, warmup: bool
) -> Any:
    gpu = devices.describe(device)  # Refuses a GPU that has no kernels.
    index = device.index if device.type == "cuda" else -1
    with _LOCK, _interpreting() if INTERPRETED else torch.cuda.device(index):
        compiled = kernel.run(
            *arguments,
            tile,
            grid=(programs,),
            warmup=warmup,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
            arch=f"sm{gpu.instructions}",
            # Fusing a multiply into the add that rounds it would change how ties round. Kernels
            # call `tl.fma` where they want one.
            enable_fp_fusion=False,
            # Triton would build a check around each integer operation, and then discard it.
            sanitize_overflow=False,
        )
        if warmup:
            compiled[(programs,)]  # Loads the kernel, after which its register count is known.
    return compiled


def launch(kernel: Any, programs: int, tile: Tile, device: torch.device, *arguments: Any) -> None:
    """Runs `kernel(*arguments, tile)` on a 1D grid, since the other axes stop at 65,535."""
    compiled = _run(kernel, programs, tile, device, arguments, warmup=False)
    if made := _RECORDING.get():
        made.launches.append(Launch(kernel, compiled, programs, tile, arguments))


def at_once(kernel: Any, tile: Tile, device: torch.device, *arguments: Any) -> int:
    """The occupancy of a launch: how many of its programs fit on the whole GPU at the same time."""
    gpu = devices.describe(device)
    if INTERPRETED or device.type == "meta":
        return gpu.processors
    compiled = _run(kernel, 1, tile, device, arguments, warmup=True)
    # Registers are allocated in eights, and the driver reserves 1 KiB of shared memory per program.
    by_registers = gpu.registers // (32 * tile.warps * max(-(-compiled.n_regs // 8) * 8, 64))
    by_memory = (gpu.shared_bytes + 1024) // (compiled.metadata.shared + 1024)
    return gpu.processors * max(1, min(by_registers, by_memory))
