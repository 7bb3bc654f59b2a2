"""The attributes that qops adds to the user's modules, and float copies without them."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qops.quantizer import internals
from qops.quantizer.copies import home_of, precision, tensors
from qops.quantizer.options import Options
from qops.quantizer.recipe import Layer, joined
from qops.quantizer.runtime.part import PART
from qops.quantizer.runtime.stored import Stored
from qops.quantizer.runtime.weight import QuantizedWeight, weights_of
from qops.quantizer.tracing.signature import Form

# The names of what qops adds to a module. `MEMBERS` lists the other attributes that it added.
MEMBERS = "qops_members"
ORIGIN = "qops_origin"
BUFFERS = "qops_buffers"  # The names of the buffers that hold the module's quantized weights.
# An empty parameter, for a layer whose only parameters were quantized. Libraries find a model's
# device and dtype from `next(model.parameters())`, so there has to be one.
ANCHOR = "qops_precision"


@dataclass(frozen=True)
class Origin:
    """How a model was quantized, which loading a state dict of format 1 or 2 needs to know.

    Attributes:
        examples: The form of the first call of each module that did not trace, by path.
        computed: The weights that the float model computed from others, as `weight_norm` does.
    """

    options: Options
    examples: dict[str, Form] = field(default_factory=dict)
    computed: frozenset[str] = frozenset()


def add_members(module: nn.Module, members: dict[str, Any]) -> None:
    """Sets instance attributes on `module`, and records in `MEMBERS` that they are ours."""
    vars(module).update(members)
    vars(module)[MEMBERS] = frozenset({*vars(module).get(MEMBERS, ()), *members})


def is_beside_a_weight(name: str) -> bool:
    """Whether `name` is a `rounded_<n>`: a quantized weight that replaces no float tensor.

    A weight gets such a name if `forward` computes it, or if another op also reads it in float.
    """
    return re.fullmatch(r"rounded_\d+", name.rpartition(".")[2]) is not None


def own_layers(module: nn.Module) -> dict[str, Stored]:
    """The quantized weights whose buffers `module` holds. A tied weight counts only there."""
    found = {name: weight.stored for name, weight in weights_of(module).items()}
    return {name: each for name, each in found.items() if (each.home, each.name) == (module, name)}


def our_tensors(module: nn.Module) -> set[str]:
    """The names of the module's own buffers and parameters that the float module lacks."""
    if MEMBERS not in vars(module):
        return set()
    derived = vars(module)[PART].derived if PART in vars(module) else ()
    names = {ANCHOR, *derived, *vars(module).get(BUFFERS, ())}
    return names & {*internals.buffers_of(module), *internals.parameters_of(module)}


