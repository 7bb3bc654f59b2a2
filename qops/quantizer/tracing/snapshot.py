"""The Python state of a module's tree: the attributes on which its code may depend."""

import hashlib
import inspect
import logging
from collections import deque
from typing import Any

import torch
from torch import nn

from qops.quantizer import internals
from qops.quantizer.recipe import joined

# The names of the attributes that were read, by their module's path.
Reads = dict[str, list[str]]

ABSENT = object()
OURS = "qops_"  # Attributes that qops adds for its own use have this in their names.

# How many levels of containers and objects are followed below an attribute.
_DEEPEST = 3
_VALUES = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device, torch.Size)
_OPAQUE = (torch.Tensor, nn.Module, type, logging.Logger, torch.fx.Graph)


def is_value(leaf: Any) -> bool:
    return isinstance(leaf, _VALUES)


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and is_value(old) and old == new)


def own_attribute(module: nn.Module, name: str) -> Any:
    """What `module` itself holds under `name`, or `ABSENT`. Runs no property or `__getattr__`."""
    own = object.__getattribute__(module, "__dict__")
    tables = (own, *(own.get(table, ()) for table in internals.TABLES))
    return next((table[name] for table in tables if name in table), ABSENT)


class Snapshot:
    """The attributes of a model's modules at one moment: all of them, or only those in `reads`.

    Attributes:
        leaves: The values, by labels such as "head.options['threshold']".
        homes: For each label, the path of its module and its attribute's name.
        containers: The mutable containers that hold the leaves. Replacing a leaf changes one.
    """

    def __init__(self, model: nn.Module, reads: Reads | None = None) -> None:
        self.leaves: dict[str, Any] = {}
        self.homes: dict[str, tuple[str, str]] = {}
        self.containers: list[Any] = []
        for path, module in model.named_modules():
            if reads is not None and path not in reads:
                continue
            tables = [vars(module), *(vars(module).get(table, {}) for table in internals.TABLES)]
            tables = [table for table in tables if isinstance(table, dict)]
            self.containers += tables
            every = (
                name for table in tables for name in table if name not in internals.BOOKKEEPING
            )
            for name in list(every) if reads is None else reads[path]:
                if OURS not in name and (path, name) != ("", "forward"):
                    self._add(joined(path, name), self._read(module, name), (path, name), 0)

    def _read(self, module: nn.Module, name: str) -> Any:
        if (found := own_attribute(module, name)) is not ABSENT:
            return found
        owner = next((cls for cls in type(module).__mro__ if name in vars(cls)), None)
        if owner is None or hasattr(found := vars(owner)[name], "__get__"):
            return ABSENT
        self.containers.append(vars(owner))
        return found

    def _add(self, label: str, value: Any, home: tuple[str, str], depth: int) -> None:
        items: Any = None
        if depth < _DEEPEST and not (is_value(value) or isinstance(value, _OPAQUE)):
            is_code = inspect.isroutine(value) or inspect.ismodule(value)
            if isinstance(value, dict | list | tuple | deque | set):
                items = value
            elif not is_code and isinstance(getattr(value, "__dict__", None), dict):
                self.leaves[f"{label}'s class"], self.homes[f"{label}'s class"] = type(value), home
                items = vars(value)
        if items is None:
            self.leaves[label], self.homes[label] = value, home
            return
        if not isinstance(items, tuple):
            self.containers.append(items)
        ordered = sorted(items, key=repr) if isinstance(items, set) else items
        for key, item in list(items.items() if isinstance(items, dict) else enumerate(ordered)):
            if not (isinstance(key, str) and OURS in key):
                self._add(f"{label}[{key!r}]", item, home, depth + 1)

    def changes(self, later: "Snapshot") -> list[str]:
        """The labels whose values differ."""
        old, new = self.leaves, later.leaves
        return [k for k in old | new if not is_same(old.get(k, ABSENT), new.get(k, ABSENT))]

    def digest(self) -> str:
        """A hash of the state that ignores tensors, and is the same in any process."""

        def described(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor | torch.dtype | torch.device):
                return "tensor"  # A saved file brings its own tensors, dtypes and devices.
            return leaf if is_value(leaf) else getattr(leaf, "__qualname__", type(leaf).__name__)

        pairs = [(k, described(leaf)) for k, leaf in self.leaves.items() if leaf is not ABSENT]
        return hashlib.sha256(repr(sorted(pairs, key=lambda pair: pair[0])).encode()).hexdigest()
