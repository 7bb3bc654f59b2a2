"""Watches the calls of a model's modules through hooks, and records them for replay."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from qops.quantizer import internals
from qops.quantizer.copies import cloned, duplicate
from qops.quantizer.internals import pytree
from qops.quantizer.tracing.rehearsal import PlainOps
from qops.quantizer.tracing.signature import PLAIN, Call


def _copied(leaf: Any) -> Any:
    """Copies an argument if it can, since a call may change objects such as a KV cache."""
    if torch.is_tensor(leaf):
        return leaf.clone()
    with suppress(Exception):  # Some objects, such as streams and locks, cannot be copied.
        return leaf if isinstance(leaf, (*PLAIN, nn.Module)) else copy.deepcopy(leaf)
    return leaf


class Visit(NamedTuple):
    """A recorded call of the module at `path`, which can be replayed on any copy of the model."""

    path: str
    call: Call

    def copy(self) -> "Visit":
        return Visit(self.path, pytree.tree_map(_copied, self.call))

    @torch.no_grad()
    def run(self, model: nn.Module) -> Any:
        args, kwargs = self.copy().call
        # Without force_eager, torch.cond would compile its branches, and our hooks with them.
        with PlainOps(), torch.compiler.set_stance("force_eager"):
            return cloned(model.get_submodule(self.path)(*args, **kwargs))


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in `value`, even inside mappings that are not dicts, as tokenizers return."""
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Mapping):
            yield from tensors_in(dict(leaf))
        elif torch.is_tensor(leaf):
            yield leaf


class _Hook:
    """Wraps a hook of `watched`, so that `unwatched` can tell it from the user's hooks."""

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
    """Reports the start and the end of each `forward` of a module of `model`, with its path."""
    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                before = _Hook(lambda m, args, kwargs, path=path: enter(path, m, (args, kwargs)))
                after = _Hook(lambda *_, path=path: leave(path))
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after, always_call=True))
        yield


def unwatched(model: nn.Module) -> nn.Module:
    """A copy of `model` without the hooks that `watched` has added."""
    twin = duplicate(model)
    for hooks in (hooks for module in twin.modules() for hooks in internals.hooks_of(module)):
        for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
            del hooks[key]
    return twin
