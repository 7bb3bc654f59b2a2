"""A dynamically quantized matrix product, which finds its input's range on each call."""

from typing import Protocol

import torch
from torch import Tensor

from qops.ops.checks import check_qparams
from qops.ops.gemm import Kernels as GemmKernels
from qops.ops.gemm import _allocate as allocate_gemm
from qops.ops.gemm import _compute as compute_gemm
from qops.ops.layout import expand_epilogue, map_residual
from qops.ops.schema import EPILOGUE, OPERAND, Kind, Op, plain
from qops.spec.kernels import Rounding
from qops.spec.values import BYTES, NO_EPILOGUE, Epilogue, QParams, QTensor

_FLOAT32 = torch.finfo(torch.float32)


class Kernels(GemmKernels, Protocol):
    def dynamic_gemm(
        self,
        x: Tensor,
        rounding: Rounding,
        weight: QTensor,
        bias: Tensor | None,
        epilogue: Epilogue,
        out: QTensor,
    ) -> None:
        """Quantizes the floats `x` [1, M, K] as `rounding` says, and passes them to `gemm`."""


def dynamic_gemm(
    x: Tensor,
    weight: QTensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.int8,
    qmin: int | None = None,
    qmax: int | None = None,
    eps: float = _FLOAT32.eps,
    symmetric: bool = False,
    per_row: bool = False,
    epilogue: Epilogue = NO_EPILOGUE,
    out: QParams,
) -> Tensor:
    """Quantizes a float input by its own range, and multiplies it by a quantized weight.

    The result is `x @ weight.mT + bias`, of shape [..., N]. The input's scale and zero point are
    those that PyTorch's `choose_qparams` gives.

    Args:
        x: float32 [..., K].
        weight: 8-bit codes [N, K], quantized per tensor or per output channel.
        bias: float32 [N].
        dtype: The type that `x` is quantized to: int8 or uint8.
        qmin: The lowest code of `x`, by default the lowest of `dtype`.
        qmax: The highest code of `x`, by default the highest of `dtype`.
        eps: The smallest scale that `x` may get.
        symmetric: Whether to use `choose_qparams_symmetric` instead.
        per_row: Whether each row gets its own parameters, as from
            `choose_qparams_per_token_asymmetric`. It cannot be combined with `symmetric`.
        epilogue: What to apply before the result is quantized.
        out: The quantization of the result.
    """
    rounding = Rounding(dtype, *QParams(1.0, 0, dtype, qmin, qmax).bounds, eps, symmetric, per_row)
    return DYNAMIC_GEMM(x, rounding, weight, bias, epilogue, out, None)


def _check_rounding(rounding: Rounding, device: torch.device) -> None:
    if rounding.dtype not in BYTES:
        raise TypeError(f"dtype must be int8 or uint8, got {rounding.dtype}")
    check_qparams("x", rounding.qparams(1.0, 0), device)
    if rounding.qmin == rounding.qmax:
        raise ValueError(f"qmin must be below qmax, got {rounding.qmin} for both")
    if not _FLOAT32.tiny <= rounding.eps <= _FLOAT32.max:
        raise ValueError(f"eps must be a positive, normal float32, got {rounding.eps}")
    if rounding.per_row and rounding.symmetric:
        raise ValueError("symmetric does not go with per_row")


def _without_range(x: Tensor, rounding: Rounding) -> QTensor:
    """A placeholder for the quantized `x`, for callers that need its shape but read no element."""
    return QTensor(x.new_empty((), dtype=rounding.dtype).expand(x.shape), rounding.qparams(1.0, 0))


def _allocate(
    x: Tensor,
    rounding: Rounding,
    weight: QTensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    if x.dtype != torch.float32:
        raise TypeError(f"x must be float32, got {x.dtype}")
    if weight.data.dim() != 2:
        raise ValueError(f"weight must have 2 dimensions, got shape {list(weight.data.shape)}")
    _check_rounding(rounding, x.device)
    if epilogue.residual is not None:
        check_qparams("residual", epilogue.residual.qparams, x.device)
    return allocate_gemm(_without_range(x, rounding), weight, bias, epilogue, out, memory_format)


def _compute(
    kernels: Kernels,
    x: Tensor,
    rounding: Rounding,
    weight: QTensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    n, k = weight.data.shape
    if k == 0:
        return compute_gemm(kernels, _without_range(x, rounding), weight, bias, epilogue, out)
    epilogue = expand_epilogue(epilogue, out.data.shape, n)
    kernels.dynamic_gemm(
        x.reshape(1, -1, k),
        rounding,
        weight.with_data(weight.data[None]),
        bias,
        map_residual(epilogue, lambda residual: residual.reshape(1, -1, n)),
        out.with_data(out.data.view(1, -1, n)),
    )


_ROUNDING = Kind(
    (
        *("ScalarType x_dtype", "int x_qmin", "int x_qmax", "float eps", "bool symmetric"),
        "bool per_row=False",
    ),
    lambda r: (r.dtype, r.qmin, r.qmax, r.eps, r.symmetric, r.per_row),
    Rounding,
)
DYNAMIC_GEMM = Op(
    "dynamic_gemm",
    {
        "x": plain("Tensor"),
        "rounding": _ROUNDING,
        "weight": OPERAND,
        "bias": plain("Tensor?"),
        "epilogue": EPILOGUE,
    },
    _allocate,
    _compute,
    delegated=None,
)
