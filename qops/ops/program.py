"""The op that runs a serialized graph of CPU ops, its `blob`, in one call of the native library."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from torch import Tensor

from qops.ops.schema import register
from qops.spec.values import NATIVE_DTYPES


def layout_of(result: Tensor) -> list[Any]:
    """One result's entries in the op's argument `layouts`: dtype, rank, sizes and strides."""
    return [NATIVE_DTYPES.index(result.dtype), result.dim(), *result.shape, *result.stride()]


def _shape_function(
    blob: Tensor, tensors: Sequence[Tensor], numbers: Sequence[int] | None, layouts: Sequence[int]
) -> list[Tensor]:
    if any(tensor.device.type != "cpu" for tensor in (blob, *tensors)):
        raise ValueError("tensors must be on the CPU, since a program runs there alone")
    results, rest = [], iter(layouts)
    for dtype in rest:
        rank = next(rest)
        sizes, strides = list(islice(rest, rank)), list(islice(rest, rank))
        results.append(blob.new_empty_strided(sizes, strides, dtype=NATIVE_DTYPES[dtype]))
    return results


# `numbers` is optional because AOTInductor turns an empty list into None.
PROGRAM = register(
    "program(Tensor blob, Tensor[] tensors, SymInt[]? numbers, SymInt[] layouts) -> Tensor[]",
    _shape_function,
)
