"""Keeps sizes symbolic, and their SymPy expressions short, while a model is traced.

The time that PyTorch spends on an expression grows with its length, and "same" padding triples that
length in each layer: a net with five such layers would take minutes.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.overrides import TorchFunctionMode

from qops.graphs.nodes import example
from qops.quantizer.internals import pytree

# The most nodes that the expression of a size may have.
_LONGEST = 600
# A reshape compares products of sizes. With longer sizes than this, each one takes seconds.
_LONGEST_RESHAPED = 50
_RESHAPES = (torch.Tensor.view, torch.Tensor.reshape, torch.reshape)
# `_sign` tries each symbol at `example * times + plus`, which covers all remainders modulo 16.
_SAMPLES = [(times, plus) for times in (1, 16) for plus in range(16)]


class TooLong(Exception):
    """A size's expression has grown so long that the model should be traced with fixed sizes."""


@lru_cache(maxsize=1024)
def _is_longer(expression: Any, limit: int) -> bool:
    return any(True for _ in islice(sympy.preorder_traversal(expression), limit, None))


def _require_short(values: Any, limit: int) -> None:
    for value in pytree.tree_leaves(values):
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(size, torch.SymInt) and _is_longer(size.node.expr, limit):
                raise TooLong


def _sign(difference: Any) -> int:
    """Guesses the sign of a symbolic `difference` by evaluating it at sample sizes.

    Returns 1 or -1 if it stays in a narrow band on one side of zero, as padding does, or else 0.
    """
    expression, hints = difference.node.expr, difference.node.shape_env.backed_var_to_val
    if not expression.free_symbols <= hints.keys():
        return 0
    seen = {
        int(expression.xreplace({s: hints[s] * times + plus for s in expression.free_symbols}))
        for times, plus in _SAMPLES
    }
    return 0 if max(seen) - min(seen) > 8 else 1 if min(seen) >= 0 else -(max(seen) <= 0)


def _to_a_multiple(size: Any, before: Any, after: Any) -> Any:
    """The padding `after`, respelled if it brings `size` up to a multiple of some number k.

    The padded size is then `k * n`, which SymPy can divide into windows. It cannot do that with the
    usual spelling, `size + (k - size % k) % k`.
    """
    if (
        not (isinstance(size, torch.SymInt) and isinstance(after, torch.SymInt))
        or isinstance(before, torch.SymInt)
        or before
    ):
        return after
    remainders = (
        each for each in after.node.expr.atoms(sympy.Function) if "Mod" in type(each).__name__
    )
    for k in sorted({int(each.args[1]) for each in remainders if each.args[1].is_Integer}):
        # The comparison adds a guard, so the two need not agree at other sizes.
        if (
            short := (size + k - 1) // k * k - size
        ).node.hint == after.node.hint and short == after:
            return short
    return after


def _is_an_image(x: torch.Tensor) -> bool:
    return x.dim() == 4 and example(x.shape[1]) <= 4


class ShortSizes(TorchFunctionMode):
    """Shortens paddings, `sym_max` and `sym_min`, and raises `TooLong` for overlong sizes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sym_max, torch.sym_min):
            a, b = args
            if isinstance(a - b, torch.SymInt) and (sign := _sign(a - b)):
                larger, smaller = (a, b) if sign > 0 else (b, a)
                # The comparison adds a guard, so a wrong guess by `_sign` is harmless.
                if larger >= smaller:
                    return larger if func is torch.sym_max else smaller
        # Only the image's padding is shortened. A model that pads in each block would then trace
        # with free sizes too, but take minutes.
        if func is torch.nn.functional.pad and len(args) > 1 and _is_an_image(args[0]):
            x, amounts = args[0], list(args[1])
            for i in range(min(len(amounts) // 2, x.dim())):
                amounts[2 * i + 1] = _to_a_multiple(x.shape[-1 - i], *amounts[2 * i : 2 * i + 2])
            args = x, amounts, *args[2:]
        if func in _RESHAPES:
            _require_short(args, _LONGEST_RESHAPED)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            _require_short(result, _LONGEST)
        return result


class _IntType(type):
    """The metaclass of a stand-in for `int` that keeps symbolic numbers symbolic."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat):
            return torch.sym_int(args[0]) if isinstance(args[0], torch.SymFloat) else args[0]
        return int(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)

    def __eq__(cls, other: Any) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)


@contextmanager
def free_ints(model: torch.nn.Module) -> Iterator[None]:
    """Shadows `int` in the model's files, since the builtin would specialize `int(height / 2)`."""
    scopes = {
        id(scope): scope
        for module in model.modules()
        for function in (module.forward, *vars(module).values())
        if inspect.isroutine(function) and (scope := getattr(function, "__globals__", None))
        if "int" not in scope and not scope.get("__name__", "torch.").startswith("torch.")
    }
    for scope in scopes.values():
        scope["int"] = _IntType("int", (int,), {})
    try:
        yield
    finally:
        for scope in scopes.values():
            del scope["int"]
