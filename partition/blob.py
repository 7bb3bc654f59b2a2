"""Writes one fused op as a blob. docs/executorch.md defines the format; csrc/blob.cpp reads it."""

import struct
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir.tensor import dim_order_from_stride
from torch import Tensor

from inductor_patterns.nodes import require
from qops.ops.schema import Op
from qops.ops.values import NO_EPILOGUE, QParams, QTensor

VERSION = 1
MAX_RANK = 6
MAX_ARGUMENTS = 24

# A blob names each of these by its position, so they never change order.
OPS = ("pixel_shuffle", "pixel_unshuffle", "upsample", "gemm", "conv2d")
_DTYPES = ("int8", "uint8", "float32", "float64", "int16", "int32", "int64")
_MODES = ("nearest", "nearest-exact", "bilinear")
_ACTIVATIONS = (
    *("none", "relu", "hardtanh", "leaky_relu", "prelu", "sigmoid", "hardsigmoid", "hardswish"),
    *("silu", "gelu", "gelu_tanh", "tanh"),
)

_PREFIX = struct.Struct("<4s2I")
_HEADER = struct.Struct("<I5i3f16i2d")
_RECORD = struct.Struct("<d3iI6i7Bx")
_ABSENT = _RECORD.pack(0, 0, 0, -1, *[0] * 14)
_DATA_START = _PREFIX.size + _HEADER.size + 8 * _RECORD.size


@dataclass(frozen=True)
class Argument:
    """What the caller passes at `position`. `example` is a fake tensor or a symbolic size."""

    position: int
    example: Any

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype


def _slots(named: dict[str, Any]) -> dict[str, QTensor | None]:
    """The tensors that the op reads, in the order of their records."""
    epilogue, weight = named.get("epilogue", NO_EPILOGUE), named.get("weight")
    vectors = {"weight's scale": None, "weight's zero point": None}
    if weight is not None:
        affine = weight.qparams.scale, weight.qparams.zero_point
        numbers = [isinstance(each, int | float) for each in affine]
        vectors = {k: None if n else v for k, v, n in zip(vectors, affine, numbers, strict=True)}
        scalars = affine[0] if numbers[0] else 1.0, affine[1] if numbers[1] else 0
        weight = QTensor(weight.data, QParams(*scalars, weight.qparams.dtype))
    vectors.update(bias=named.get("bias"), slope=epilogue.slope)
    plain = {
        name: None if v is None else QTensor(v, QParams(1.0, 0, v.dtype))
        for name, v in vectors.items()
    }
    return {"input": named["x"], "weight": weight, **plain, "residual": epilogue.residual}


def check(op: Op, values: list[Any]) -> None:
    """Raises `Declined` unless the format can hold `op` on these example values."""
    require(op.name in OPS, f"the delegate has no {op.name}")
    named = dict(zip(op.parameters, values, strict=True))
    present = {name: each for name, each in _slots(named).items() if each is not None}
    for name, operand in present.items():
        require(operand.data.device.type == "cpu", f"its {name} is not on the CPU")
        require(operand.data.dim() <= MAX_RANK, f"its {name} has more than {MAX_RANK} dimensions")
    qparams = {name: operand.qparams for name, operand in present.items()}
    for name, each in {**qparams, "result": named["out"]}.items():
        require(
            isinstance(each.scale, int | float) and isinstance(each.zero_point, int),
            f"its {name}'s scale or zero point is computed at run time",
        )
    if "weight" in present:
        require(present["weight"].data.shape[-1] != 0, "its weight is empty")


def _record(operand: QTensor | None, data: bytearray) -> bytes:
    """Describes `operand`, and appends it to `data` if it is a constant."""
    if operand is None:
        return _ABSENT
    held: Argument | Tensor = operand.data
    if isinstance(held, Argument):
        tensor, position, offset = held.example, held.position, 0
    else:
        data += bytes(-len(data) % 16)
        tensor, position, offset = held.detach().contiguous(), -1, _DATA_START + len(data)
        data += tensor.numpy().tobytes()
    order = range(tensor.dim()) if offset else dim_order_from_stride(tensor.stride())
    unused = [0] * (MAX_RANK - tensor.dim())
    return _RECORD.pack(
        operand.qparams.scale,
        operand.qparams.zero_point,
        _DTYPES.index(str(tensor.dtype).removeprefix("torch.")),
        position,
        offset,
        *(size if isinstance(size, int) else -1 for size in tensor.shape),
        *unused,
        *(tensor.dim(), *order, *unused),
    )


def _window(named: dict[str, Any]) -> list[int]:
    return [
        named.get("factor", named.get("shuffle", 1)),
        named.get("groups", 1),
        *named.get("stride", (1, 1)),
        *named.get("padding", (0, 0, 0, 0)),
        *named.get("dilation", (1, 1)),
    ]


def _resize(named: dict[str, Any]) -> list[Any]:
    resize = named.get("resize")
    size = (resize and resize.size) or (0, 0)
    return [
        _MODES.index(resize.mode) if resize else 0,
        bool(resize and resize.align_corners),
        *(0 if isinstance(each, Argument) else each for each in size),
        *(each.position if isinstance(each, Argument) else -1 for each in size),
        *((resize and resize.scale_factors) or (0, 0)),
    ]


def encode(op: Op, values: list[Any], result: Argument) -> bytes:
    """`values` holds an `Argument` or a constant in place of each tensor and size."""
    named: dict[str, Any] = dict(zip(op.parameters, values, strict=True))
    out, epilogue, data = named["out"], named.get("epilogue", NO_EPILOGUE), bytearray()
    out_slot: Any = result
    records = [_record(each, data) for each in (*_slots(named).values(), QTensor(out_slot, out))]
    scalars = torch.tensor([epilogue.gain, epilogue.alpha, epilogue.beta], dtype=torch.float32)
    header = _HEADER.pack(
        _DATA_START + len(data),
        OPS.index(op.name),
        result.position + 1,
        *out.bounds,
        _ACTIVATIONS.index(epilogue.activation),
        *scalars.tolist(),  # Too large a bound has become an infinity.
        *_window(named),
        *_resize(named),
    )
    body = b"".join([header, *records, data])
    return _PREFIX.pack(b"QOPS", VERSION, zlib.crc32(body)) + body
