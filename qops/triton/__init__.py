"""The Triton kernels. This module implements `qops.ops.kernels.Kernels`."""

from qops.triton.attention import attention
from qops.triton.dynamic import dynamic_gemm
from qops.triton.lstm import lstm_layer
from qops.triton.norm import group_norm, layer_norm
from qops.triton.pad import pad
from qops.triton.pointwise import pointwise
from qops.triton.pool import adaptive_avg_pool2d, adaptive_max_pool2d, pool2d
from qops.triton.replay import record
from qops.triton.shuffle import pixel_shuffle, pixel_unshuffle
from qops.triton.upsample import upsample
from qops.triton.walk import walk
from qops.triton.wide import conv2d, gemm

__all__ = [
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "attention",
    "conv2d",
    "dynamic_gemm",
    "gemm",
    "group_norm",
    "layer_norm",
    "lstm_layer",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "pointwise",
    "pool2d",
    "record",
    "upsample",
    "walk",
]
