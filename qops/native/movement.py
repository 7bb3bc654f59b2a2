"""Calls of the native kernels that take no weights."""

from ctypes import Structure, c_float, c_int32, c_int64
from dataclasses import replace

from qops.native import library
from qops.native.abi import CEpilogue, CTensor, CWindow, c_epilogue, c_tensor, c_window
from qops.ops.kernels import Resampling, Window
from qops.ops.values import POOL_REDUCTIONS, RESIZE_MODES, Epilogue, QTensor

_X_AND_OUT = (("x", CTensor), ("out", CTensor))


class _ShuffleArgs(Structure):
    _fields_ = (*_X_AND_OUT, ("factor", c_int64))


class _UpsampleArgs(Structure):
    _fields_ = (
        *_X_AND_OUT,
        ("epilogue", CEpilogue),
        ("mode", c_int32),
        ("align_corners", c_int32),
        ("steps", c_float * 2),
    )


class _PointwiseArgs(Structure):
    _fields_ = (
        *((name, CTensor) for name in ("x", "factor", "out", "slope")),
        ("epilogue", CEpilogue),
    )


class _PoolArgs(Structure):
    _fields_ = (*_X_AND_OUT, ("window", CWindow), ("reduction", c_int32))


class _AdaptivePoolArgs(Structure):
    _fields_ = _X_AND_OUT


def pixel_shuffle(x: QTensor, factor: int, out: QTensor) -> None:
    library.call("pixel_shuffle", _ShuffleArgs(c_tensor(x), c_tensor(out), factor))


def pixel_unshuffle(x: QTensor, factor: int, out: QTensor) -> None:
    library.call("pixel_unshuffle", _ShuffleArgs(c_tensor(x), c_tensor(out), factor))


def upsample(x: QTensor, resampling: Resampling, epilogue: Epilogue, out: QTensor) -> None:
    arguments = _UpsampleArgs(
        c_tensor(x),
        c_tensor(out),
        c_epilogue(epilogue),
        RESIZE_MODES.index(resampling.mode),
        resampling.align_corners,
        resampling.steps,
    )
    library.call("upsample", arguments)


def pointwise(x: QTensor, factor: QTensor | None, epilogue: Epilogue, out: QTensor) -> None:
    slope = None if epilogue.slope is None else QTensor(epilogue.slope)
    tensors = map(c_tensor, (x, factor, out, slope))
    library.call("pointwise", _PointwiseArgs(*tensors, c_epilogue(replace(epilogue, slope=None))))


def pool2d(x: QTensor, reduction: str, window: Window, out: QTensor) -> None:
    reduction_code = POOL_REDUCTIONS.index(reduction)
    library.call("pool2d", _PoolArgs(c_tensor(x), c_tensor(out), c_window(window), reduction_code))


def adaptive_avg_pool2d(x: QTensor, out: QTensor) -> None:
    library.call("adaptive_avg_pool2d", _AdaptivePoolArgs(c_tensor(x), c_tensor(out)))
