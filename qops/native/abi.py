"""The structs that the kernels of `qops.h` share, and their conversion from Python values."""

import ctypes
from ctypes import c_double, c_float, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from qops.ops.kernels import Window
from qops.ops.values import ACTIVATIONS, Epilogue, QTensor

DTYPES = (
    torch.int8,
    torch.uint8,
    torch.float32,
    torch.float64,
    torch.int16,
    torch.int32,
    torch.int64,
)


class CVector(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64), ("value", c_double), ("dtype", c_int32))


class CTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("sizes", c_int64 * 4),
        ("strides", c_int64 * 4),
        ("scale", CVector),
        ("zero_point", CVector),
        ("dtype", c_int32),
        ("qmin", c_int32),
        ("qmax", c_int32),
    )


class CEpilogue(ctypes.Structure):
    _fields_ = (
        ("residual", CTensor),
        ("slope", CVector),
        ("activation", c_int32),
        ("gain", c_float),
        ("alpha", c_float),
        ("beta", c_float),
    )


class CWindow(ctypes.Structure):
    _fields_ = tuple((name, c_int64 * 2) for name in ("size", "stride", "padding", "dilation"))


def c_vector(values: Tensor | float | None) -> CVector:
    if not isinstance(values, Tensor):
        return CVector(value=values or 0)
    stride = values.stride(0) if values.numel() > 1 else 0
    return CVector(values.data_ptr(), stride, 0, DTYPES.index(values.dtype))


def c_tensor(operand: QTensor | None) -> CTensor:
    if operand is None:
        return CTensor()
    data, qparams = operand.data, operand.qparams
    missing = 4 - data.dim()
    return CTensor(
        data.data_ptr(),
        (*data.shape, *[1] * missing),
        (*data.stride(), *[0] * missing),
        c_vector(qparams.scale),
        c_vector(qparams.zero_point),
        DTYPES.index(data.dtype),
        *qparams.bounds,
    )


def c_epilogue(epilogue: Epilogue) -> CEpilogue:
    return CEpilogue(
        c_tensor(epilogue.residual),
        c_vector(epilogue.slope),
        ACTIVATIONS.index(epilogue.activation),
        epilogue.gain,
        epilogue.alpha,
        epilogue.beta,
    )


def c_window(window: Window) -> CWindow:
    return CWindow(window.size, window.stride, window.padding, window.dilation)
