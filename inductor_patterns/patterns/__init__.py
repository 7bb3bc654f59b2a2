"""One file for each kind of op. Importing a file registers its patterns."""

from inductor_patterns.patterns import boundary, cat, conv, gemm, pointwise, pool, shuffle, upsample

__all__ = ["boundary", "cat", "conv", "gemm", "pointwise", "pool", "shuffle", "upsample"]
