"""Elementwise work: quantize, dequantize, requantize, add, multiply and activations."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from qops.ops.checks import check_epilogue, check_operand, check_qparams
from qops.ops.layout import new_result
from qops.ops.schema import EPILOGUE, OPERAND, OPTIONAL_OPERAND, Op
from qops.spec.activations import aten_names
from qops.spec.values import NO_EPILOGUE, Epilogue, QParams, QTensor


class Kernels(Protocol):
    def pointwise(
        self,
        x: QTensor,
        factor: QTensor | None,
        epilogue: Epilogue,
        out: QTensor,
        table: Sequence[int] | None = None,
    ) -> None:
        """Writes the epilogue of `x` or of `x * factor`, or `table[x]` if there is a table.

        The operands may be float and broadcast to `out`. The slope belongs to dimension 1.
        """


def pointwise(
    x: QTensor,
    factor: QTensor | None = None,
    *,
    epilogue: Epilogue = NO_EPILOGUE,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Quantizes, dequantizes, requantizes, adds, multiplies or applies an activation, elementwise.

    The result is the epilogue of `x`, or of `x * factor`. To add a tensor, pass it as the
    epilogue's residual. All operands broadcast against each other.

    Args:
        x: Codes or floats.
        factor: Codes or floats to multiply `x` by.
        epilogue: What to apply before the result is quantized. Its channels are dimension 1.
        out: The quantization of the result, or `FLOAT` to dequantize.
        memory_format: The layout of the result, by default that of the first operand that has the
            result's shape.
    """
    return POINTWISE(x, factor, epilogue, out, memory_format)


def _has_shape(data: Tensor, shape: Sequence[int]) -> bool:
    """Whether `data` has `shape` without broadcasting.

    A symbolic size is never compared with a constant 1, since the guard from that comparison would
    keep the trace from accepting a size of 1.
    """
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


def _compute(
    kernels: Kernels, x: QTensor, factor: QTensor | None, epilogue: Epilogue, out: QTensor
) -> None:
    kernels.pointwise(x, factor, epilogue, out)


POINTWISE = Op(
    "pointwise",
    {"x": OPERAND, "factor": OPTIONAL_OPERAND, "epilogue": EPILOGUE},
    _allocate,
    _compute,
)
ARITHMETIC = POINTWISE.replaces("add.Tensor mul.Tensor mul.Scalar sub.Tensor", role="arithmetic")
ACTIVATION_OPS = POINTWISE.replaces(" ".join(aten_names()), role="if read")
