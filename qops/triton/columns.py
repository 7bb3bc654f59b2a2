"""Splits a narrow matrix into a tuple of its columns, and joins them again.

Neither moves any data if each thread holds whole rows.
"""

import triton
import triton.language as tl


@triton.jit
def columns_of(block: tl.tensor) -> tl.tuple:
    rows: tl.constexpr = block.shape[0]
    if block.shape[1] == 1:
        return (block.reshape(rows),)
    else:
        left, right = tl.split(block.reshape(rows, 2, block.shape[1] // 2).permute(0, 2, 1))
        return columns_of(left) + columns_of(right)


@triton.jit
def from_columns(columns: tl.tuple) -> tl.tensor:
    if len(columns) == 1:
        return columns[0].reshape(columns[0].shape[0], 1)
    else:
        return tl.interleave(from_columns(columns[::2]), from_columns(columns[1::2]))
