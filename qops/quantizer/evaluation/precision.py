"""Repairs a model that plain int8 spoils.

Only the layers' inputs are then rounded, each with gains of its own. Those whose noise is largest
for their work get more bits, until each result is good for its kind and any budget is met. A layer
whose rounded weight spoils a result even then stays in float.
"""

from bisect import bisect_left
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from qops.quantizer.calibration.parts import Calibrated
from qops.quantizer.evaluation.kinds import Judge
from qops.quantizer.recipe import Candidate, Recipe, joined

# In dB. The rounded weights leave noise that no input's width takes away, so a result this close
# to the best that widening can give is not worth more time.
_NEARLY = 0.5
# Codes of this many bits leave room in their sums, so the CPU mostly needs one product for them.
_QUICK_BITS = 13
_DECISIVE = 3.0  # In dB. One layer that gains this much had half of the noise.
_WORTH_FLOAT = 1.5  # In dB. A float layer is several times as slow, so it must gain this much.
_FEW = 4  # Fewer wide layers than this are not worth another search.
_MOST_SEARCHES = 3
_MOST_FLOATS = 4

Layers = frozenset[Candidate]


@dataclass
class Choice:
    """A recipe, its results, and the layers that it leaves in float with their shares of work."""

    recipe: Recipe
    results: list[Any]
    floats: list[tuple[str, float]] = field(default_factory=list)


def _recipe(
    plain: Recipe,
    candidates: dict[str, Candidate],
    headroom: float,
    wide: Container[Candidate],
    bits: int,
    floats: Container[Candidate],
) -> Recipe:
    fitted = {}
    for each in candidates.values():
        assert each.layer.input is not None
        rounding = replace(each.layer.input, scale=each.layer.input.scale * headroom)
        fitted[each] = replace(
            each.layer, input=rounding.widened(bits) if each in wide else rounding
        )
    layers = plain.layers | {name: fitted[each] for name, each in candidates.items()}
    layers = {name: layer for name, layer in layers.items() if candidates.get(name) not in floats}
    uses: Any = {
        path: {k: v for k, v in each.items() if isinstance(v, str) and joined(path, v) in layers}
        for path, each in plain.uses.items()
    }
    return Recipe(layers, uses)


def _spoilers(layers: list[Candidate], shortfall: Callable[[Layers], float]) -> Layers:
    """Finds those to keep in float one at a time, each by following the worse half of the rest."""
    found = Layers()
    while len(found) < _MOST_FLOATS and (before := shortfall(found)) > 0:
        suspects = [each for each in layers if each not in found]
        while len(suspects) > 1 and shortfall(found.union(suspects)) <= before - _WORTH_FLOAT:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = min(halves, key=lambda half: shortfall(found.union(half)))
        if shortfall(more := found.union(suspects)) > before - _WORTH_FLOAT:
            break
        found = more
    return found


def _fewest(ranked: list[Candidate], shortfall: Callable[[list[Candidate]], float]) -> int:
    """How many of `ranked` need more bits. It may move some to the front."""
    count = len(ranked)
    for _ in range(_MOST_SEARCHES):
        count = bisect_left(range(count), True, key=lambda n: shortfall(ranked[:n]) <= 0)
        if count <= _FEW or shortfall(ranked[: count - 1]) - shortfall(ranked[:count]) < _DECISIVE:
            break
        # The estimates have misjudged the last of these, so those before it may not be needed.
        ranked.insert(0, ranked.pop(count - 1))
    return count


def repaired(
    found: Calibrated,
    judge: Judge,
    plain: Choice,
    run: Callable[[Recipe], list[Any]],
    meets: Callable[[Recipe], bool] | None,
) -> Choice:
    """A better choice than calibration's own, `plain`, if one is needed and can be had.

    `run` gives a recipe's results. `meets` tests it against the user's budget, if there is one.
    No layer is then put in float here, since the budget has its own search for those.
    """
    before = {name: (kind, score) for name, kind, score in judge.scores(plain.results)}
    spoiled = [name for name, (kind, score) in before.items() if score < kind.floor]
    is_within_budget = meets is None or meets(plain.recipe)
    if is_within_budget and not spoiled:
        return plain
    if not (candidates := found.candidates(judge.harsher_visits())):
        return plain
    layers = list(dict.fromkeys(candidates.values()))
    headroom = max((before[name][0].headroom for name in spoiled), default=1)

    def recipe(wide: Iterable[Candidate], bits: int, floats: Layers) -> Recipe:
        return _recipe(found.recipe, candidates, headroom, set(wide), bits, floats)

    @cache
    def scores(wide: Layers, bits: int, floats: Layers) -> dict[str, float]:
        return {name: score for name, _, score in judge.scores(run(recipe(wide, bits, floats)))}

    def shortfall(
        goals: dict[str, float], wide: Iterable[Candidate], bits: int, floats: Layers
    ) -> float:
        reached = scores(Layers(wide), bits, floats)
        return max((goal - reached.get(name, goal) for name, goal in goals.items()), default=0)

    floats = Layers()
    if meets is None:
        least = {name: before[name][0].goal - _DECISIVE for name in spoiled}
        floats = _spoilers(layers, lambda each: shortfall(least, layers, 16, each))
    best = scores(Layers(layers), 16, floats)
    goals = {
        name: min(kind.goal if name in spoiled else kind.floor, best[name] - _NEARLY)
        for name, (kind, _) in before.items()
        if name in best
    }
    if is_within_budget and all(before[name][1] >= goal for name, goal in goals.items()):
        return plain
    ranked = sorted((c for c in layers if c not in floats), key=lambda c: -c.noise / max(c.work, 1))
    is_enough = meets is None and shortfall(goals, layers, _QUICK_BITS, floats) <= -_NEARLY / 2
    bits = _QUICK_BITS if is_enough else 16
    count = _fewest(ranked, lambda wide: shortfall(goals, wide, bits, floats))
    if meets is not None:
        counts = range(len(ranked))
        count = bisect_left(
            counts, True, count, key=lambda n: meets(recipe(ranked[:n], bits, floats))
        )
    chosen, total = recipe(ranked[:count], bits, floats), max(sum(c.products for c in layers), 1)
    return Choice(
        chosen, run(chosen), [(c.name, c.products / total) for c in layers if c in floats]
    )
