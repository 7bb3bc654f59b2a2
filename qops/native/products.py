"""Calls of the native GEMM and convolution."""

from ctypes import Structure, c_int64, c_void_p

from torch import Tensor

from qops.native import library
from qops.native.abi import (
    CEpilogue,
    CTensor,
    CVector,
    CWindow,
    c_epilogue,
    c_tensor,
    c_vector,
    c_window,
)
from qops.native.weight_cache import cache_for
from qops.ops.kernels import Window
from qops.ops.values import Epilogue, QTensor

_OPERANDS = (
    *((name, CTensor) for name in ("x", "weight", "out")),
    ("bias", CVector),
    ("epilogue", CEpilogue),
)


class _GemmArgs(Structure):
    _fields_ = (*_OPERANDS, ("cache", c_void_p))


class _ConvArgs(Structure):
    _fields_ = (
        *_OPERANDS,
        ("window", CWindow),
        ("groups", c_int64),
        ("shuffle", c_int64),
        ("cache", c_void_p),
    )


def gemm(
    x: QTensor, weight: QTensor, bias: Tensor | None, epilogue: Epilogue, out: QTensor
) -> None:
    operands = *map(c_tensor, (x, weight, out)), c_vector(bias), c_epilogue(epilogue)
    library.call("gemm", _GemmArgs(*operands, cache_for(weight.data)))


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
    operands = *map(c_tensor, (x, weight, out)), c_vector(bias), c_epilogue(epilogue)
    arguments = _ConvArgs(*operands, c_window(window), groups, shuffle, cache_for(weight.data))
    library.call("conv2d", arguments)
