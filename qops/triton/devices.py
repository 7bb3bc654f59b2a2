"""What tile choice needs to know about a device."""

import functools

import torch


@functools.cache
def architecture(device: torch.device) -> int:
    """The compute capability, such as 90. The interpreter runs an H100's tiles."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor
