"""Pickles a part. Its class is made at run time, and fx would trace its graph again."""

import io
import pickle
from typing import Any

import torch

from qops.quantizer.result import records
from qops.quantizer.result.dropin import Quantized
from qops.quantizer.result.encoding import Decoder, Encoder

VERSION = 2


def reduce(module: Quantized) -> tuple[Any, ...]:
    encoder = Encoder(objects=[])
    record = encoder.value(records.describe(module))
    try:
        torch.save(module._qops.skeleton, skeleton := io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        # A local class, say. The graphs need none of it, and a call that does will say so.
        torch.save(None, skeleton := io.BytesIO())
    return restore, (VERSION, record, encoder.tensors, encoder.objects, skeleton.getvalue())


def restore(version: int, *contents: Any) -> Quantized:
    if version > VERSION:
        raise ValueError(f"the pickle is from a newer qops (format {version}): upgrade qops")
    record, tensors, objects, stored = contents
    try:
        skeleton = torch.load(io.BytesIO(stored), "cpu", weights_only=False)
    except (ImportError, AttributeError):  # The model's code is not installed here.
        skeleton = None
    return records.restore(Decoder(tensors, objects).value(record), skeleton)
