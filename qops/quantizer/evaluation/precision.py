"""Repairs a model that is too inaccurate in plain int8, by giving some activations more bits.

A repaired model quantizes only its layers' weights and inputs, each input with gains of its own.
The inputs that add the most noise for their layer's work are widened to more bits, until each
result reaches the goal of its `Kind` and any accuracy budget is met. A layer whose int8 weight
ruins a result even then stays in float.
"""

from bisect import bisect_left
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from qops.quantizer.calibration.parts import Calibrated
from qops.quantizer.evaluation.kinds import Judge
from qops.quantizer.recipe import Candidate, Recipe, joined

# In dB. Int8 weights leave noise that wider inputs cannot remove, so the search stops this close to
# the score that widening every layer gives.
_NEARLY = 0.5
# Codes of this width leave room in the accumulators, so on the CPU a layer mostly needs only one
# matrix product, and not one per byte.
_QUICK_BITS = 13
_DECISIVE = 3.0  # In dB. A layer whose widening gains this much caused half of the noise.
_WORTH_FLOAT = 1.5  # In dB. A float layer is several times as slow, so it must gain this much.
_MISJUDGED = 1.0  # In dB. An estimate that is this much too high has overlooked a layer.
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
    """A recipe that quantizes only layers. `wide` ones get `bits`, and `floats` stay in float."""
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
    """Finds the layers to keep in float, one at a time, by bisecting for the most harmful.

    `shortfall` gives the dB by which the results miss their goals with the given layers in float.
    """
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
    """How many of the first `ranked` layers need more bits. It may reorder `ranked` in place."""
    count = len(ranked)
    for _ in range(_MOST_SEARCHES):
        count = bisect_left(range(count), True, key=lambda n: shortfall(ranked[:n]) <= 0)
        if count <= _FEW or shortfall(ranked[: count - 1]) - shortfall(ranked[:count]) < _DECISIVE:
            break
        # The last layer was ranked too low. With it in front, the others may not be needed.
        ranked.insert(0, ranked.pop(count - 1))
    return count


def repaired(
    found: Calibrated,
    judge: Judge,
    plain: Choice,
    run: Callable[[Recipe], list[Any]],
    estimate: Callable[[Recipe], list[Any]],
    meets: Callable[[Recipe], bool] | None,
) -> Choice:
    """Returns a repaired recipe with its results, or `plain` if no repair is needed or possible.

    Args:
        plain: The plain int8 recipe from calibration, with its results.
        run: Gives a recipe's results for the judge's visits.
        estimate: A quicker `run`, for the search. If it proves wrong, the search is repeated with
            `run`.
        meets: Tests a recipe against the user's accuracy budget, if there is one. No layer is then
            put in float here, since `Budget.meet` has its own search for that.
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
        results = estimate(recipe(wide, bits, floats))
        return {name: score for name, _, score in judge.scores(results)}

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
    results, expected = run(chosen), scores(Layers(ranked[:count]), bits, floats)
    if estimate is not run and any(
        score < min(goals.get(name, score), expected.get(name, score)) - _MISJUDGED
        for name, _, score in judge.scores(results)
    ):
        return repaired(
            replace(found, candidates=lambda _: candidates), judge, plain, run, run, meets
        )
    return Choice(chosen, results, [(c.name, c.products / total) for c in layers if c in floats])
