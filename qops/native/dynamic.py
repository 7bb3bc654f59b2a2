"""Calls of the native kernels that round their float input themselves."""

from collections.abc import Sequence
from ctypes import Structure, c_float, c_int32, c_void_p

from torch import Tensor

from qops.native import library
from qops.native.abi import DTYPES, CTensor, CVector, c_epilogue, c_tensor, c_vector
from qops.native.products import _GemmArgs
from qops.native.weight_cache import cache_for
from qops.ops.kernels import Direction, Rounding
from qops.ops.values import Epilogue, QTensor


class _DynamicGemmArgs(Structure):
    _fields_ = (("gemm", _GemmArgs), ("dtype", c_int32), ("eps", c_float), ("symmetric", c_int32))


class _Matrix(Structure):
    _fields_ = (("weight", CTensor), ("bias", CVector), ("cache", c_void_p))


class _Direction(Structure):
    _fields_ = (
        *((name, _Matrix) for name in ("input", "state", "projection")),
        *((name, CTensor) for name in ("h", "c", "out")),
    )


class _LstmArgs(Structure):
    _fields_ = (("x", CTensor), ("directions", _Direction * 2), ("direction_count", c_int32))


def dynamic_gemm(
    x: Tensor,
    rounding: Rounding,
    weight: QTensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    operands = *map(c_tensor, (QTensor(x), weight, out)), c_vector(bias), c_epilogue(epilogue)
    gemm = _GemmArgs(*operands, cache_for(weight.data))
    gemm.x.qmin, gemm.x.qmax = rounding.qmin, rounding.qmax
    arguments = gemm, DTYPES.index(rounding.dtype), rounding.eps, rounding.symmetric
    library.call("dynamic_gemm", _DynamicGemmArgs(*arguments))


def _c_matrix(weight: QTensor | None, bias: Tensor | None = None) -> _Matrix:
    if weight is None:
        return _Matrix()
    return _Matrix(c_tensor(weight), c_vector(bias), cache_for(weight.data))


def _c_direction(direction: Direction) -> _Direction:
    return _Direction(
        _c_matrix(direction.input_weight, direction.input_bias),
        _c_matrix(direction.state_weight, direction.state_bias),
        _c_matrix(direction.projection),
        *(c_tensor(QTensor(floats)) for floats in (direction.h, direction.c, direction.out)),
    )


def lstm_layer(x: Tensor, directions: Sequence[Direction]) -> None:
    arguments = c_tensor(QTensor(x)), tuple(map(_c_direction, directions)), len(directions)
    library.call("lstm_layer", _LstmArgs(*arguments))
