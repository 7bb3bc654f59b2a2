"""Follows the calls of a model's modules."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from qops.quantizer.copies import duplicate
from qops.quantizer.signature import Call


class _Hook:
    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> None:
        self.function(*args)

    def __deepcopy__(self, memo: Any) -> "_Hook":
        return self


@contextmanager
def watched(
    model: nn.Module,
    enter: Callable[[str, nn.Module, Call], None],
    leave: Callable[[str], None] = lambda path: None,
) -> Iterator[None]:
    """Reports the start and the end of each call of a module of `model`, with its path."""
    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                before = _Hook(lambda m, args, kwargs, path=path: enter(path, m, (args, kwargs)))
                after = _Hook(lambda *_, path=path: leave(path))
                hooks.enter_context(
                    module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(after, always_call=True))
        yield


def unwatched(model: nn.Module) -> nn.Module:
    """A copy of a module that is being watched."""
    twin = duplicate(model)
    for module in twin.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
                del hooks[key]
    return twin
