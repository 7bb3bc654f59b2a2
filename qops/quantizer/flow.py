"""`quantize`, which takes a float model through all the stages.

1. `calibration.parts` runs the float model, and finds the largest modules that `tracing` can trace.
2. `planning` decides which of their values are quantized.
3. `calibration` observes those values, and fits ranges, gains and int8 weights: the recipe.
4. `model.assembly` puts the recipe into a copy of the model, and `conversion` into its traces.
5. `evaluation` gives layers' inputs more bits until each output is accurate enough, keeps layers in
   float until the user's accuracy budget is met, and checks the final model.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, Literal

import torch
from torch import nn

from qops import routes
from qops.quantizer import closeness
from qops.quantizer.calibration.batches import batches, visits
from qops.quantizer.calibration.entrances import entrances
from qops.quantizer.calibration.parts import Calibrated, Data, calibrate
from qops.quantizer.copies import duplicate, eval_copy, store_computed_weights, tensors, unwrapped
from qops.quantizer.evaluation import selfcheck
from qops.quantizer.evaluation.kinds import Judge
from qops.quantizer.evaluation.mixed_precision import Budget, Metric, record_floats
from qops.quantizer.evaluation.precision import Choice, repaired
from qops.quantizer.floats import true_floats
from qops.quantizer.graph import names
from qops.quantizer.messages import with_progress
from qops.quantizer.model.assembly import install
from qops.quantizer.model.members import MEMBERS, Origin
from qops.quantizer.options import ObserverName, Options
from qops.quantizer.planning.rules import Rule, custom
from qops.quantizer.process import TRACING
from qops.quantizer.recipe import Recipe
from qops.quantizer.runtime.part import Setup
from qops.quantizer.warning import QuantizationWarning
from qops.quantizer.watching import Visit

# The quantized model is scored against the float one on this many of the first batches.
_JUDGED_BATCHES = 4


def _with_progress(data: Any, given: Iterable[Visit]) -> Iterator[Visit]:
    total = None
    with suppress(TypeError):  # A DataLoader has __len__ even if its dataset does not.
        total = len(data)
    return with_progress(given, "Calibrating", "batch", total)


def _data(model: nn.Module, calibration: Any, dynamic: bool) -> Data:
    """The `calibration` argument as calls of the model, or unchanged if it is a function."""
    is_data = isinstance(calibration, Iterable | nn.Module) or hasattr(calibration, "__getitem__")
    if callable(calibration) and not is_data:
        return calibration
    rest = visits(model, data := batches(model, calibration, "calibration"), "calibration")
    first = next(rest)
    return [first] if dynamic else _with_progress(data, chain([first], rest))


def _build(
    model: nn.Module,
    found: Calibrated,
    origin: Origin,
    visits: list[Visit],
    budget: Budget,
    may_widen: bool,
) -> tuple[nn.Module, list[Any], list[Any]]:
    """Builds the quantized model from calibration's findings, and repairs it if `may_widen`.

    Returns that model, the float model's results for `visits`, and the quantized model's.
    """
    for name, value in found.settled.items():
        model.get_parameter(name).data = value.to(model.get_parameter(name).dtype)
    origin = Origin(origin.options, found.examples, origin.computed.union(found.settled))

    first = entrances(model, visits[0], found.traces)

    def assembled(recipe: Recipe, fuses: bool) -> nn.Module:
        setups = {
            path: Setup(
                traces, recipe.uses[path], names.stack_of(model, path), is_entrance=path in first
            )
            for path, traces in found.traces.items()
        }
        return install(duplicate(model), recipe.layers, setups, origin, fuses=fuses)

    def run(recipe: Recipe) -> list[Any]:
        return selfcheck.results(assembled(recipe, False), visits)

    def estimate(recipe: Recipe) -> list[Any]:
        """Runs a recipe that rounds only layers. Such a recipe seldom needs the traces."""
        if not recipe.layers.keys() <= tensors(model).keys():
            return run(recipe)
        return selfcheck.quick_results(install(duplicate(model), recipe.layers, {}, None), visits)

    @routes.unfused()
    def meets(recipe: Recipe) -> bool:
        return not budget.shortfall(model, assembled(recipe, False))

    judge = Judge(visits, lambda each: selfcheck.results(duplicate(model), each))
    chosen = Choice(found.recipe, run(found.recipe))
    if may_widen:
        chosen = repaired(found, judge, chosen, run, estimate, meets if budget.is_set else None)
    quantized = assembled(chosen.recipe, True)
    record_floats(quantized, chosen.floats)
    return quantized, judge.expected, chosen.results


def quantize(
    model: torch.nn.Module,
    calibration: Any,
    *,
    skip: names.Selector | Iterable[names.Selector] = (),
    rules: Mapping[Any, Rule | None] | None = None,
    observer: ObserverName = "minmax",
    dynamic: bool = False,
    dynamic_shapes: Any = None,
    min_sqnr: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    weight_bits: int = 8,
    precision: Literal["auto", "int8"] = "auto",
) -> torch.nn.Module:
    """Quantizes a float model to int8 by post-training calibration.

    Activations get an asymmetric scale per tensor, and weights a symmetric scale per output
    channel. A model that `torch.export` cannot trace whole is quantized in the largest submodules
    that it can trace.

    Args:
        model: The float model, on any device and in any precision. It is not changed.
        calibration: An iterable of typical batches, which is read once. A batch is a tensor, a
            tuple or list of arguments, or a dict of keyword arguments. Items that `forward` has no
            parameter for, such as labels, are left out. You may instead pass a function that runs
            the model, such as `lambda m: m.generate(ids)`. It is called once, on a copy.
        skip: What to keep in float: module names, globs, module types, or names of single ops such
            as "block:add". An entry that matches nothing is an error.
        rules: Maps an op, such as `torch.ops.aten.bilinear`, to a `Rule` that replaces the built-in
            one, or to None to keep the op in float.
        observer: How an activation's range is chosen. "minmax" covers every value seen, and
            "histogram" clips rare outliers to gain resolution.
        dynamic: Use dynamic quantization: only Linear, LSTM and large Embedding layers are
            quantized, and each token's range is found at run time. `calibration` then needs only
            one example, for tracing.
        dynamic_shapes: Which input sizes the traced graph leaves dynamic, as for
            `torch.export.export`. None makes all dynamic that the model allows, and False none.
        min_sqnr: An accuracy target: the signal-to-quantization-noise ratio, in dB, that each float
            output must reach on `calibration`. To meet it, layers get 16-bit inputs where
            `precision` allows, and then some stay in float. The returned model lists the latter in
            `qops_float_layers`, each with its share of the multiply-adds.
        metric: A function that scores a model, higher being better, for use with `max_drop`. It is
            called about 40 times at most.
        max_drop: An accuracy target, met in the same way as `min_sqnr`: how far `metric` may fall
            below the float model's score.
        weight_bits: 8, or 7 for more speed on x86 processors without VNNI.
        precision: With "auto", if plain int8 makes an output too noisy, only the layers' inputs and
            weights are quantized, the noisiest inputs get 16 bits, and a few layers may stay in
            float. "int8" never does this, and gives the fastest model. `rules`, `dynamic=True` and
            `observer="histogram"` also turn it off.

    Returns:
        A copy of `model` in eval mode, whose layers run in int8. It is called just like `model`.

    Raises:
        TypeError: `model` is not a `torch.nn.Module` or is TorchScript, or a batch does not fit its
            `forward`.
        ValueError: `model` is quantized already, no part of it can be traced, an option is invalid,
            or `calibration` is empty or gives NaN.

    Warns:
        QuantizationWarning: The copy is far from `model` on the first batches, much of it stays in
            float, or an accuracy target is missed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(unwrapped(model), torch.jit.ScriptModule):
        raise TypeError("model is TorchScript, which torch.export cannot trace: pass its source")
    if any(MEMBERS in vars(each) for each in model.modules()):
        raise ValueError("model is quantized already: pass the float model")
    if precision not in ("auto", "int8"):
        raise ValueError(f"precision must be 'auto' or 'int8', not {precision!r}")
    custom(rules)
    inner = next(path for path, each in model.named_modules() if each is unwrapped(model))
    selectors = [
        s.removeprefix(f"{inner}.") if isinstance(s, str) else s for s in names.selectors(skip)
    ]
    options = Options(selectors, rules, observer, dynamic, weight_bits, dynamic_shapes)
    budget, kept = Budget(min_sqnr, metric, max_drop), list[Visit]()
    may_widen = precision == "auto"

    def see(visit: Visit) -> None:
        budget.sample(visit)
        if len(kept) < _JUDGED_BATCHES and (not kept or visit.path == kept[0].path):
            kept.append(visit.copy())

    def again(more: list[str]) -> nn.Module:
        wider = replace(origin, options=replace(options, skip=selectors + more))
        data = _with_progress(budget.visits, budget.visits)
        found = calibrate(model, data, wider.options, first=kept)
        return _build(model, found, wider, kept, budget, may_widen)[0]

    with TRACING, torch.inference_mode(False), torch.no_grad(), true_floats(model):
        model = eval_copy(model)
        origin = Origin(options, computed=frozenset(store_computed_weights(model)))
        found = calibrate(model, _data(model, calibration, dynamic), options, see, kept)
        quantized, expected, results = _build(model, found, origin, kept, budget, may_widen)
        notes = found.notes
        del found  # The calibration statistics can be as large as the model.
        if budget.is_set:
            quantized, unmet = budget.meet(model, quantized, again)
            notes, results = notes + unmet, selfcheck.results(duplicate(quantized), kept)
        is_chosen = bool(selectors or rules or dynamic or budget.is_set)
        notes += selfcheck.coverage(model, quantized, kept[0], is_chosen)
        notes += selfcheck.losses(model, quantized, kept, closeness.faults(expected, results))
    for note in notes:
        warnings.warn(note, QuantizationWarning, stacklevel=2)
    return quantized
