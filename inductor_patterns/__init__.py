"""Rewrites dequantize → op → quantize chains into qops ops, for torch.compile and for export."""

from inductor_patterns.compiler import backend
from inductor_patterns.explaining import explain
from inductor_patterns.export import fuse

__all__ = ["backend", "explain", "fuse"]
