"""Loads pickles of formats 1 and 2. They name `restore` by this path, so it must not move."""

from typing import Any

import torch

from qops.quantizer.legacy.files import OldDecoder, convert
from qops.quantizer.model.assembly import architecture_in, build


def restore(
    version: int, record: Any, tensors: Any, objects: Any, skeleton: bytes
) -> torch.nn.Module:
    with torch.inference_mode(False), torch.no_grad():
        contents = convert({"": OldDecoder(tensors, objects).value(record)}, {})
    return build(contents, architecture_in(skeleton, False))
