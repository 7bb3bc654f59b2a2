"""From a float model to a quantized one in one call.

1. `calibration.parts` runs the float model, and finds the largest modules that `tracing` can trace.
2. `planning` decides which of their values are rounded.
3. `calibration` observes those, and fits ranges, gains and codes: the recipe.
4. `model.assembly` puts the recipe into a copy of the model, and `conversion` into its traces.
5. `evaluation` widens layers until each result is good for its kind, keeps layers in float until
   a budget is met, and checks the result.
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
from qops.quantizer.calibration.parts import Calibrated, Data, calibrate
from qops.quantizer.copies import duplicate, eval_copy, store_computed_weights, unwrapped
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

_JUDGED_BATCHES = 4


def _with_progress(data: Any, given: Iterable[Visit]) -> Iterator[Visit]:
    total = None
    with suppress(TypeError):  # A DataLoader has __len__ even if its dataset does not.
        total = len(data)
    return with_progress(given, "Calibrating", "batch", total)


def _data(model: nn.Module, calibration: Any, dynamic: bool) -> Data:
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
    """The quantized model, and the results for `visits` of the float model and of that one."""
    for name, value in found.settled.items():
        model.get_parameter(name).data = value.to(model.get_parameter(name).dtype)
    origin = Origin(origin.options, found.examples, origin.computed.union(found.settled))

    def assembled(recipe: Recipe, fuses: bool) -> nn.Module:
        setups = {
            path: Setup(traces, recipe.uses[path], names.stack_of(model, path))
            for path, traces in found.traces.items()
        }
        return install(duplicate(model), recipe.layers, setups, origin, fuses=fuses)

    def run(recipe: Recipe) -> list[Any]:
        return selfcheck.results(assembled(recipe, False), visits)

    @routes.unfused()
    def meets(recipe: Recipe) -> bool:
        return not budget.shortfall(model, assembled(recipe, False))

    judge = Judge(visits, lambda each: selfcheck.results(duplicate(model), each))
    chosen = Choice(found.recipe, run(found.recipe))
    if may_widen:
        chosen = repaired(found, judge, chosen, run, meets if budget.is_set else None)
    quantized = assembled(chosen.recipe, True)
    if chosen.floats:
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
    """Returns a copy of `model` in eval mode, whose layers run in int8.

    Warns with a `QuantizationWarning` if the copy is far from `model` on the first batches, or
    if parts of it stay in float.

    Args:
        model: The float model, on any device and in any precision. It is not changed.
        calibration: An iterable of typical batches, read once. A batch is a tensor, a tuple or
            list of arguments, or a dict of keyword arguments. Items that `forward` has no
            parameter for, such as labels, are left out. Or a function that is given a copy of the
            model and runs it, as in `lambda m: m.generate(ids)`. It is called once.
        skip: Module names, globs or module types to keep in float.
        rules: Maps an op to the `Rule` that replaces ours, or to None to keep it in float.
        observer: How an activation's range is chosen, "minmax" or "histogram".
        dynamic: Quantize only Linear, LSTM and Embedding, with each token's range found at run
            time. `calibration` is then one example, used for tracing.
        dynamic_shapes: Which sizes a trace leaves free, as for `torch.export.export`. None
            frees all that the model allows, and False fixes all.
        min_sqnr: Widens layers, and then keeps some in float, until the results reach this many
            dB on `calibration`. The result's `qops_float_layers` lists those in float, each
            with its share of the work.
        metric: Scores a model, higher being better. It is called about 40 times at most.
        max_drop: Does the same until `metric` is at most this far below `model`'s.
        weight_bits: 8, or 7 for more speed on x86 processors without VNNI.
        precision: "auto" rounds fewer values, some in 16 bits and some layers not at all, if 8
            bits would spoil a result. "int8" never does, and is as fast as the model can be.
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
        del found  # Its statistics can be as large as the model.
        if budget.is_set:
            quantized, unmet = budget.meet(model, quantized, again)
            notes, results = notes + unmet, selfcheck.results(duplicate(quantized), kept)
        is_chosen = bool(selectors or rules or dynamic or budget.is_set)
        notes += selfcheck.coverage(model, quantized, kept[0], is_chosen)
        notes += selfcheck.losses(model, quantized, kept, closeness.faults(expected, results))
    for note in notes:
        warnings.warn(note, QuantizationWarning, stacklevel=2)
    return quantized
