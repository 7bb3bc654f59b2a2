"""Keeps the fewest and cheapest layers in float that an accuracy target needs."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache, partial
from numbers import Real
from typing import Any

import torch
from torch import nn

from qops import routes
from qops.quantizer import closeness
from qops.quantizer.copies import duplicate, unseen
from qops.quantizer.evaluation.trials import Trials
from qops.quantizer.messages import LOGGER, with_progress
from qops.quantizer.warning import listed
from qops.quantizer.watching import Visit, tensors_in

# The most bytes of batches to keep for measuring. The user's data may be readable only once.
_MOST_BYTES = 2**28
_RANKING_BATCHES = 2
# The most float layers that we try to turn back to int8. Each try takes one measurement.
_MOST_RETURNS = 8

Metric = Callable[[nn.Module], float]


def _require_number(name: str, value: Any) -> float:
    value = value.item() if torch.is_tensor(value) and value.numel() == 1 else value
    if not isinstance(value, Real) or isinstance(value, bool) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def _results(model: nn.Module, visits: list[Visit]) -> Iterator[Any]:
    with unseen(model):
        yield from (visit.run(model) for visit in visits)


def record_floats(quantized: nn.Module, shares: list[tuple[str, float]]) -> None:
    """Tells the user which layers were kept in float, each with its share of the work."""
    vars(quantized)["qops_float_layers"] = shares
    if shares:
        total, kept = sum(share for _, share in shares), listed([name for name, _ in shares])
        LOGGER.warning("Kept in float, with %.1f%% of the work: %s", 100 * total, kept)


class Budget:
    """The user's accuracy targets, and an evenly spread sample of the batches to test them on."""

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
        self.visits: list[Visit] = []
        self._sizes, self._seen, self._step = list[int](), 0, 1
        self._baseline: float | None = None

    def sample(self, visit: Visit) -> None:
        """Keeps every n-th batch, and doubles n whenever the kept ones take too much memory."""
        if self.is_set and self._seen % self._step == 0:
            self.visits.append(visit.copy())
            self._sizes.append(sum(t.nbytes for t in tensors_in(visit.call)))
            if sum(self._sizes) > _MOST_BYTES and len(self._sizes) > 1:
                self.visits, self._sizes = self.visits[::2], self._sizes[::2]
                self._step *= 2
        self._seen += 1

    def _score(self, model: nn.Module) -> float:
        assert self.metric is not None
        with unseen(model):
            return _require_number("what metric returns", self.metric(model))

    def shortfall(self, model: nn.Module, quantized: nn.Module) -> str | None:
        """A sentence that says how `quantized` misses a target, or None if it meets them all."""
        if self.min_sqnr is not None:
            both = (_results(each, self.visits) for each in (duplicate(model), quantized))
            totals = closeness.energies_by_name(*both).values()
            if not (ratios := [closeness.decibels(*each) for each in totals if each[0]]):
                raise ValueError("min_sqnr needs a model with a float result that is not zero")
            if (sqnr := min(ratios)) < self.min_sqnr:
                return f"its SQNR is {sqnr:.1f} dB, below min_sqnr={self.min_sqnr:g}"
        if self.metric is None:
            return None
        if self._baseline is None:
            self._baseline = self._score(duplicate(model))
        if (drop := self._baseline - self._score(quantized)) > self.max_drop:
            return f"its metric drops by {drop:.4g}, more than max_drop={self.max_drop:g}"
        return None

    def _ranked(self, trials: Trials) -> list[str]:
        """The layers, sorted by the noise that each adds for its work, with the worst first."""
        visits, noise = self.visits[:_RANKING_BATCHES], dict[str, float]()
        exact = list(_results(trials.with_floats(trials.work), visits))
        for name in with_progress(trials.work, "Ranking layers", "layer"):
            found = _results(trials.with_floats(trials.work.keys() - {name}), visits)
            totals = closeness.energies_by_name(exact, found).values()
            noise[name] = sum(added / signal for signal, added in totals if signal)
        # Add a fixed cost: even a tiny float layer takes a pass and splits the fused program.
        least = (sum(trials.work.values()) / len(trials.work) + 1) / 4
        return sorted(noise, key=lambda name: -noise[name] / (trials.work[name] + least))

    def meet(
        self, model: nn.Module, quantized: nn.Module, build: Callable[[list[str]], nn.Module]
    ) -> tuple[nn.Module, list[str]]:
        """Keeps layers in float until the targets are met. Returns the model and any warning.

        A bisection finds how many of the ranked layers are needed, and then the costliest of them
        are tried in int8 again. `build` quantizes `model` anew with the given layers skipped.
        """
        shortfall, kept = partial(self.shortfall, model), list[str]()
        trials = Trials(model, quantized, self.visits[0])
        if (fault := shortfall(duplicate(quantized))) and trials.work:
            ranked = routes.unfused()(self._ranked)(trials)
            passes = cache(
                routes.unfused()(lambda *names: not shortfall(trials.with_floats(names)))
            )
            count = bisect_left(range(len(ranked)), True, 1, key=lambda n: passes(*ranked[:n]))
            kept = ranked[:count]
            for name in sorted(kept, key=trials.work.__getitem__, reverse=True)[:_MOST_RETURNS]:
                if (fewer := [each for each in kept if each != name]) and passes(*fewer):
                    kept = fewer
            # The trials only estimate what quantizing again will give.
            step = 1
            while fault := shortfall(duplicate(quantized := build(kept))):
                if not (rest := [name for name in ranked if name not in kept]):
                    break
                kept, step = kept + rest[:step], 2 * step
        record_floats(quantized, [(n, trials.work[n] / max(trials.total, 1)) for n in kept])
        return quantized, [f"the accuracy budget is not met: {fault}"] if fault else []
