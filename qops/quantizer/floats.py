"""Turns TF32 off on the GPU while a float model serves as the accuracy reference."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from qops.quantizer.copies import tensors


@contextmanager
def without_tf32() -> Iterator[None]:
    """Runs float32 convolutions, RNNs and matrix products at full precision.

    PyTorch has an older and a newer API for this and raises if they disagree, so both are set.
    """
    backends: Any = torch.backends
    settings = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    conv, _, matmul, on_cpu = before = [each.fp32_precision for each in settings]
    backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    for each in settings:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        backends.cudnn.allow_tf32 = conv == "tf32"
        rounded = "medium" if on_cpu == "bf16" else "high"
        torch.set_float32_matmul_precision(rounded if matmul == "tf32" else "highest")
        for each, precision in zip(settings, before, strict=True):
            each.fp32_precision = precision


def true_floats(model: nn.Module) -> Any:
    """A context that turns TF32 off if `model` is on CUDA.

    By default cuDNN rounds float32 operands to 11 bits, too few to judge 16-bit layers against.
    """
    return without_tf32() if any(t.is_cuda for t in tensors(model).values()) else nullcontext()
