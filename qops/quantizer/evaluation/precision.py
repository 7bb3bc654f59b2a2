"""Repairs a model that plain int8 spoils.

Only the layers' inputs are then rounded, each with gains of its own. Those whose noise is largest
for their work get 16 bits, until each result is good for its kind.
"""

from bisect import bisect_left
from collections.abc import Callable, Container
from dataclasses import replace
from functools import cache, partial
from typing import Any

from qops.quantizer.calibration.parts import Calibrated
from qops.quantizer.evaluation.kinds import Judge
from qops.quantizer.recipe import Candidate, Recipe, layers_only

# In dB. The rounded weights leave noise that no input's width takes away, so a result this close
# to the best that widening can give is not worth more time.
_NEARLY = 0.5
_DECISIVE = 3.0  # In dB. One layer that gains this much had half of the noise.
_FEW = 4  # Fewer wide layers than this are not worth another search.
_MOST_SEARCHES = 3


def _recipe(
    plain: Recipe, candidates: dict[str, Candidate], headroom: float, wide: Container[Candidate]
) -> Recipe:
    layers = {}
    for each in candidates.values():
        assert each.layer.input is not None
        rounding = replace(each.layer.input, scale=each.layer.input.scale * headroom)
        layers[each] = replace(each.layer, input=rounding.widened() if each in wide else rounding)
    own = {name: layers[each] for name, each in candidates.items()}
    return Recipe(plain.layers | own, {path: layers_only(u) for path, u in plain.uses.items()})


def repaired(
    found: Calibrated, judge: Judge, plain: list[Any], run: Callable[[Recipe], list[Any]]
) -> tuple[Recipe, list[Any]] | None:
    """A better recipe and its results, if one is needed and can be had.

    `plain` are the results of calibration's own recipe, and `run` gives those of another.
    """
    before = {name: (kind, score) for name, kind, score in judge.scores(plain)}
    spoiled = [name for name, (kind, score) in before.items() if score < kind.floor]
    if not spoiled or not (candidates := found.candidates(judge.harsher_visits())):
        return None
    ranked = sorted(dict.fromkeys(candidates.values()), key=lambda c: -c.noise / max(c.work, 1))
    headroom = max(before[name][0].headroom for name in spoiled)
    recipe = partial(_recipe, found.recipe, candidates, headroom)

    @cache
    def scores(wide: frozenset[Candidate]) -> dict[str, float]:
        return {name: score for name, _, score in judge.scores(run(recipe(wide)))}

    best = scores(frozenset(ranked))
    goals = {
        name: min(kind.goal if name in spoiled else kind.floor, best[name] - _NEARLY)
        for name, (kind, _) in before.items()
        if name in best
    }
    if all(before[name][1] >= goal for name, goal in goals.items()):
        return None

    def shortfall(count: int) -> float:
        reached = scores(frozenset(ranked[:count]))
        return max(goal - reached.get(name, goal) for name, goal in goals.items())

    count = len(ranked)
    for _ in range(_MOST_SEARCHES):
        count = bisect_left(range(count), True, key=lambda n: shortfall(n) <= 0)
        if count <= _FEW or shortfall(count - 1) - shortfall(count) < _DECISIVE:
            break
        # The estimates have misjudged the last of these, so those before it may not be needed.
        ranked.insert(0, ranked.pop(count - 1))
    return (chosen := recipe(ranked[:count])), run(chosen)
