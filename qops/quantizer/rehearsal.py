"""Checks that a graph does what its module does. Export drops what Python keeps between calls."""

from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from qops.quantizer.copies import cloned, duplicate, unseen
from qops.quantizer.signature import Call


@torch.no_grad()
def run(model: nn.Module, call: Call) -> Any:
    args, kwargs = cloned(call)
    return model(*args, **kwargs)


def _dimmed(call: Call) -> Call:
    """Other values of the same kind, for a model that remembers its last input."""
    return pytree.tree_map_only(torch.Tensor, lambda t: t / 2 if t.is_floating_point() else t, call)


def _counters(model: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): len(value) if isinstance(value, list) else value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | list)
    }


def twice(model: nn.Module, call: Call) -> list[Any]:
    """The results of two calls in a row. Raises if the model counts its calls."""
    model = duplicate(model)
    with unseen(model):
        first, before = cloned(run(model, call)), _counters(model)
        second, after = cloned(run(model, _dimmed(call))), _counters(model)
    if changed := [name for name, value in after.items() if before.get(name) != value]:
        raise NotImplementedError(f"each call changes {changed[0]!r}")
    return [first, second]


def _close(a: Any, b: Any) -> bool:
    if not (torch.is_tensor(a) and torch.is_tensor(b)):
        return type(a) is type(b) and a == b
    if a.shape != b.shape:
        return False
    if not a.is_floating_point():
        return bool((a != b).sum() <= a.numel() // 100)
    a, b = (t.double().nan_to_num(0, 0, 0) for t in (a, b))
    return bool((a - b).norm() <= 1e-2 * a.norm())


def require_same(graph: nn.Module, call: Call, expected: list[Any]) -> None:
    with unseen(graph):
        calls: list[Call] = [
            (tuple(pytree.tree_leaves(each)), {}) for each in (call, _dimmed(call))
        ]
        found = [cloned(run(graph, each)) for each in calls]
    a, b = pytree.tree_leaves(expected), pytree.tree_leaves(found)
    if len(a) != len(b) or not all(map(_close, a, b)):
        raise NotImplementedError("it keeps state in Python, or its trace gives other results")
