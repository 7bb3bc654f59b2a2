"""Rewrites dequantize → op → quantize chains into qops ops, for torch.compile and for export.

In this package, "q" and "dq" are quantize and dequantize nodes, "codes" are the integers of a
quantized tensor, and a "fused op" is a call of a qops op. `rewrite.py` lists the passes in order.
"""

from inductor_patterns.compiler import backend
from inductor_patterns.explaining import explain
from inductor_patterns.export import fuse
from inductor_patterns.profiling import profile

__all__ = ["backend", "explain", "fuse", "profile"]
