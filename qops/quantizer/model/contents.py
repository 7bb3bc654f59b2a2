"""Extracts the `Contents` of a quantized model, and fills a float architecture from them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qops.quantizer import internals
from qops.quantizer.copies import home_of, store_computed_weights, tensors
from qops.quantizer.model.members import MEMBERS, ORIGIN, float_tensors, is_beside_a_weight
from qops.quantizer.recipe import joined
from qops.quantizer.runtime.part import parts_of
from qops.quantizer.runtime.weight import layers_of
from qops.quantizer.storage.records import Contents, is_plain
from qops.quantizer.tracing.snapshot import Snapshot


class QuantizedModel(nn.Module):
    """A model that was loaded without its architecture, and so can run only its traces."""


def digests_of(float_model: nn.Module, contents: Contents) -> dict[str, str]:
    """For each part, a hash of the attributes that its traces read, taken from `float_model`.

    Tensors' values do not count, so the model may be on the meta device.
    """
    return {
        path: Snapshot(float_model.get_submodule(path), setup.reads).digest()
        for path, setup in contents.setups.items()
    }


def contents_of(model: nn.Module) -> Contents:
    """The `Contents` of a quantized model, which share its tensors.

    They have only the digests that were loaded with the model. `digests_of` computes new ones.
    """
    layers, floats = layers_of(model), float_tensors(model)
    parts, origin = parts_of(model), vars(model).get(ORIGIN)
    return Contents(
        layers,
        {name: getattr(*home_of(model, name)).dtype for name in layers},
        floats,
        [name for name, value in floats.items() if isinstance(value, nn.Parameter)],
        {
            joined(path, name): value
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if type(value) is Tensor and value.layout == torch.strided and not value.is_meta
        },
        {p: replace(part.current(), signature=part.binder.signature) for p, part in parts.items()},
        {path: part.setup.digest for path, part in parts.items() if part.setup.digest},
        {
            name: value
            for name, value in vars(model).items()
            if not name.startswith("_")
            and name not in vars(model).get(MEMBERS, ())
            and is_plain(value)
        },
        origin and origin.options,
    )


def shell_for(contents: Contents) -> nn.Module:
    """A `QuantizedModel` with an empty submodule at each path that will hold a tensor."""
    root = QuantizedModel().eval()
    for name in (*contents.tensors, *contents.layers):
        module: nn.Module = root
        for step in name.split(".")[:-1]:
            module = internals.children_of(module).setdefault(step, nn.Module().eval())
    return root


def _require_same(name: str, is_same: bool) -> None:
    if not is_same:
        raise ValueError(f"model is not the file's architecture: they differ in {name!r}")


def _put(model: nn.Module, contents: Contents, names: Any) -> None:
    """Sets the tensors `names` in `model` to those of `contents`. Tied parameters stay tied."""
    made: dict[int, Tensor] = {}
    for name in names:
        (home, last), value = home_of(model, name), contents.tensors[name]
        parameters = internals.parameters_of(home)
        if last in parameters or (
            name in contents.parameters and last not in internals.buffers_of(home)
        ):
            parameters[last] = made.setdefault(id(value), nn.Parameter(value, False))
        elif last in vars(home):
            vars(home)[last] = value
        else:
            internals.buffers_of(home)[last] = value.detach()
        internals.relist_weights(home)


def _has_slot(model: nn.Module, name: str) -> bool:
    """Whether `model` has a place for the tensor `name`, even one that holds None."""
    try:
        home, last = home_of(model, name)
    except AttributeError:
        return False
    return is_beside_a_weight(name) or last in {
        *internals.parameters_of(home),
        *internals.buffers_of(home),
        *vars(home),
    }


def _match(model: nn.Module, contents: Contents) -> set[str]:
    """Raises unless `model` has the stored architecture. Its computed weights become parameters.

    Returns the names of the stored tensors that this makes obsolete, such as `weight_norm`'s
    `weight_g` and `weight_v`.
    """
    stored = {name: tuple(value.shape) for name, value in contents.tensors.items()}
    stored |= {name: layer.shape for name, layer in contents.layers.items()}
    # Formats 1 and 2 hold the tensors that a weight is computed from and not the weight, so those
    # are put in first.
    sources = [
        n for n, t in tensors(model).items() if n in contents.tensors and stored[n] == t.shape
    ]
    _put(model, contents, sources)
    computed = store_computed_weights(model)
    ours = tensors(model)
    for name, value in ours.items():
        is_made = name in computed and name not in stored and not value.is_meta
        _require_same(name, is_made or stored.get(name) == value.shape)
    gone = {name for name in sources if name not in ours}
    for name in stored.keys() - ours.keys() - gone:
        _require_same(name, _has_slot(model, name) or name == "_precision")
    return gone


def fill(model: nn.Module, contents: Contents) -> None:
    """Gives an architecture or a shell the stored attributes and all but the quantized tensors."""
    gone = set() if isinstance(model, QuantizedModel) else _match(model, contents)
    _put(model, contents, [name for name in contents.tensors if name not in gone])
    for name, value in contents.loose.items():
        if _has_slot(model, name):
            setattr(*home_of(model, name), value)
    for name, value in contents.attributes.items():
        if not (name.startswith("_") or hasattr(nn.Module, name)):
            vars(model)[name] = value
