"""Which devices have kernels, and what one is doing. On others a model runs as stock PyTorch."""

import functools
import importlib.util
import warnings

import torch

# The major compute capabilities that are supported. Triton multiplies int8 on tensor cores from
# Ampere (8) on, and generations after 12 are not tested.
_GENERATIONS = range(8, 13)


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    """The reason why qops cannot run its kernels on `device`, or None if it can."""
    if device.type not in ("cpu", "cuda"):
        return f"qops has no kernels for {device}"
    if device.type == "cpu" or not torch.cuda.is_available():  # Fake tensors need no GPU.
        return None
    if torch.version.hip:
        return f"qops's kernels need an NVIDIA GPU, but {device} runs under ROCm"
    if (found := torch.cuda.get_device_properties(device)).major not in _GENERATIONS:
        return (
            f"qops needs a GPU of compute capability {_GENERATIONS[0]}.0 to {_GENERATIONS[-1]}.x, "
            f"but {device} ({found.name}) has {found.major}.{found.minor}"
        )
    if importlib.util.find_spec("triton") is None:
        return "qops's GPU kernels need Triton, which is not installed"
    return None


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Whether qops can run its kernels on `device`. Warns once for each GPU where it cannot."""
    reason = why_no_kernels(device)
    if reason and device.type == "cuda":
        warnings.warn(f"{reason}. The model runs as stock PyTorch, and slowly.", stacklevel=2)
    return reason is None


def is_capturing(x: torch.Tensor) -> bool:
    """Whether work on `x` goes into a CUDA graph, so that the host cannot read its result."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
