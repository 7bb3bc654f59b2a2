"""The CPU provider: a C++ library behind a C interface."""

from qops.native.movement import (
    adaptive_avg_pool2d,
    pixel_shuffle,
    pixel_unshuffle,
    pointwise,
    pool2d,
    upsample,
)
from qops.native.products import conv2d, gemm

__all__ = [
    "adaptive_avg_pool2d",
    "conv2d",
    "gemm",
    "pixel_shuffle",
    "pixel_unshuffle",
    "pointwise",
    "pool2d",
    "upsample",
]
