"""Runs a module eagerly before export, to learn which attributes it reads and what it changes."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from qops.quantizer import internals
from qops.quantizer.copies import checksums, cloned, duplicate, unseen
from qops.quantizer.internals import pytree
from qops.quantizer.tracing.signature import Call
from qops.quantizer.tracing.snapshot import ABSENT, Reads, Snapshot, is_value, own_attribute

_DATA: Any = Tensor.data


class Untraceable(ValueError):
    """No graph can replace a module. The message says why, with the model's line if known.

    Attributes:
        moving: The names of the weights that every call changes, and that so cannot be quantized.
    """

    def __init__(self, reason: str, moving: list[str] | None = None) -> None:
        super().__init__(reason)
        self.moving = moving or []


class PlainOps(TorchFunctionMode):
    """A mode that does nothing, to turn off the fast path of PyTorch's transformer layers.

    Under any torch function mode, those layers avoid their fused ops and nested tensors.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def run(model: nn.Module, call: Call) -> Any:
    args, kwargs = cloned(call)
    with PlainOps():
        return model(*args, **kwargs)


class _Taint(TorchFunctionMode):
    """Follows which tensors depend on the inputs' values, and which get new `.data`."""

    def __init__(self) -> None:
        super().__init__()
        self.tainted, self.rebound = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def add(self, values: Any) -> None:
        self.tainted.update({t: True for t in pytree.tree_leaves(values) if torch.is_tensor(t)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if func == _DATA.__set__:
            self.rebound[args[0]] = True
        if name in ("to", "type_as", "expand_as", "view_as"):
            args = args[:1]  # The other tensor lends only its type or its sizes.
        is_blind = name.endswith("_like") or name.startswith("new_")
        given = filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))
        if not is_blind and any(each in self.tainted for each in given):
            self.add(args[0] if name in ("__setitem__", "__set__") else result)
        return result


@contextmanager
def _first_reads(model: nn.Module) -> Iterator[dict[tuple[str, str], Any]]:
    """Collects what each attribute held when it was first read, by its module's path and name."""
    paths = {id(module): path for path, module in model.named_modules()}
    found: dict[tuple[str, str], Any] = {}

    def read(module: nn.Module, name: str) -> Any:
        if (path := paths.get(id(module))) is not None and (path, name) not in found:
            found[path, name] = own_attribute(module, name)
        return object.__getattribute__(module, name)

    nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
    try:
        yield found
    finally:
        del nn.Module.__getattribute__


def dimmed(call: Call) -> Call:
    """The call with its float tensors halved, to expose a model that remembers its last input."""
    return pytree.tree_map_only(Tensor, lambda t: t / 2 if t.is_floating_point() else t, call)


@dataclass
class Rehearsal:
    """What two eager calls of a module have shown.

    Attributes:
        results: The results of the call, and then of its `dimmed` version.
        reads: The attributes that the first call read, apart from caches that it filled.
        settled: The parameters that the first call computes from others, and later calls keep.
        effect: The first side effect that a graph would not reproduce, or None.
    """

    results: list[Any]
    reads: Reads
    settled: dict[str, Tensor]
    effect: Untraceable | None


class _State:
    """A model's attributes, and a checksum of each parameter."""

    def __init__(self, model: nn.Module) -> None:
        self.snapshot, self.leaves = (snapshot := Snapshot(model)), snapshot.leaves
        self.sums = checksums(model)
        self.attributes = {
            (path, name): own_attribute(model.get_submodule(path), name)
            for path, name in set(snapshot.homes.values())
        }

    def changed_weights(self, later: "_State") -> list[str]:
        return [n for n, old in self.sums.items() if old != later.sums.get(n, old)]


def _run_watched(model: nn.Module, call: Call, taint: _Taint) -> tuple[Any, bool]:
    """The result, and whether the call wrote to a list or a dict among its arguments."""
    args, kwargs = call = cloned(call)
    leaves, structure = pytree.tree_flatten(call)
    taint.add(leaves)
    with taint:
        result = model(*args, **kwargs)
    after, changed = pytree.tree_flatten(call)
    return cloned(result), changed != structure or any(map(operator.is_not, leaves, after))


def _effects(
    model: nn.Module, states: list[_State], reads: dict[tuple[str, str], Any], taint: _Taint
) -> Iterator[Untraceable]:
    """The side effects of two calls that a graph would lack.

    `states` are from before, between and after the calls. An attribute that only the first call
    sets, and not from its inputs' values, counts as a cache and is allowed.
    """
    before, first, second = states
    moving = first.changed_weights(second)
    if moving := moving + [name for name, t in model.named_parameters() if t in taint.tainted]:
        yield Untraceable(f"each call changes {moving[0]!r}", moving)
    buffers = set(map(id, model.buffers()))
    for label, leaf in second.leaves.items():
        # A graph can reproduce an in-place update of a buffer.
        is_stored = before.leaves.get(label) is leaf and id(leaf) in buffers
        if torch.is_tensor(leaf) and leaf in taint.tainted and not is_stored:
            yield Untraceable(f"each call changes {label!r}")
    for label in first.snapshot.changes(second.snapshot):
        if not all(torch.is_tensor(each.leaves.get(label)) for each in (first, second)):
            yield Untraceable(f"each call changes {label!r}")
    for label in before.snapshot.changes(first.snapshot):
        if is_value(first.leaves.get(label, ABSENT)):
            home = first.snapshot.homes[label]
            if home not in reads or reads[home] is not before.attributes.get(home, ABSENT):
                # Unlike a cache, the attribute was set without first being read.
                yield Untraceable(f"each call sets {label!r}")


def rehearse(model: nn.Module, call: Call) -> Rehearsal:
    """Calls a copy of `model` twice, and reports what the calls read and changed."""
    model, taint = duplicate(model), _Taint()
    with unseen(model):
        before = _State(model)
        with _first_reads(model) as reads:
            result, writes_arguments = _run_watched(model, call, taint)
        first = _State(model)
        results = [result, _run_watched(model, dimmed(call), taint)[0]]
        effect = next(_effects(model, [before, first, _State(model)], reads, taint), None)
    if writes_arguments and not effect:
        effect = Untraceable("it writes to a list or a dict that it is given")

    homes = before.snapshot.homes | first.snapshot.homes
    caches = {homes[label] for label in before.snapshot.changes(first.snapshot)}
    names: Reads = {}
    for path, name in sorted(reads.keys() - caches):
        is_torchs = name in internals.BOOKKEEPING and name not in internals.TABLES
        if not (is_torchs or name.startswith("__")):
            names.setdefault(path, []).append(name)
    changed = before.changed_weights(first)
    settled = {
        name: value.detach()
        for name, value in model.named_parameters()
        if name in before.sums and (name in changed or value in taint.rebound)
    }
    return Rehearsal(results, names, settled, effect)


def is_close(expected: Any, found: Any, tolerance: float = 1e-2) -> bool:
    """Whether two results are the same, but for the order of float operations."""

    def close(a: Any, b: Any) -> bool:
        if not (torch.is_tensor(a) and torch.is_tensor(b)):
            return type(a) is type(b) and a == b
        if a.shape != b.shape:
            return False
        if not a.is_floating_point():
            return bool((a != b).sum() <= tolerance * a.numel())
        a, b = (t.double().nan_to_num(0, 0, 0) for t in (a, b))
        return bool((a - b).norm() <= tolerance * a.norm())

    a, b = pytree.tree_leaves(expected), pytree.tree_leaves(found)
    return len(a) == len(b) and all(map(close, a, b))
