"""Which of the two providers of kernels serves a device: Triton, or the native library."""

import functools
import importlib
import os
from typing import Any

import torch

_TRITON_DEVICES = ("cuda",)


def uses_triton(device: torch.device) -> bool:
    return device.type in _TRITON_DEVICES or os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def triton_kernels() -> Any:
    """The module that implements each op's `Kernels`. The import is lazy because it is slow."""
    return importlib.import_module("qops.triton")
