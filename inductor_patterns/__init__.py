"""Rewrites dequantize → op → quantize chains into qops ops, for torch.compile and for export."""

from inductor_patterns.compiler import backend
from inductor_patterns.explaining import explain
from inductor_patterns.export import fuse
from inductor_patterns.profiling import profile

__all__ = ["backend", "explain", "fuse", "profile"]
