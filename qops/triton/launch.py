"""Starts a kernel on its tensors' device and the current stream."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from qops.triton.tiles import Tile

INTERPRETED = triton.knobs.runtime.interpret
IN_INTERPRETER = tl.constexpr(INTERPRETED)  # As kernels read it.

# The interpreter keeps its state in globals, and a first launch loads its kernel in several steps.
_LOCK = threading.Lock()


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """The interpreter ignores a launch's options, and NumPy would warn about every masked lane."""
    from triton.runtime.interpreter import interpreter_builder as builder

    usual = builder.options
    builder.options = dataclasses.replace(usual, sanitize_overflow=False)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        builder.options = usual


def launch(kernel: Any, programs: int, tile: Tile, out: torch.Tensor, *arguments: Any) -> None:
    """Runs `kernel(*arguments, tile)`. Grids have one axis, since the others stop at 65,535."""
    with _LOCK, _interpreting() if INTERPRETED else torch.cuda.device(out.get_device()):
        kernel[(programs,)](
            *arguments,
            tile,
            num_warps=tile.warps,
            num_stages=tile.stages,
            # Fusing a product into the sum that rounds it would flip ties. Kernels ask for FMAs.
            enable_fp_fusion=False,
            # Triton would build a check around each integer operation, and then discard it.
            sanitize_overflow=False,
        )
