"""`qops.save` and `qops.load`: a zip archive of `model.json` and one entry for each tensor."""

import io
import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from qops.quantizer.copies import eval_copy, tensors, unwrapped
from qops.quantizer.result import records
from qops.quantizer.result.allowed import MissingOp
from qops.quantizer.result.dropin import parts_of, with_parts
from qops.quantizer.result.encoding import Decoder, Encoder
from qops.quantizer.result.floats import skeleton_of
from qops.quantizer.result.neighbours import trace_nearby

FORMAT, VERSION = "qops model", 2

File = str | os.PathLike[str] | IO[bytes]


def _outside_parts(model: nn.Module) -> dict[str, torch.Tensor]:
    inside = {id(t) for part in parts_of(model).values() for t in tensors(part).values()}
    return {name: value for name, value in tensors(model).items() if id(value) not in inside}


def save(model: nn.Module, file: File) -> None:
    """Writes a model that `quantize` returned to a path or a binary file."""
    if not isinstance(model, nn.Module) or not (parts := parts_of(model := unwrapped(model))):
        raise TypeError(f"model must come from qops.quantize, but is a {type(model).__name__}")
    if "" in parts:
        trace_nearby(parts[""]._qops)
    encoder = Encoder()
    described = {path: records.describe(part) for path, part in parts.items()}
    body = encoder.value({"parts": described, "floats": _outside_parts(model)})
    orders = [sorted(range(t.ndim), key=lambda d, t=t: -t.stride(d)) for t in encoder.tensors]  # type: ignore[misc]
    table = [
        encoder.value([value.dtype, list(value.shape), order])
        for value, order in zip(encoder.tensors, orders, strict=True)
    ]
    header = {"format": FORMAT, "version": VERSION, "tensors": table, "model": body}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("model.json"), json.dumps(header), zipfile.ZIP_DEFLATED)
        for index, (value, order) in enumerate(zip(encoder.tensors, orders, strict=True)):
            flat = (
                value.detach()
                .cpu()
                .permute(order)
                .flatten()
                .clone(memory_format=torch.contiguous_format)
            )
            archive.writestr(
                zipfile.ZipInfo(f"tensors/{index}"), flat.view(torch.uint8).numpy().tobytes()
            )
    _write(buffer.getbuffer(), file)


def _write(data: memoryview, file: File) -> None:
    """A file is written beside its place and then moved there, so a failure keeps the old one."""
    if not isinstance(file, str | os.PathLike):
        file.write(data)
        return
    path = Path(file).resolve()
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


def _tensor(data: bytes, dtype: torch.dtype, shape: list[int], order: list[int]) -> torch.Tensor:
    """`order` lists the dimensions from the outermost in memory."""
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    stored = flat.view([shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(shape))]).clone()


class _Newer(ValueError):
    pass


def _read(file: File) -> dict[str, Any]:
    with zipfile.ZipFile(file) as archive:
        header = json.loads(archive.read("model.json"))
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}")
        if header["version"] > VERSION:
            raise _Newer(
                f"the file is from a newer qops: it has format version {header['version']}, "
                f"and this release reads up to {VERSION}. Upgrade qops."
            )
        values = [
            _tensor(archive.read(f"tensors/{index}"), *Decoder([]).value(entry))
            for index, entry in enumerate(header["tensors"])
        ]
    return dict(Decoder(values).value(header["model"]))


def _skeleton(model: nn.Module, path: str, record: dict[str, Any]) -> nn.Module:
    try:
        skeleton = skeleton_of(model.get_submodule(path)).float()
    except AttributeError:
        raise ValueError(f"model is not the file's architecture: it has no {path!r}") from None
    known = record["tensors"] | {name: fields[0] for name, fields in record["spares"].items()}
    ours = tensors(skeleton)
    for name in [*ours, *record["spares"]]:
        stored = known.get(name)
        stored = record["tensors"][stored] if isinstance(stored, str) else stored
        if stored is None or name not in ours or stored.shape != ours[name].shape:
            name = f"{path}.{name}".lstrip(".")
            raise ValueError(f"model is not the file's architecture: they differ in {name!r}")
    return skeleton


def _fill(model: nn.Module, floats: dict[str, torch.Tensor]) -> None:
    ours = _outside_parts(model)
    for name in sorted(ours.keys() | floats.keys()):
        if name not in ours or name not in floats or ours[name].shape != floats[name].shape:
            raise ValueError(f"model is not the file's architecture: they differ in {name!r}")
        ours[name].data = floats[name]


def load(file: File, model: nn.Module | None = None) -> nn.Module:
    """Reads what `save` wrote, onto the CPU.

    Args:
        file: A path or a binary file.
        model: The float architecture, with any weights. It is not changed. It is needed if the
            model did not trace whole, and otherwise gives the result its class and methods.
    """
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    try:
        body = _read(file)
        described, floats = body["parts"], body["floats"]
        parts = {path: records.restore(record, None) for path, record in described.items()}
    except (_Newer, MissingOp, FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except Exception as error:  # Damage can surface at any step, as any kind of error.
        raise ValueError(f"the file is damaged, or is not from qops.save: {error}") from error
    if model is None:
        if "" not in parts:
            raise ValueError(
                "the model in this file has parts that did not trace, so it needs its "
                "architecture: pass a float model with any weights, as in qops.load(file, model)"
            )
        return parts[""]
    model = eval_copy(model)
    if any(value.is_meta for value in tensors(model).values()):
        model.to_empty(device="cpu")
    parts = {
        path: records.restore(record, _skeleton(model, path, record))
        for path, record in described.items()
    }
    result = with_parts(model.cpu(), parts)
    _fill(result, floats)
    return result
