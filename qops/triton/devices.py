"""What tile choice needs to know about a device."""

import functools
from typing import NamedTuple

import torch

# Triton multiplies int8 on tensor cores, and copies asynchronously, from Ampere on.
_OLDEST = 80


class Gpu(NamedTuple):
    architecture: int  # The compute capability, such as 90.
    processors: int


A100, H100 = Gpu(80, 108), Gpu(90, 132)


@functools.cache
def describe(device: torch.device) -> Gpu:
    """The interpreter runs an H100's tiles."""
    if device.type != "cuda":
        return H100
    if torch.version.hip:
        raise RuntimeError(f"qops's kernels need an NVIDIA GPU, but {device} runs under ROCm")
    found = torch.cuda.get_device_properties(device)
    gpu = Gpu(10 * found.major + found.minor, found.multi_processor_count)
    if gpu.architecture < _OLDEST:
        raise RuntimeError(
            f"qops needs a GPU of compute capability {_OLDEST / 10} or later, but {device} "
            f"({found.name}) has {found.major}.{found.minor}. Run the model on the CPU instead."
        )
    return gpu


def architecture(device: torch.device) -> int:
    return describe(device).architecture
