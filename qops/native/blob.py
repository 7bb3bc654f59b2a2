"""Writes blobs: serialized programs, which csrc/program reads and docs/programs.md defines."""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qops.spec.values import NATIVE_DTYPES

VERSION = 2

# A blob names a memory format by its position here.
_FORMATS = (torch.contiguous_format, torch.channels_last)
# The tag byte that starts each item of a blob.
_NONE, _INTEGER, _REAL, _TEXT, _VALUE, _LIST = range(6)


@dataclass(frozen=True)
class Value:
    """A tensor or a number that an earlier node defines."""

    index: int


def _item(item: Any) -> bytes:
    if item is None:
        return bytes([_NONE])
    if isinstance(item, float):
        return struct.pack("<Bd", _REAL, item)
    if isinstance(item, str):
        return struct.pack("<Bq", _TEXT, len(item.encode())) + item.encode()
    if isinstance(item, Value):
        return struct.pack("<Bq", _VALUE, item.index)
    if isinstance(item, list | tuple):
        return struct.pack("<Bq", _LIST, len(item)) + b"".join(map(_item, item))
    if isinstance(item, torch.dtype | torch.memory_format):
        item = (NATIVE_DTYPES if isinstance(item, torch.dtype) else _FORMATS).index(item)
    return struct.pack("<Bq", _INTEGER, item)


def _typed(argument: Any, kind: str) -> Any:
    """Converts integers to floats where the schema type `kind` is float, as a blob requires."""
    if isinstance(argument, list | tuple):
        return [_typed(each, kind) for each in argument]
    return float(argument) if "float" in kind and argument is not None else argument


def as_tensor(blob: bytes) -> Tensor:
    return torch.frombuffer(bytearray(blob), dtype=torch.uint8).clone()


class Writer:
    """Collects nodes, whose arguments follow the schemas of csrc/program/schemas.h."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._data = bytearray()
        self._values = 0

    def add(self, op: str, *arguments: Any, module: str = "", results: int = 1) -> Value:
        """Appends a node and returns its first result. Any others have the next indices."""
        self._nodes.append([op, module, *arguments])
        self._values += results
        return Value(self._values - results)

    def add_op(self, op: Any, arguments: Sequence[Any], module: str = "") -> Value:
        """Appends a call of `op`, an overload in `torch.ops.qops`, and returns its first result."""
        schema = op._schema
        given = map(_typed, arguments, [str(each.type) for each in schema.arguments])
        name = schema.name.removeprefix("qops::")
        return self.add(name, *given, module=module, results=len(schema.returns))

    def constant(self, tensor: Tensor, dim_order: list[int]) -> Value:
        """Stores `tensor` in the blob, dense in `dim_order`, and returns its value."""
        self._data += bytes(-len(self._data) % 16)
        value = self.add("constant", tensor.dtype, tensor.shape, dim_order, len(self._data))
        self._data += tensor.detach().permute(dim_order).numpy().tobytes()
        return value

    def finish(self) -> bytes:
        """Returns the whole blob: its header, nodes and constants."""
        nodes = _item(self._nodes)
        body = b"".join([nodes, bytes(-len(nodes) % 16), self._data])
        if len(body) + 16 >= 2**32:
            raise ValueError(f"a region's constants must take under 4 GiB, got {len(body):,} bytes")
        length = struct.pack("<I", len(body) + 16)
        checksum = zlib.crc32(body, zlib.crc32(length))
        return struct.pack("<4s2I", b"QOPS", VERSION, checksum) + length + body
