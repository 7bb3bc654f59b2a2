"""A lookup table, which can compute any elementwise function of codes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import tensor_of
from qops.ops.checks import check_qparams
from qops.ops.layout import new_result
from qops.ops.pointwise import ACTIVATION_OPS, ARITHMETIC, Kernels
from qops.ops.schema import Op, plain
from qops.spec.values import CODE_RANGES, NO_EPILOGUE, QParams, QTensor


def lookup(
    codes: Tensor,
    table: Sequence[int],
    *,
    dtype: torch.dtype = torch.int8,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Replaces each code by its entry in a lookup table.

    Args:
        codes: An int8, uint8 or int16 tensor.
        table: An integer in the range of `dtype` for each code, from the lowest code up. That is
            256 entries, or 65,536 for int16.
        dtype: The type of the result: int8, uint8 or int16.
        memory_format: The layout of the result, by default that of `codes`.
    """
    return LOOKUP(codes, table, QParams(1.0, 0, dtype), memory_format)


def _allocate(
    codes: Tensor, table: Sequence[int], out: QParams, memory_format: torch.memory_format | None
) -> Tensor:
    for name, dtype in {"codes": codes.dtype, "dtype": out.dtype}.items():
        if dtype not in CODE_RANGES:
            raise TypeError(f"{name} must be int8, uint8 or int16, got {dtype}")
    check_qparams("out", out, codes.device)
    (low, high), count = CODE_RANGES[out.dtype], 256**codes.dtype.itemsize
    if len(table) != count or not low <= min(table) <= max(table) <= high:
        raise ValueError(f"table must hold {count} integers in {low}..{high}")
    if memory_format is None:
        return torch.empty_like(codes, dtype=out.dtype)
    return new_result(codes, codes.shape, out, memory_format)


def _compute(kernels: Kernels, codes: Tensor, table: Sequence[int], out: QTensor) -> None:
    x = QTensor(codes, QParams(1.0, 0, codes.dtype))
    kernels.pointwise(x, None, NO_EPILOGUE, out, table)


LOOKUP = Op(
    "lookup",
    {"codes": plain("Tensor"), "table": plain("int[]")},
    _allocate,
    _compute,
    reads_floats=False,
)


def _function_obstacle(node: Node) -> str | None:
    if all(tensor_of(each) is not None for each in node.all_input_nodes):
        return None if len(node.all_input_nodes) == 1 else "it reads more than one tensor"
    return "one of its numbers is computed at run time; pass a constant"


FUNCTIONS = LOOKUP.replaces(
    "mish elu celu selu softplus log_sigmoid hardshrink softshrink threshold clamp clip clamp_min "
    "clamp_max abs neg erf sin cos atan add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Scalar "
    "div.Tensor div.Scalar",
    role="function",
    obstacle=_function_obstacle,
)
# The results of these functions quantize badly with one scale. So the quantizer takes them only as
# inner steps of a chain of elementwise ops, which becomes a single table.
STEEP_FUNCTIONS = LOOKUP.replaces(
    "exp exp2 expm1 log log2 log10 log1p logit pow.Tensor_Scalar pow.Scalar square sqrt rsqrt "
    "reciprocal tan sinh cosh asinh sign round floor ceil",
    role="steep function",
    obstacle=_function_obstacle,
)

# The ops that can be folded into a table, provided that all their inputs derive from one tensor.
ELEMENTWISE = tuple(
    {t: None for f in (ARITHMETIC, ACTIVATION_OPS, FUNCTIONS, STEEP_FUNCTIONS) for t in f.targets}
)
