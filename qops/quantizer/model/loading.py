"""The part of `load_state_dict` that replaces a quantized model's recipe by the stored one.

The model may have been calibrated on other data, so its ranges and gains may all differ.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from qops.quantizer.copies import device_of_model, home_of, tensors
from qops.quantizer.graph import names
from qops.quantizer.model import members
from qops.quantizer.model.contents import QuantizedModel
from qops.quantizer.recipe import LOST, Layer, Recipe, joined
from qops.quantizer.runtime.part import Setup, parts_of
from qops.quantizer.runtime.weight import layers_of
from qops.quantizer.storage import state_dicts

# Called once the float tensors are loaded, to get each part's new `Setup`. A setup with no traces
# removes its part.
Pending = Callable[[], dict[str, Setup]]

_OLD_RANGES = "activation_qparams"  # In formats 1 and 2, each traced module has this key.
_NEEDS_CODE = "this state dict needs the model's architecture, as in qops.load(file, model)"


def _lacking(model: nn.Module, state: dict[str, Any], prefix: str) -> list[str]:
    """The recipe keys that `model` expects and that are missing from `state`."""
    has_recipe = any(k.startswith(prefix) and k.endswith(state_dicts.RECIPE) for k in state)
    keys = [] if has_recipe else [prefix + state_dicts.RECIPE]
    for path, module in model.named_modules():
        weights = [
            name for name in members.own_layers(module) if not members.is_beside_a_weight(name)
        ]
        if not all(prefix + joined(path, name) in state for name in weights):
            keys.append(prefix + joined(path, state_dicts.RECIPE))
    if "" in parts_of(model) and prefix + state_dicts.VERSION_KEY in state:
        keys.append(prefix + state_dicts.RECIPE)
    return [key for key in dict.fromkeys(keys) if key not in state]


def _make_room_for_biases(
    model: nn.Module, state: dict[str, Any], prefix: str, old: dict[str, Setup]
) -> None:
    """Adds a bias to each layer that has none in `model` but has one in `state`.

    Such a bias comes from a norm that format 1 or 2 had folded into the layer.
    """
    for path, module in model.named_modules():
        key = prefix + joined(path, "bias")
        if key in state and getattr(module, "bias", 0) is None and hasattr(module, "weight"):
            values = torch.empty_like(
                state[key], dtype=module.weight.dtype, device=module.weight.device
            )
            module.bias = nn.Parameter(values, False)
            for setup in old.values():
                setup.outdated = f"{key!r} is new"


def _put_layers(model: nn.Module, layers: dict[str, Layer]) -> None:
    """Makes copies of `layers` the model's quantized weights. Any others go back to float."""
    present, held = layers_of(model), tensors(model)
    device = device_of_model(model)
    shapes = {name: tuple(t.shape) for name, t in held.items()} | {
        n: each.shape for n, each in present.items()
    }
    for name, layer in layers.items():
        if not members.is_beside_a_weight(name) and shapes.get(name) != layer.shape:
            raise ValueError(
                f"{name} has shape {list(layer.shape)} in the state dict, but not in the model"
            )
    given = {present[name] for name in layers if name in present}
    members.drop_layers(model, [name for name, layer in present.items() if layer not in given])
    copies = {
        each: replace(each, scales=each.scales.to(device, copy=True)).with_codes(
            each.codes.to(device)
        )
        for each in layers.values()
    }
    members.put_layers(model, {name: copies[layer] for name, layer in layers.items()}, {})


def _forms(model: nn.Module, setups: dict[str, Setup]) -> dict[str, Any]:
    """The `Form` of an example call for each module that has one, by path, for tracing again."""
    origin = vars(model).get(members.ORIGIN)
    is_root = "" not in setups or len(setups[""].stack) == 1
    examples = origin.examples if origin and is_root else {}
    return examples | {path: setup.traces[0].form for path, setup in setups.items()}


