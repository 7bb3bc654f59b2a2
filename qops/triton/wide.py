"""`gemm` and `conv2d`, which multiply int16 inputs as two exact 8-bit products, one per byte."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from qops.spec.kernels import Window
from qops.spec.values import NO_EPILOGUE, Epilogue, QParams, QTensor
from qops.triton.broadcasting import pointwise
from qops.triton.conv import conv2d_of_bytes
from qops.triton.gemm import gemm_of_bytes
from qops.triton.launch import scratch

# A GEMM or a convolution with its weight bound. It takes `x`, the bias, the epilogue and `out`.
Product = Callable[[QTensor, Tensor | None, Epilogue, QTensor], None]


def _like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Scratch memory with the shape of `tensor`, channels-last if it has four dimensions."""
    if tensor.dim() != 4:
        return scratch(tensor, tensor.shape, dtype)
    return scratch(tensor, tensor.movedim(1, -1).shape, dtype).movedim(-1, 1)


def _bytes(x: QTensor) -> tuple[QTensor, QTensor]:
    """Splits int16 codes, and their zero point, into `256 * high + low`. Both keep `x`'s scale."""
    high = QTensor(_like(x.data, torch.int8), QParams(256.0))
    low = QTensor(_like(x.data, torch.uint8), QParams(1.0, 0, torch.uint8))
    codes = QTensor(x.data, QParams(1.0, 0, torch.int16))
    # With 127.5 subtracted, rounding `code / 256` to the nearest integer gives its floor.
    lowered = QTensor(x.data, QParams(1.0, 127.5, torch.int16))  # type: ignore[arg-type]
    pointwise(lowered, None, NO_EPILOGUE, high)
    pointwise(high, None, Epilogue(residual=codes, gain=-1.0), low)
    scale, zero_points = x.qparams.scale, divmod(int(x.qparams.zero_point), 256)
    return (
        QTensor(high.data, QParams(scale, zero_points[0])),
        QTensor(low.data, QParams(scale, zero_points[1], torch.uint8)),
    )


def _multiply(
    product: Product, x: QTensor, bias: Tensor | None, epilogue: Epilogue, out: QTensor
) -> None:
    """Runs `product`. For int16, the low byte's float result becomes the high byte's residual."""
    if x.data.dtype != torch.int16:
        return product(x, bias, epilogue, out)
    (high, low), rest = _bytes(x), QTensor(_like(out.data, torch.float32))
    product(low, bias, Epilogue(residual=epilogue.residual, gain=epilogue.gain), rest)
    product(high, None, replace(epilogue, residual=rest, gain=256 * epilogue.gain), out)


def gemm(
    x: QTensor, weight: QTensor, bias: Tensor | None, epilogue: Epilogue, out: QTensor
) -> None:
    _multiply(lambda x, *rest: gemm_of_bytes(x, weight, *rest), x, bias, epilogue, out)


def conv2d(
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    shuffle: int,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    def product(x: QTensor, bias: Tensor | None, epilogue: Epilogue, out: QTensor) -> None:
        conv2d_of_bytes(x, weight, bias, window, groups, shuffle, epilogue, out)

    _multiply(product, x, bias, epilogue, out)
