"""The CPU provider: a C++ library behind a C interface."""

from qops.native.dynamic import dynamic_gemm, lstm_layer
from qops.native.movement import (
    adaptive_avg_pool2d,
    pixel_shuffle,
    pixel_unshuffle,
    pointwise,
    pool2d,
    upsample,
)
from qops.native.products import conv2d, gemm
from qops.native.replay import record

__all__ = [
    "adaptive_avg_pool2d",
    "conv2d",
    "dynamic_gemm",
    "gemm",
    "lstm_layer",
    "pixel_shuffle",
    "pixel_unshuffle",
    "pointwise",
    "pool2d",
    "record",
    "upsample",
]
