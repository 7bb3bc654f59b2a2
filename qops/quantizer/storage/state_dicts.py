"""Stores a recipe in a state dict.

Each module writes its own share, so the state dict of any submodule is complete.
"""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from qops.quantizer.recipe import Layer, Recipe, Uses, joined
from qops.quantizer.storage.recipes import VERSION, Packer, Unpacker

RECIPE, VERSION_KEY = "qops_recipe", "qops_version"


def entries(layers: dict[str, Layer], uses: Uses | None, is_incomplete: bool) -> dict[str, Tensor]:
    """One module's state dict entries: its codes and scales, and its recipe as JSON bytes.

    `uses` is None for a module that is not traced.
    """
    packer, found = Packer(), dict[str, Tensor]()
    record: dict[str, Any] = {"version": VERSION}
    record["layers"] = {name: packer.layer(layer) for name, layer in layers.items()}
    if uses is not None:
        record |= {"uses": packer.uses(uses), "is_incomplete": is_incomplete}
    for name, layer in layers.items():
        # safetensors takes only contiguous tensors.
        found |= {f"{name}_codes": layer.codes.contiguous(), f"{name}_scales": layer.scales}
    text = json.dumps(record | packer.tables(), separators=(",", ":"))
    return found | {RECIPE: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()}


def require_known(version: int) -> None:
    if version > VERSION:
        raise ValueError(f"the state dict is from a newer qops (format {version}): upgrade qops")


def take_recipe(state: dict[str, Any], prefix: str, paths: Iterable[str]) -> Recipe:
    """Pops the entries of the modules at `paths` from `state`, and returns their recipe.

    It raises a `KeyError` if a layer's codes or scales are missing.
    """
    recipe = Recipe()
    for path in paths:
        if (data := state.pop(prefix + joined(path, RECIPE), None)) is None:
            continue
        record = json.loads(data.cpu().numpy().tobytes())
        require_known(record["version"])
        unpacker = Unpacker(record)
        for name, row in record["layers"].items():
            name = joined(path, name)
            stored = (state.pop(f"{prefix}{name}_{role}") for role in ("codes", "scales"))
            recipe.layers[name] = unpacker.layer(row, *stored)
        if "uses" in record:
            recipe.uses[path] = unpacker.uses(record["uses"])
            recipe.incomplete += [path] * record["is_incomplete"]
    return recipe
