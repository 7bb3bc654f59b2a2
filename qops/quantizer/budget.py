"""Keeps the fewest and cheapest layers in float that an accuracy target needs."""

import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from tqdm.auto import tqdm

from qops.quantizer import closeness, rehearsal
from qops.quantizer.copies import cloned, duplicate, unseen
from qops.quantizer.signature import Call
from qops.quantizer.switchboard import Switchboard
from qops.quantizer.warning import listed

_MOST_BYTES = 2**28  # Of the batches that are kept, since calibration may be read only once.
_RANKING_BATCHES = 2
_MOST_RETURNS = 8  # Each takes one measurement.

Metric = Callable[[nn.Module], float]


def _require_number(name: str, value: Any) -> float:
    value = value.item() if torch.is_tensor(value) and value.numel() == 1 else value
    if not isinstance(value, Real) or isinstance(value, bool) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def _results(model: nn.Module, calls: list[Call]) -> Iterator[Any]:
    with unseen(model):
        yield from (cloned(rehearsal.run(model, call)) for call in calls)


def _energies(expected: Iterable[Any], found: Iterable[Any]) -> list[float]:
    """Signal and noise, over all float results."""
    total = torch.zeros(2, dtype=torch.float64, device="cpu")
    for truth, value in zip(expected, found, strict=True):
        for a, b in (p for pairs in closeness.paired([truth], [value]).values() for p in pairs):
            if a.is_floating_point() and a.shape == b.shape:
                total += closeness.energies(a, b).reshape(2, -1).sum(1)
    return total.tolist()


class Budget:
    """The targets, and an evenly spread sample of the calibration batches."""

    def __init__(
        self, min_sqnr: float | None, metric: Metric | None, max_drop: float | None
    ) -> None:
        if (metric is None) != (max_drop is None):
            raise ValueError("metric and max_drop must be given together")
        if not (metric is None or callable(metric)):
            raise TypeError(f"metric must be a function of a model, not {metric!r}")
        self.min_sqnr = None if min_sqnr is None else _require_number("min_sqnr", min_sqnr)
        self.metric, self.max_drop = metric, _require_number("max_drop", max_drop or 0)
        if self.max_drop < 0:
            raise ValueError(f"max_drop must not be negative, but is {max_drop}")
        self.is_set = min_sqnr is not None or metric is not None
        self.calls: list[Call] = []

    def sampling(self, calls: Iterable[Call]) -> Iterator[Call]:
        sizes, step = list[int](), 1
        for index, call in enumerate(calls):
            if self.is_set and index % step == 0:
                self.calls.append(call)
                sizes.append(sum(t.nbytes for t in pytree.tree_leaves(call) if torch.is_tensor(t)))
                if sum(sizes) > _MOST_BYTES and len(sizes) > 1:
                    self.calls, sizes, step = self.calls[::2], sizes[::2], 2 * step
            yield call

    def _score(self, model: nn.Module) -> float:
        assert self.metric is not None
        with unseen(model):
            return _require_number("what metric returns", self.metric(model))

    def judge(self, model: nn.Module) -> Callable[[nn.Module], str | None]:
        """A function that says how a quantized `model` falls short, if it does."""
        baseline = self._score(duplicate(model)) if self.metric else 0

        def shortfall(quantized: nn.Module) -> str | None:
            if self.min_sqnr is not None:
                both = (_results(each, self.calls) for each in (duplicate(model), quantized))
                signal, noise = _energies(*both)
                if not signal:
                    raise ValueError("min_sqnr needs a model with a float result that is not zero")
                if (sqnr := closeness.decibels(signal, noise)) < self.min_sqnr:
                    return f"its SQNR is {sqnr:.1f} dB, below min_sqnr={self.min_sqnr:g}"
            if self.metric and (drop := baseline - self._score(quantized)) > self.max_drop:
                return f"its metric drops by {drop:.4g}, more than max_drop={self.max_drop:g}"
            return None

        return shortfall

    def _ranked(self, board: Switchboard) -> list[str]:
        """The layers, from the one whose rounding harms the results most for its cost."""
        calls, noise = self.calls[:_RANKING_BATCHES], dict[str, float]()
        exact = list(_results(board.with_floats(board.work), calls))
        for name in tqdm(board.work, "Ranking layers", unit="layer"):
            found = _results(board.with_floats(board.work.keys() - {name}), calls)
            noise[name] = _energies(exact, found)[1]
        # Any float layer costs a pass over its values and a break in the program.
        least = (sum(board.work.values()) / len(board.work) + 1) / 4
        return sorted(noise, key=lambda name: -noise[name] / (board.work[name] + least))

    def meet(
        self, model: nn.Module, quantized: nn.Module, build: Callable[[list[str]], nn.Module]
    ) -> tuple[nn.Module, list[str]]:
        """`build` quantizes again, with more layers skipped. Gives the result and any warning."""
        shortfall, kept = self.judge(model), list[str]()
        board = Switchboard(quantized, self.calls[0])
        if (fault := shortfall(duplicate(quantized))) and board.work:
            ranked = self._ranked(board)
            passes = cache(lambda *names: not shortfall(board.with_floats(names)))
            count = bisect_left(range(len(ranked)), True, 1, key=lambda n: passes(*ranked[:n]))
            kept = ranked[:count]
            for name in sorted(kept, key=board.work.__getitem__, reverse=True)[:_MOST_RETURNS]:
                if (fewer := [each for each in kept if each != name]) and passes(*fewer):
                    kept = fewer
            # The switches only estimate what quantizing again will give.
            step = 1
            while fault := shortfall(duplicate(quantized := build(kept))):
                if not (rest := [name for name in ranked if name not in kept]):
                    break
                kept, step = kept + rest[:step], 2 * step
        shares = [(name, board.work[name] / max(board.total, 1)) for name in kept]
        vars(quantized)["qops_float_layers"] = shares
        if kept:
            share = sum(share for _, share in shares)
            tqdm.write(f"Kept in float, with {share:.1%} of the work: {listed(kept)}", sys.stderr)
        return quantized, [f"the accuracy budget is not met: {fault}"] * bool(fault)