def _setups(model: nn.Module, old: dict[str, Setup], recipe: Recipe) -> dict[str, Setup]:
    """The parts' setups for `recipe`. Traces hold no weights or ranges, so most can be reused."""
    found = {path: replace(setup, traces=[]) for path, setup in old.items()}
    floats = None
    for path, uses in recipe.uses.items():
        setup = old.get(path) or Setup([], {}, names.stack_of(model, path))
        setup = replace(setup, uses=uses, is_incomplete=path in recipe.incomplete)
        if not _is_reusable(setup):
            # Imported late, since it loads `torch.export`.
            from qops.quantizer.model import retracing

            floats = members.dequantized(model) if floats is None else floats
            if setup.traces:
                setup = retracing.traced_again(floats.get_submodule(path), setup)
            elif call := retracing.example_for(floats, path, _forms(model, old)):
                setup.traces = retracing.traces_for(
                    floats.get_submodule(path), [call], setup.stack, False
                )
        found[path] = setup
    return found


def _is_reusable(setup: Setup) -> bool:
    """Whether the traces are up to date, and are not tied to one set of weights."""
    return bool(setup.traces) and not (setup.outdated or any(t.is_rigid for t in setup.traces))


def take_state(model: nn.Module, state: dict[str, Any], prefix: str, missing: list[str]) -> Pending:
    """Pops the recipe's entries from `state`, and installs its quantized weights in `model`.

    The float tensors stay in `state` for PyTorch to load. Recipe keys that `state` lacks are added
    to `missing`.
    """
    old = {path: part.current() for path, part in parts_of(model).items()}
    keys = [key for key in state if key.startswith(prefix)]
    versions = [key for key in keys if key.endswith(state_dicts.VERSION_KEY)]
    state_dicts.require_known(max((int(state[key]) for key in versions), default=1))
    is_old = any(key.endswith(_OLD_RANGES) for key in keys)
    if not hasattr(model, "_precision"):  # A dummy parameter in the state dicts of formats 1 and 2.
        state.pop(f"{prefix}_precision", None)
    if isinstance(model, QuantizedModel) and (is_old or not _is_reusable(old[""])):
        raise ValueError(_NEEDS_CODE)
    if is_old:
        return _take_old_state(model, state, prefix, missing, old)
    lacking = _lacking(model, state, prefix)
    for key in versions:
        del state[key]
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    try:
        recipe = state_dicts.take_recipe(state, prefix, paths)
    except KeyError as error:
        lacking.append(error.args[0])
    if lacking:  # An incomplete recipe is of no use, so the model keeps its own.
        missing += lacking
        return old.copy
    if lost := [uses[LOST] for uses in recipe.uses.values() if LOST in uses]:
        raise ValueError(
            f"the state dict lacks the true {lost[0]}, which an earlier release did not store. "
            "Load that release's state dict, and keep the model with qops.save."
        )
    _put_layers(model, recipe.layers)
    _make_room_for_biases(model, state, prefix, old)
    return partial(_setups, model, old, recipe)


def _take_old_state(
    model: nn.Module, state: dict[str, Any], prefix: str, missing: list[str], old: dict[str, Setup]
) -> Pending:
    """`take_state` for a state dict of format 1 or 2."""
    from qops.quantizer.legacy.state_dicts import convert
    from qops.quantizer.model.retracing import example_for

    if (origin := vars(model).get(members.ORIGIN)) is None:
        raise ValueError(
            "the state dict is from an earlier release. Load it into what qops.quantize returns "
            "for the same architecture and options."
        )
    floats, forms = members.dequantized(model), _forms(model, old)
    around = old[""].stack if "" in old else names.stack_of(model, "")
    example = partial(example_for, floats, forms=forms)
    contents = convert(
        floats, state, prefix, missing, example, around, origin.options, origin.computed
    )
    if contents is None:
        return old.copy
    _put_layers(model, contents.layers)
    state |= {prefix + name: value for name, value in contents.tensors.items()}
    _make_room_for_biases(model, state, prefix, old)
    for name, value in contents.loose.items():
        setattr(*home_of(model, name), value)
    for path, setup in contents.setups.items():
        # The model's other traces stay valid: they read its tensors, which now have values that
        # fold into the stored ones.
        if path in old and _is_reusable(old[path]) and not setup.is_incomplete:
            setup.traces += old[path].traces[1:]
    return ({path: replace(setup, traces=[]) for path, setup in old.items()} | contents.setups).copy
