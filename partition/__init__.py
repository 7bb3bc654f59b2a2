"""Lowers quantized programs to ExecuTorch, whose runtime then calls qops's native kernels."""

from inductor_patterns.nodes import Declined
from partition.checking import check
from partition.configs import (
    AdaptiveAvgPool2dConfig,
    AttentionConfig,
    CatConfig,
    Conv2dConfig,
    GemmConfig,
    GroupNormConfig,
    LayerNormConfig,
    LookupConfig,
    PadConfig,
    PixelShuffleConfig,
    PixelUnshuffleConfig,
    PointwiseConfig,
    Pool2dConfig,
    UpsampleConfig,
    default_configs,
)
from partition.partitioner import QopsPartitioner
from partition.runtime import load_runtime

__all__ = [
    "AdaptiveAvgPool2dConfig",
    "AttentionConfig",
    "CatConfig",
    "Conv2dConfig",
    "Declined",
    "GemmConfig",
    "GroupNormConfig",
    "LayerNormConfig",
    "LookupConfig",
    "PadConfig",
    "PixelShuffleConfig",
    "PixelUnshuffleConfig",
    "PointwiseConfig",
    "Pool2dConfig",
    "QopsPartitioner",
    "UpsampleConfig",
    "check",
    "default_configs",
    "load_runtime",
]
