"""A matrix product of floats, which the Triton GEMM kernels serve too."""

from typing import Any

import torch
from torch import Tensor

from qops.ops.checks import check_activation, check_broadcasts, check_vector
from qops.ops.gemm import _result_shape as result_shape
from qops.ops.providers import triton_kernels, uses_triton
from qops.ops.schema import register
from qops.spec.limits import MAX_REDUCTION
from qops.spec.values import Epilogue, QParams, QTensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def float_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    activation: str = "none",
    gain: float = 1.0,
    alpha: float = 0.0,
    beta: float = 0.0,
    slope: Tensor | None = None,
    planar: bool = False,
) -> Tensor:
    """Multiplies float matrices on CUDA, with a fused bias, residual and activation.

    The result is `activation(gain * (x @ weight.mT + bias) + residual)`, with the shapes of `gemm`
    and K from 1 to 32,768. The tensors must be all float16, all bfloat16 or all float32. Sums and
    the epilogue are computed in float32. See `Epilogue` for the keywords from `residual` to
    `slope`.

    With `planar`, a result [B, ..., N] lies in memory as [B, N, ...], which is the layout of a 1×1
    convolution's result in NCHW.
    """
    return FLOAT_GEMM(x, weight, bias, residual, slope, activation, gain, alpha, beta, planar)


def shape_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    slope: Tensor | None,
    activation: str,
    gain: float,
    alpha: float,
    beta: float,
    planar: bool,
) -> Tensor:
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be float16, bfloat16 or float32, got {x.dtype}")
    if not uses_triton(x.device):
        raise ValueError(f"x must be on a CUDA device, got {x.device}")
    shape = result_shape(x, weight)
    for name, tensor in (("weight", weight), ("residual", residual)):
        if tensor is not None and tensor.dtype != x.dtype:
            raise TypeError(f"{name} must be {x.dtype}, as x is, got {tensor.dtype}")
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"{name} must be on {x.device}, got {tensor.device}")
    if not 1 <= weight.shape[-1] <= MAX_REDUCTION:
        raise ValueError(f"weight must sum 1 to {MAX_REDUCTION} products, got {weight.shape[-1]}")
    if bias is not None:
        check_vector("bias", bias, [x.dtype], x.device, shape[-1], broadcasts=False)
    if residual is not None:
        check_broadcasts("residual", residual, shape)
    check_activation(Epilogue(activation, None, gain, alpha, beta, slope))
    if slope is not None:
        check_vector("slope", slope, [x.dtype], x.device, shape[-1])
    if not planar:
        return x.new_empty(shape)
    if x.dim() < 3 or weight.dim() != 2:
        raise ValueError("planar needs an x of at least 3 dimensions and a weight of 2")
    return torch.empty_permuted(
        shape, (0, x.dim() - 1, *range(1, x.dim() - 1)), dtype=x.dtype, device=x.device
    )


def _batches(x: Tensor, weight: Tensor, out: Tensor) -> int:
    """The batch size to give the kernel.

    With a shared weight all rows form one matrix, unless that would take a copy of an NCHW image.
    """
    if weight.dim() > 2:
        return out.shape[:-2].numel()
    is_planar = x.dim() > 2 and x.stride(-1) > 1
    return x.shape[0] if is_planar or not out.is_contiguous() else 1


@torch.no_grad()
def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    slope: Tensor | None,
    *rest: Any,
) -> Tensor:
    out = shape_function(x, weight, bias, residual, slope, *rest)
    if not out.numel():
        return out
    activation, gain, alpha, beta, _ = rest
    (n, k), batches = weight.shape[-2:], _batches(x, weight, out)
    unscaled = QParams(1.0, 0, x.dtype)

    def matrices(tensor: Tensor, width: int) -> QTensor:
        return QTensor(tensor.expand(*out.shape[:-1], width).reshape(batches, -1, width), unscaled)

    if weight.dim() > 2:
        weight = weight.expand(*out.shape[:-2], n, k).reshape(batches, n, k)
    addend = None if residual is None else matrices(residual, n)
    slopes = None if slope is None else slope.reshape(-1).expand(n)
    triton_kernels().gemm(
        matrices(x, k),
        QTensor(weight.expand(batches, n, k), unscaled),
        bias,
        Epilogue(activation, addend, gain, alpha, beta, slopes),
        QTensor(out.view(batches, -1, n), unscaled),
    )
    return out


FLOAT_GEMM = register(
    "float_gemm(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? slope,"
    " str activation, float gain, float alpha, float beta, bool planar) -> Tensor",
    shape_function,
    _run,
    is_native=False,
)
