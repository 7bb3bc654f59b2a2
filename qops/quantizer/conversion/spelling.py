"""Expresses ("spells") quantization in PyTorch's `quantized_decomposed` q and dq ops.

Each function takes a `call(op, *args)`, which either runs the op or adds it to a graph. So eager
code and graphs share one definition.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from qops.quantizer.graph.ops import DEQUANTIZE_OPS, QUANTIZE_OPS
from qops.quantizer.recipe import Rounding

aten = torch.ops.aten
_decomposed = torch.ops.quantized_decomposed

Caller = Callable[..., Any]

EPSILON = torch.finfo(torch.float32).eps


def quantize(call: Caller, x: Any, rounding: Rounding) -> tuple[Any, ...]:
    """Quantizes `x`, and returns the matching dequantize call as `(op, *args)`, not yet made.

    The codes are the first of `args`.
    """
    low, high, dtype = rounding.code_range
    if rounding.span == "calibration":
        given = rounding.scale, rounding.zero_point, low, high, dtype
        return DEQUANTIZE_OPS[0].default, call(QUANTIZE_OPS[0].default, x, *given), *given
    if rounding.span == "token":
        chosen = call(_decomposed.choose_qparams_per_token_asymmetric.default, x, dtype)
    else:
        chosen = call(_decomposed.choose_qparams.tensor, x, low, high, EPSILON, dtype)
    given = call(operator.getitem, chosen, 0), call(operator.getitem, chosen, 1), low, high, dtype
    if rounding.span == "token":
        codes = call(QUANTIZE_OPS[2].default, x, *given)
        return DEQUANTIZE_OPS[2].default, codes, *given, torch.float32
    return DEQUANTIZE_OPS[0].tensor, call(QUANTIZE_OPS[0].tensor, x, *given), *given


def weight(
    call: Caller, stored: tuple[Any, Any, Any], axis: int, largest: int, groups: int, shape: Any
) -> Any:
    """Dequantizes a weight of `shape` from `stored`: its codes, scales and zero points."""
    values = call(DEQUANTIZE_OPS[1].default, *stored, axis, -largest, largest, torch.int8)
    # A grouped transposed convolution stores its codes as [out, in / groups, ...], and PyTorch
    # takes [in, out / groups, ...]. For a depthwise layer the two are the same.
    if groups > 1 and (shape[0], shape[1]) != (groups, 1):
        split = [groups, shape[1], shape[0] // groups, *shape[2:]]
        values = call(aten.transpose.int, call(aten.reshape.default, values, split), 1, 2)
        values = call(aten.reshape.default, values, list(shape))
    return values


def rows(call: Caller, codes: Any, scales: Any, indices: Any) -> Any:
    """An embedding lookup that dequantizes only the rows that it picks, not the whole table."""
    picked = call(aten.embedding.default, codes, indices)
    factors = call(aten.embedding.default, call(aten.unsqueeze.default, scales, 1), indices)
    return call(aten.mul.Tensor, call(aten.to.dtype, picked, torch.float32), factors)
