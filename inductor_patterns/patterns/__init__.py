"""One file for each kind of op. Importing a file registers its patterns.

Of two patterns for one op and stage the earlier goes first, as `dynamic` must before `gemm`.
"""

from inductor_patterns.patterns import (
    boundary,
    cat,
    conv,
    dynamic,
    gemm,
    lstm,
    pointwise,
    pool,
    shuffle,
    upsample,
)

__all__ = [
    "boundary",
    "cat",
    "conv",
    "dynamic",
    "gemm",
    "lstm",
    "pointwise",
    "pool",
    "shuffle",
    "upsample",
]
