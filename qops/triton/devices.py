"""What tile choice needs to know about a device."""

import functools
from typing import Any, NamedTuple

import torch

from qops.spec.gpus import why_no_kernels


class Gpu(NamedTuple):
    """The limits of a GPU. `processors` counts its streaming multiprocessors."""

    architecture: int  # The compute capability, such as 90.
    processors: int
    shared_bytes: int  # The most shared memory that one program may use.
    registers: int = 2**16  # Per multiprocessor.

    @property
    def instructions(self) -> int:
        """The architecture whose instructions Triton may choose from.

        Datacenter Blackwell is held to those of Ada (sm_89), since the PTX simulator in the tests
        cannot run its `tcgen05` tensor-core instructions.
        """
        return 89 if 100 <= self.architecture < 120 else self.architecture


# A typical GPU of each architecture, for the machine-code report and the PTX simulator: an A100,
# RTX 3090, RTX 4090, H100, B200, B300 and RTX 5090.
TYPICAL = {
    architecture: Gpu(architecture, processors, 1024 * kib)
    for architecture, processors, kib in (
        *((80, 108, 163), (86, 82, 99), (89, 128, 99), (90, 132, 227)),
        *((100, 148, 227), (103, 160, 227), (120, 170, 99)),
    )
}
H100 = TYPICAL[90]


@functools.cache
def describe(device: torch.device) -> Gpu:
    """The limits of `device`. Other devices than CUDA, as in the interpreter, count as an H100."""
    if device.type != "cuda":
        return H100
    if reason := why_no_kernels(device):
        raise RuntimeError(reason)
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(
        10 * found.major + found.minor,
        found.multi_processor_count,
        found.shared_memory_per_block_optin,
        found.regs_per_multiprocessor,
    )


def architecture(device: torch.device) -> int:
    return describe(device).architecture
