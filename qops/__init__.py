"""int8 kernels for PyTorch that torch.compile finds by itself."""

from typing import TYPE_CHECKING, Any

from qops import quantizer
from qops.ops import program as _program  # noqa: F401  Saved programs call this op.
from qops.ops.attention import attention
from qops.ops.cat import cat
from qops.ops.conv import conv2d
from qops.ops.dynamic import dynamic_gemm
from qops.ops.float_gemm import float_gemm
from qops.ops.gemm import gemm
from qops.ops.lookup import lookup
from qops.ops.lstm import lstm
from qops.ops.norm import group_norm, layer_norm
from qops.ops.pad import pad
from qops.ops.pointwise import pointwise
from qops.ops.pool import adaptive_avg_pool2d, adaptive_max_pool2d, pool2d
from qops.ops.shuffle import pixel_shuffle, pixel_unshuffle
from qops.ops.upsample import upsample
from qops.ops.values import BFLOAT16, FLOAT, FLOAT16, Epilogue, QParams, QTensor, Resize
from qops.routes import unfused

if TYPE_CHECKING:
    from qops.quantizer import (
        QopsQuantizer,
        QuantizationWarning,
        Rule,
        compare,
        load,
        quantize,
        save,
    )

__all__ = [
    "BFLOAT16",
    "FLOAT",
    "FLOAT16",
    "Epilogue",
    "QParams",
    "QTensor",
    "QopsQuantizer",
    "QuantizationWarning",
    "Resize",
    "Rule",
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "attention",
    "cat",
    "compare",
    "conv2d",
    "dynamic_gemm",
    "float_gemm",
    "gemm",
    "group_norm",
    "layer_norm",
    "load",
    "lookup",
    "lstm",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "pointwise",
    "pool2d",
    "quantize",
    "save",
    "unfused",
    "upsample",
]


def __getattr__(name: str) -> Any:
    if name in quantizer.__all__:
        return getattr(quantizer, name)
    raise AttributeError(f"module 'qops' has no attribute {name!r}")
