"""The Triton kernels. This module implements `qops.ops.kernels.Kernels`."""

from qops.triton.conv import conv2d
from qops.triton.gemm import gemm
from qops.triton.pointwise import pointwise
from qops.triton.pool import adaptive_avg_pool2d, pool2d
from qops.triton.shuffle import pixel_shuffle, pixel_unshuffle
from qops.triton.upsample import upsample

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
