"""The container of a `.qops` file: a zip archive of `model.json` and one entry for each tensor."""

import io
import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from qops.quantizer.storage.encoding import Decoder, Encoder

FORMAT = "qops model"
# Against zip bombs, a file may unpack to `_MOST_INFLATION` times its size plus `_SMALL` bytes. Real
# ones stay far below: graphs compress about twentyfold, and tensors are not compressed.
_MOST_INFLATION, _SMALL = 100, 2**22

Destination = str | os.PathLike[str] | IO[bytes]
Source = Destination | bytes


class Newer(ValueError):
    """The file has a newer format version than this release reads."""


def _replace(path: Path, data: memoryview) -> None:
    """Writes `path` atomically, through a temporary file, so that a failure keeps the old one."""
    draft = path.with_name(f".{uuid.uuid4().hex}.qops")
    try:
        with draft.open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_binary(file: Any, method: str) -> None:
    """Raises a TypeError unless `file` is valid for `method`, which is "read" or "write"."""
    is_stream = hasattr(file, method) and not isinstance(file, io.TextIOBase)
    is_data = method == "read" and isinstance(file, bytes | bytearray | memoryview)
    if not (is_stream or is_data or isinstance(file, str | os.PathLike)):
        raise TypeError(f"file must be a path or a binary file, not {type(file).__name__}")


def write(file: Destination, version: int, record: Any) -> None:
    """Encodes `record` and writes it as an archive. Tensors keep their order in memory."""
    encoder = Encoder()
    body = encoder.value(record)
    orders = [sorted(range(t.ndim), key=t.stride, reverse=True) for t in encoder.tensors]
    pairs = list(zip(encoder.tensors, orders, strict=True))
    table = [encoder.value([value.dtype, list(value.shape), order]) for value, order in pairs]
    header = {"format": FORMAT, "version": version, "tensors": table, "model": body}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("model.json"), json.dumps(header), zipfile.ZIP_DEFLATED)
        for index, (value, order) in enumerate(pairs):
            flat = value.detach().cpu().permute(order).flatten()
            data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
            archive.writestr(zipfile.ZipInfo(f"tensors/{index}"), data.tobytes())
    if not isinstance(file, str | os.PathLike):
        file.write(buffer.getbuffer())
    elif (path := Path(file)).exists() and not path.is_file():  # A pipe or a device.
        path.write_bytes(buffer.getbuffer())
    else:
        _replace(path.resolve(), buffer.getbuffer())


def _tensor(data: bytes, dtype: torch.dtype, shape: list[int], order: list[int]) -> Tensor:
    """Rebuilds a tensor from its bytes. `order` lists its dimensions, outermost in memory first."""
    empty = torch.empty(0, dtype=dtype, device="cpu")
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else empty
    stored = flat.view([shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(shape))]).clone()


def contents(file: Source) -> bytes:
    """All the bytes of `file`. They are read at once, as `zipfile` cannot seek in a pipe."""
    if isinstance(file, str | os.PathLike):
        return Path(file).read_bytes()
    if isinstance(file, bytes | bytearray | memoryview):
        return bytes(file)
    if file.seekable():
        file.seek(0)
    return file.read()


def read(data: bytes, newest: int) -> tuple[int, Any, list[Tensor]]:
    """Returns an archive's format version, its still encoded record, and its tensors.

    It raises `Newer` if the version is above `newest`.
    """
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        is_plain = all(
            e.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries
        )
        size = sum(entry.file_size for entry in entries)
        if not is_plain or size > _MOST_INFLATION * len(data) + _SMALL:
            raise ValueError(f"its {len(data):,} bytes would unpack to {size:,}")

        def entry(name: str) -> bytes:
            with archive.open(name) as stream:  # No more is inflated than the entry declares.
                return stream.read(archive.getinfo(name).file_size + 1)

        header = json.loads(entry("model.json"))
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}")
        if header["version"] > newest:
            raise Newer(
                f"the file is from a newer qops: it has format version {header['version']}, "
                f"and this release reads up to {newest}. Upgrade qops."
            )
        tensors = [
            _tensor(entry(f"tensors/{index}"), *Decoder([]).value(row))
            for index, row in enumerate(header["tensors"])
        ]
    return header["version"], header["model"], tensors
