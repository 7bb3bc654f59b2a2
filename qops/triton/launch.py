"""Starts a kernel on its tensors' device and the current stream."""

import threading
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


def launch(kernel: Any, programs: int, tile: Tile, out: torch.Tensor, *arguments: Any) -> None:
    """Runs `kernel(*arguments, tile)`. Grids have one axis, since the others stop at 65,535."""
    # The interpreter computes with NumPy, which would warn about every NaN and masked lane.
    with _LOCK, np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(out.get_device()):
        # Fusing a product into the sum that rounds it would flip ties; kernels ask for their FMAs.
        kernel[(programs,)](
            *arguments,
            tile,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=False,
        )