def float_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers of `model`, without those that qops has added."""
    modules = model.named_modules(remove_duplicate=False)
    ours = {joined(path, name) for path, module in modules for name in our_tensors(module)}
    return {name: value for name, value in tensors(model).items() if name not in ours}


def put_layers(model: nn.Module, layers: dict[str, Layer], dtypes: dict[str, Any]) -> None:
    """Replaces the weights named in `layers` by `QuantizedWeight`s.

    Each reports the dtype that `dtypes` has for it, or else that of the weight that it replaces.
    """
    made: dict[Layer, QuantizedWeight] = {}
    default = precision(model)
    for name, layer in layers.items():
        home, last = home_of(model, name)
        parameters, old = internals.parameters_of(home), getattr(home, last, None)
        dtype, device = dtypes.get(name, getattr(old, "dtype", default)), layer.codes.device
        if layer not in made:
            # Another module may be tied to the old weight, and goes on sharing its `Stored`.
            stored = own_layers(home).get(last) or Stored(home, last, layer)
            stored.put(layer)
            made[layer] = QuantizedWeight.of(stored, dtype, device)
            add_members(home, {BUFFERS: {*vars(home).get(BUFFERS, ()), *stored.names}})
        internals.buffers_of(home).pop(last, None)
        parameters.pop(last, None)
        vars(home)[last] = made[layer]
        add_members(home, {})
        if all(each is None for each in parameters.values()) and not is_beside_a_weight(name):
            parameters[ANCHOR] = nn.Parameter(torch.empty(0, dtype=dtype, device=device), False)
        if isinstance(home, nn.RNNBase):  # cuDNN never sees these weights.
            add_members(home, {"flatten_parameters": _do_nothing})
            internals.relist_weights(home)


def _do_nothing() -> None:
    pass


def drop_layers(model: nn.Module, names: list[str]) -> None:
    """Turns these quantized weights into float parameters. Tied ones must all be named."""
    made: dict[Stored, nn.Parameter] = {}
    for home, last in {home_of(model, name) for name in names}:
        weight = vars(home).pop(last)
        made.setdefault(weight.stored, nn.Parameter(weight.clone(), False))
        if not is_beside_a_weight(last):
            home.register_parameter(last, made[weight.stored])
            internals.relist_weights(home)
    for stored in made:
        for name in stored.names:
            stored.buffers.pop(name, None)


def _float_state(module: nn.Module, memo: dict[int, Any]) -> dict[str, Any]:
    """The instance attributes that `module` would have if it had never been quantized."""
    ours, weights = our_tensors(module), weights_of(module)
    dropped = {MEMBERS, *vars(module).get(MEMBERS, ()), *weights}
    state = {name: value for name, value in vars(module).items() if name not in dropped}
    if PART in vars(module) and (forward := vars(module)[PART].own_forward):
        state["forward"] = forward
    parameters = {name: each for name, each in weights.items() if not is_beside_a_weight(name)}
    tables = parameters | internals.parameters_of(module), internals.buffers_of(module)
    for key, table in zip(internals.TABLES[1:], tables, strict=True):
        state[key] = {name: value for name, value in table.items() if name not in ours}
    key = internals.STATE_HOOKS[-1]
    state[key] = type(state[key])({k: v for k, v in state[key].items() if not hasattr(v, MEMBERS)})
    return copy.deepcopy(state, memo)


def float_copy(
    model: nn.Module,
    values: Callable[[QuantizedWeight], Tensor],
    memo: dict[int, Any] | None = None,
) -> nn.Module:
    """A deep copy of `model` with nothing of qops in it.

    Args:
        values: Returns the float tensor that replaces a quantized weight.
        memo: The memo of `copy.deepcopy`, through which a caller can replace other objects.
    """
    memo = {} if memo is None else memo
    touched = [m for m in model.modules() if MEMBERS in vars(m) and id(m) not in memo]
    made: dict[Stored, nn.Parameter] = {}
    for module in touched:
        # With an instance in the memo, deepcopy does not call the module's `__deepcopy__`.
        memo[id(module)] = object.__new__(type(module))
        for name, weight in weights_of(module).items():
            if weight.stored not in made and not is_beside_a_weight(name):
                made[weight.stored] = nn.Parameter(values(weight), False)
            memo[id(weight)] = made.get(weight.stored)
    for value in (v for m in model.modules() for v in vars(m).values() if type(v) is Tensor):
        if not value.is_leaf:  # deepcopy refuses computed tensors.
            memo[id(value)] = value.detach().clone()
    for module in touched:
        vars(memo[id(module)]).update(_float_state(module, memo))
    return copy.deepcopy(model, memo)


def blank(weight: Tensor) -> Tensor:
    return torch.empty(weight.shape, dtype=weight.dtype, device="meta")


def dequantized(model: nn.Module) -> nn.Module:
    """A float copy of `model`, with its weights dequantized."""
    return float_copy(model, lambda weight: weight.stored.layer().values().to(weight.dtype))


def skeleton_of(model: nn.Module) -> nn.Module:
    """A float copy of `model`, with its parameters and buffers on the meta device."""
    swaps = {
        id(value): nn.Parameter(blank(value), False)
        if isinstance(value, nn.Parameter)
        else blank(value)
        for value in float_tensors(model).values()
    }
    return float_copy(model, blank, swaps)
