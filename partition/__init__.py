"""Lowers quantized programs to ExecuTorch, whose runtime then calls qops's native kernels."""

from inductor_patterns.nodes import Declined
from partition.checking import check
from partition.configs import (
    Conv2dConfig,
    GemmConfig,
    PixelShuffleConfig,
    PixelUnshuffleConfig,
    UpsampleConfig,
    default_configs,
)
from partition.partitioner import QopsPartitioner
from partition.runtime import load_runtime

__all__ = [
    "Conv2dConfig",
    "Declined",
    "GemmConfig",
    "PixelShuffleConfig",
    "PixelUnshuffleConfig",
    "QopsPartitioner",
    "UpsampleConfig",
    "check",
    "default_configs",
    "load_runtime",
]
