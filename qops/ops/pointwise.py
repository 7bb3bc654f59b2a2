"""Elementwise work: quantize, dequantize, requantize, add, multiply and activations."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qops.ops.checks import check_epilogue, check_operand, check_qparams
from qops.ops.kernels import Kernels
from qops.ops.layout import merge_dimensions, new_result
from qops.ops.schema import EPILOGUE, OPERAND, OPTIONAL_OPERAND, Op
from qops.ops.values import NO_EPILOGUE, Epilogue, QParams, QTensor

_KERNEL_RANK = 4
_MAX_CALLS = 64


def pointwise(
    x: QTensor,
    factor: QTensor | None = None,
    *,
    epilogue: Epilogue = NO_EPILOGUE,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """The epilogue of `x` or `x * factor`. Operands broadcast, and channels are dimension 1."""
    return POINTWISE(x, factor, epilogue, out, memory_format)


def _has_shape(data: Tensor, shape: Sequence[int]) -> bool:
    """It never asks whether a symbolic size is 1, which would keep a trace from taking that."""
    pairs = list(zip(data.shape, shape, strict=False))
    repeats = any(isinstance(a, int) and a == 1 and not isinstance(b, int) for a, b in pairs)
    return data.dim() == len(shape) and not repeats and all(a == b for a, b in pairs)


def _allocate(
    x: QTensor,
    factor: QTensor | None,
    epilogue: Epilogue,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    device, shape = x.data.device, x.data.shape
    operands = {"x": x, "factor": factor, "residual": epilogue.residual}
    for name, operand in operands.items():
        if operand is not None:
            check_operand(name, operand, device)
            try:
                shape = torch.broadcast_shapes(shape, operand.data.shape)
            except RuntimeError:
                sizes = list(operand.data.shape)
                raise ValueError(f"{name} of shape {sizes} must broadcast with x") from None
    check_epilogue(epilogue, device, shape, shape[1] if len(shape) > 1 else 1)
    if memory_format is None:
        check_qparams("out", out, device)
        for data in (operand.data for operand in operands.values() if operand is not None):
            if _has_shape(data, shape):
                return torch.empty_like(data, dtype=out.dtype)
    return new_result(x.data, shape, out, memory_format or torch.contiguous_format)


def _for_few_calls(tensors: list[Tensor]) -> list[Tensor]:
    """Each entry of the dimensions that the kernel lacks is a call, so those are the shortest."""
    out, *operands = tensors
    *others, last = range(out.dim())
    looped = sorted(others, key=out.size)[: out.dim() - _KERNEL_RANK]
    if math.prod(map(out.size, looped)) > _MAX_CALLS:
        return merge_dimensions([out, *(t.contiguous() for t in operands)], range(out.dim()))
    order = [*looped, *(dim for dim in others if dim not in looped), last]
    return [t.permute(order) for t in tensors]


def compute_pointwise(
    kernels: Kernels,
    x: QTensor,
    factor: QTensor | None,
    epilogue: Epilogue,
    out: QTensor,
    table: Sequence[int] | None = None,
) -> None:
    residual, slope, rank = epilogue.residual, epilogue.slope, out.data.dim()
    tensors = {"out": out.data, "x": x.data}
    if factor is not None:
        tensors["factor"] = factor.data
    if residual is not None:
        tensors["residual"] = residual.data
    if slope is not None:
        tensors["slope"] = slope.reshape([-1] + [1] * (rank - 2) if rank else [])
    order = sorted(range(rank), key=out.data.stride, reverse=True)
    merged = merge_dimensions([t.expand(out.data.shape) for t in tensors.values()], order)
    if merged[0].dim() > _KERNEL_RANK:
        merged = _for_few_calls(merged)
    new_axes = (None,) * (_KERNEL_RANK - merged[0].dim())
    for index in itertools.product(*map(range, merged[0].shape[:-_KERNEL_RANK])):
        views = {name: t[index + new_axes] for name, t in zip(tensors, merged, strict=True)}
        kernels.pointwise(
            x.with_data(views["x"]),
            factor and factor.with_data(views["factor"]),
            replace(
                epilogue,
                residual=residual and residual.with_data(views["residual"]),
                slope=views.get("slope"),
            ),
            out.with_data(views["out"]),
            table,
        )


POINTWISE = Op(
    "pointwise",
    {"x": OPERAND, "factor": OPTIONAL_OPERAND, "epilogue": EPILOGUE},
    _allocate,
    compute_pointwise,
)
