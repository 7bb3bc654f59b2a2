"""Matrix products. Each provider picks its kernel from the shape."""

from typing import Protocol

import torch
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import argument, aten, shape_of
from qops.ops.checks import (
    check_bias,
    check_bytes,
    check_epilogue,
    check_multiplied,
    check_reduction,
)
from qops.ops.families import long_sum_obstacle
from qops.ops.layout import expand_epilogue, map_residual, new_result
from qops.ops.pointwise import Kernels as PointwiseKernels
from qops.ops.schema import EPILOGUE, OPERAND, Op, plain
from qops.spec.values import NO_EPILOGUE, Epilogue, QParams, QTensor


class Kernels(PointwiseKernels, Protocol):
    def gemm(
        self, x: QTensor, weight: QTensor, bias: Tensor | None, epilogue: Epilogue, out: QTensor
    ) -> None:
        """[B, M, K] × [B, N, K]ᵀ + [N] to [B, M, N], with K ≥ 1. Channels are the columns.

        A weight shared by the batch has a batch stride of 0. The Triton provider also takes
        tensors that are all of one floating type, with a scale of 1 and a zero point of 0.
        """


def gemm(
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None = None,
    *,
    epilogue: Epilogue = NO_EPILOGUE,
    out: QParams,
) -> Tensor:
    """Multiplies quantized matrices as a linear layer does: `x @ weight.mT + bias`.

    Args:
        x: int8, uint8 or int16 codes [..., K], where K is at most 32,768.
        weight: 8-bit codes [N, K], quantized per tensor or per output channel. It may also be
            [..., N, K] if `x` is [..., M, K], and the batch dimensions then broadcast.
        bias: float32 [N]. On CUDA it may be in half precision.
        epilogue: What to apply before the result is quantized. Its channels are the N columns.
        out: The quantization of the result.
    """
    return GEMM(x, weight, bias, epilogue, out, None)


def _result_shape(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    shapes = f"x of shape {list(x.shape)} and weight of shape {list(weight.shape)}"
    if weight.dim() < 2 or x.dim() < min(weight.dim() - 1, 2):
        raise ValueError(f"{shapes} have too few dimensions")
    if x.shape[-1] != weight.shape[-1]:
        raise ValueError(f"{shapes} must agree in their last dimension")
    if weight.dim() == 2:
        return *x.shape[:-1], weight.shape[0]
    try:
        batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    except RuntimeError:
        raise ValueError(f"the batches of {shapes} must broadcast") from None
    return *batch, x.shape[-2], weight.shape[-2]


def _allocate(
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    device, shape = x.data.device, _result_shape(x.data, weight.data)
    check_multiplied("x", x, device)
    check_bytes("weight", weight, device, shape[-1])
    check_reduction("weight", weight.data.shape[-1])
    check_bias(bias, device, shape[-1])
    check_epilogue(epilogue, device, shape, shape[-1], shape[-1] if x.data.shape[-1] else 1)
    if memory_format not in (None, torch.contiguous_format):
        raise ValueError(f"memory_format must be contiguous, got {memory_format}")
    return new_result(x.data, shape, out, torch.contiguous_format)


def _compute(
    kernels: Kernels,
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    shape, (n, k) = out.data.shape, weight.data.shape[-2:]
    m = out.data.numel() // n if weight.data.dim() == 2 else shape[-2]
    batch = out.data.numel() // (m * n)
    epilogue = expand_epilogue(epilogue, shape, n)
    if k == 0:
        # With nothing to sum the product is the bias.
        row = out.data.new_zeros(n, dtype=torch.float32) if bias is None else bias
        epilogue = map_residual(epilogue, lambda residual: residual.reshape(-1, n))
        kernels.pointwise(QTensor(row), None, epilogue, out.with_data(out.data.view(-1, n)))
        return
    rows, columns = x.data, weight.data
    if columns.dim() > 2:
        rows, columns = rows.expand(*shape[:-1], k), columns.expand(*shape[:-2], n, k)
    kernels.gemm(
        x.with_data(rows.reshape(batch, m, k)),
        weight.with_data(columns.reshape(batch, n, k)),
        bias,
        map_residual(epilogue, lambda residual: residual.reshape(batch, m, n)),
        out.with_data(out.data.view(batch, m, n)),
    )


GEMM = Op(
    "gemm",
    {"x": OPERAND, "weight": OPERAND, "bias": plain("Tensor?"), "epilogue": EPILOGUE},
    _allocate,
    _compute,
    reads_floats=False,
)


def _product_obstacle(node: Node) -> str | None:
    x, weight = map(
        shape_of, node.args[1:3] if node.target is aten.addmm.default else node.args[:2]
    )
    if len(weight) < 2:
        return "its weight is a vector; give it a second dimension of 1"
    if node.target is aten.addmm.default and (argument(node, 3), argument(node, 4)) != (1, 1):
        return "its alpha or beta is not 1"
    return long_sum_obstacle(x[-1])


LINEAR = GEMM.replaces("linear", role="layer", obstacle=_product_obstacle)
PRODUCTS = GEMM.replaces("mm bmm matmul", role="product", obstacle=_product_obstacle)
ADDMM = GEMM.replaces("addmm", role="biased product", obstacle=_product_obstacle)
