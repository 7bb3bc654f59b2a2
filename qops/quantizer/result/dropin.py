"""Gives a part the class, attributes and methods of the float module that it replaces.

Each module of the float model's tree stays, as a subclass that holds only what the graph reads.
"""

import copy
import inspect
import types
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from qops.quantizer.copies import duplicate
from qops.quantizer.result import state
from qops.quantizer.result.part import Part

# A float class may override these to act on weights that are no longer there.
_PLUMBING = (
    *("_apply", "train", "eval", "state_dict", "load_state_dict", "__setstate__"),
    *("_save_to_state_dict", "_load_from_state_dict", "get_extra_state", "set_extra_state"),
)
_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STATE_HOOKS = (
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
_OF_THE_GRAPH = (
    *("graph", "code", "recompile", "print_readable", "meta", "_in_spec", "_out_spec"),
    *("add_submodule", "delete_submodule"),
)


class _Shell(nn.Module):
    def __init_subclass__(cls, **options: Any) -> None:
        """Keeps a float class from registering its shell as a new architecture."""

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def extra_repr(self) -> str:
        return ""


class _Recurrent(nn.Module):
    """Dynamo refuses to read a tensor from any subclass of PyTorch's recurrent layers."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        part, prefix = vars(self)["_qops_home"]
        return part.in_float().get_submodule(prefix.rstrip("."))(*args, **kwargs)

    def flatten_parameters(self) -> None:
        """Models call this for cuDNN, which never sees these weights."""


def _spare(name: str) -> property:
    def get(shell: nn.Module) -> torch.Tensor:
        part, prefix = vars(shell)["_qops_home"]
        spare = part.spares[prefix + name]
        if not spare.is_held:
            part.require_fresh(f"Reading {prefix + name}")
        value = spare.get(part.owner).to(part.device)
        return value.to(part.dtype) if value.is_floating_point() else value

    return property(get)


@cache
def _shell_class(base: type, spares: tuple[str, ...]) -> type:
    members = {name: getattr(nn.Module, name) for name in _PLUMBING}
    members |= {name: _spare(name) for name in spares}
    return type(base)(base.__name__, (_Shell, base), members | {"__module__": __name__})


class Quantized(nn.Module):
    """The root of a part. A class is made for each instance, as it is for a GraphModule."""

    _qops: Part

    __call__ = nn.Module.__call__

    def __init_subclass__(cls, **options: Any) -> None:
        """As for a shell."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._qops.call(self, args, kwargs)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Starts with an empty one, since libraries ask the first for the device and precision."""
        part = self._qops
        yield nn.Parameter(torch.empty(0, dtype=part.dtype, device=part.device), False)
        yield from nn.Module.parameters(self, recurse)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Scales and biases stay float32. Only inputs and results take another precision."""
        part = self._qops
        probe = fn(torch.empty(0, dtype=part.dtype, device=part.device))

        def keep_precision(value: torch.Tensor) -> torch.Tensor:
            moved = fn(value)
            return moved if moved.dtype == value.dtype else value.to(probe.device)

        for trace in part.traces():
            for name, value in trace.own_values().items():
                if torch.is_tensor(value):
                    vars(trace.module)[name] = value.to(probe.device)
        part.dtype, part.device, part.floats = probe.dtype, probe.device, None
        return nn.Module._apply(self, keep_precision, recurse)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        twin: Quantized = object.__new__(_root_class(type(self).__bases__[1], self._qops))
        memo[id(self)] = twin
        memo[id(self._qops.skeleton)] = self._qops.skeleton  # Nothing writes to it.
        vars(twin).update(copy.deepcopy(vars(self), memo))
        twin._qops.attach(twin)
        return twin

    def __copy__(self) -> nn.Module:
        return copy.deepcopy(self, {id(t): t for t in (*self.parameters(), *self.buffers())})

    def __reduce_ex__(self, protocol: Any) -> Any:
        from qops.quantizer.result.pickling import reduce  # It builds on this module.

        return reduce(self)


def _of_the_graph(name: str) -> property:
    return property(
        lambda self: getattr(self._qops.first.module, name),
        lambda self, value: setattr(self._qops.first.module, name, value),
    )


def _root_class(shell: type, part: Part) -> type:
    # Dynamo keeps a few compiled versions for each code object, so no two models may share one.
    forward = types.FunctionType(Quantized.forward.__code__.replace(), globals(), "forward")
    parameters = part.binder.signature.parameters.values()
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = part.binder.signature.replace(parameters=[this, *parameters])  # type: ignore[attr-defined]
    taken = set() if part.skeleton is None or _is_graph(part.skeleton) else set(dir(part.skeleton))
    members = {name: _of_the_graph(name) for name in _OF_THE_GRAPH if name not in taken}
    return type(shell)(
        shell.__name__, (Quantized, shell), members | {"forward": forward, "__module__": __name__}
    )


def _is_graph(module: nn.Module) -> bool:
    return isinstance(module, GraphModule)


def _descend(root: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the tensor `name`, made if need be, and the tensor's name in it."""
    *path, last = name.split(".")
    for step in path:
        if root._modules.get(step) is None:
            vars(root).pop(step, None)
            root._modules[step] = nn.Module().eval()
        root = root._modules[step]  # type: ignore[assignment]
    return root, last


def _shells(part: Part, skeleton: nn.Module) -> nn.Module:
    """A deep copy of `skeleton`, in which each module is a shell with no tensors."""
    paths = dict(skeleton.named_modules(remove_duplicate=False))
    # A module with two names may hold a tensor under the other.
    taken = {(paths.get(path), last) for path, _, last in (n.rpartition(".") for n in part.held)}
    memo: dict[int, Any] = {}
    for path, module in skeleton.named_modules():
        names = [*module._parameters, *module._buffers]
        spares = [n for n in names if f"{path}.{n}".lstrip(".") in part.spares]
        base = _Recurrent if isinstance(module, nn.RNNBase) else type(module)
        cls = _shell_class(
            _Plain if base is nn.Module else base,
            tuple(name for name in spares if (module, name) not in taken),
        )
        memo[id(module)] = object.__new__(cls if path else _root_class(cls, part))
    for path, module in skeleton.named_modules():
        own = vars(memo[id(module)])
        own.update(copy.deepcopy(vars(module), memo))
        own.update(training=False, _qops_home=(part, f"{path}." * bool(path)))
        for table in ("_parameters", "_buffers"):
            own[table] = {name: None for name, value in own[table].items() if value is None}
        # The root's hooks were traced.
        for name in ("_non_persistent_buffers_set", *_STATE_HOOKS, *_CALL_HOOKS * (not path)):
            own[name].clear()
    return memo[id(skeleton)]


def assemble(part: Part, held: dict[str, torch.Tensor]) -> Quantized:
    """The module that runs `part` on the tensors `held`."""
    skeleton = part.skeleton
    root = _shells(part, nn.Module() if skeleton is None or _is_graph(skeleton) else skeleton)
    for name, value in held.items():
        module, last = _descend(root, name)
        vars(module).pop(last, None)
        table = module._parameters if isinstance(value, nn.Parameter) else module._buffers
        table[last] = value  # type: ignore[assignment]
    vars(root).pop("forward", None)
    vars(root)["_qops"] = part
    part.attach(root)
    state.register(root)
    return root  # type: ignore[return-value]


_Plain = type("QuantizedModel", (nn.Module,), {})


def parts_of(model: nn.Module) -> dict[str, Quantized]:
    return {path: each for path, each in model.named_modules() if isinstance(each, Quantized)}


def with_parts(model: nn.Module, parts: dict[str, Quantized]) -> nn.Module:
    """Puts each part in the place of its float module, under every name that the module has."""
    if "" in parts:
        return parts[""]
    swaps = {id(model.get_submodule(path)): part for path, part in parts.items()}
    result = duplicate(model, swaps)
    if "_precision" not in result._parameters:
        # Libraries ask the first parameter for the precision, and a part's own are float32.
        marker = next(next(iter(parts.values())).parameters())
        result._parameters = {"_precision": marker, **result._parameters}
    return result
