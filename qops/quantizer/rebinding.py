"""Traces a module that computes a layer's weights on each call, and assigns them to `.data`."""

import functools
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_DATA: Any = torch.Tensor.data


class _Rebinding(TorchFunctionMode):
    """Lets the assigned value stand for the parameter. Export cannot see through `.data`."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, torch.Tensor] = {}
        self.read: set[int] = set()

    def _current(self, parameter: nn.Parameter) -> torch.Tensor:
        if id(parameter) not in self.values:
            self.read.add(id(parameter))
        return self.values.get(id(parameter), parameter)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_parameter = bool(args) and isinstance(args[0], nn.Parameter)
        if is_parameter and func == _DATA.__set__:
            if id(args[0]) in self.read:
                raise NotImplementedError("it reads a parameter, and then replaces it")
            self.values[id(args[0])] = args[1]
            return None
        if is_parameter and func == _DATA.__get__:
            return self._current(args[0]).detach()
        if getattr(func, "__name__", "") != "__get__":  # Sizes and types are no values.
            args, kwargs = pytree.tree_map_only(nn.Parameter, self._current, (args, kwargs))
        return func(*args, **(kwargs or {}))


def rebinding(model: nn.Module) -> nn.Module:
    """Changes `model`. The mode starts inside `forward`, so that it comes before export's own."""
    forward = model.forward

    @functools.wraps(forward)
    def followed(*args: Any, **kwargs: Any) -> Any:
        with _Rebinding():
            return forward(*args, **kwargs)

    vars(model)["forward"] = followed
    return model
