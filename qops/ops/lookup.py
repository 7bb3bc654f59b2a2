"""Any function of one code, as a table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qops.ops.checks import check_qparams
from qops.ops.kernels import Kernels
from qops.ops.layout import new_result
from qops.ops.pointwise import compute_pointwise
from qops.ops.schema import Op, plain
from qops.ops.values import BYTES, CODE_RANGES, NO_EPILOGUE, QParams, QTensor


def lookup(
    codes: Tensor,
    table: Sequence[int],
    *,
    dtype: torch.dtype = torch.int8,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Replaces each code by its entry of `table`, whose 256 entries start at the lowest code."""
    return LOOKUP(codes, table, QParams(1.0, 0, dtype), memory_format)


def _allocate(
    codes: Tensor, table: Sequence[int], out: QParams, memory_format: torch.memory_format | None
) -> Tensor:
    for name, dtype in {"codes": codes.dtype, "dtype": out.dtype}.items():
        if dtype not in BYTES:
            raise TypeError(f"{name} must be int8 or uint8, got {dtype}")
    check_qparams("out", out, codes.device)
    low, high = CODE_RANGES[out.dtype]
    if len(table) != 256 or not low <= min(table) <= max(table) <= high:
        raise ValueError(f"table must hold 256 integers in {low}..{high}")
    if memory_format is None:
        return torch.empty_like(codes, dtype=out.dtype)
    return new_result(codes, codes.shape, out, memory_format)


def _compute(kernels: Kernels, codes: Tensor, table: Sequence[int], out: QTensor) -> None:
    x = QTensor(codes, QParams(1.0, 0, codes.dtype))
    compute_pointwise(kernels, x, None, NO_EPILOGUE, out, table)


LOOKUP = Op("lookup", {"codes": plain("Tensor"), "table": plain("int[]")}, _allocate, _compute)
