"""From a float model to a quantized one in one call."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from tqdm.auto import tqdm

from qops.quantizer import names, selfcheck
from qops.quantizer.annotate import ObserverName, QopsQuantizer
from qops.quantizer.batches import batches, calls
from qops.quantizer.budget import Budget, Metric
from qops.quantizer.calibration import KEPT_BATCHES
from qops.quantizer.copies import duplicate, eval_copy, unwrapped
from qops.quantizer.options import Options
from qops.quantizer.parts import Finder
from qops.quantizer.result.dropin import parts_of, with_parts
from qops.quantizer.result.part import CHECKS
from qops.quantizer.rules import Rule
from qops.quantizer.signature import Call
from qops.quantizer.warning import QuantizationWarning, listed


def _with_progress(data: Any, calls: Iterable[Call]) -> Iterator[Call]:
    total = None
    with suppress(TypeError):  # A DataLoader has __len__ even if its dataset does not.
        total = len(data)
    with tqdm(calls, "Calibrating", total, unit="batch") as progress:
        yield from progress


def _untraced(refused: dict[str, str]) -> str:
    """Modules with one reason are named together, since a model repeats its blocks."""
    paths: dict[str, list[str]] = {}
    for path, reason in refused.items():
        paths.setdefault(reason, []).append(path)
    return "".join(f"\n  {listed(group, 3)}: {reason}" for reason, group in paths.items())


def _require_matches(model: torch.nn.Module, finder: Finder) -> None:
    found = finder.calibrators.values()
    for selector in finder.options.skip:
        in_float = "" not in finder.calibrators and names.names_a_module(model, selector)
        if not in_float and all(selector in each.unmatched for each in found):
            known = set().union(*(each.known for each in found))
            raise ValueError(names.no_match(known, selector))


def _build(
    model: torch.nn.Module, data: Iterable[Call], options: Options, keeps_exact: bool = False
) -> tuple[torch.nn.Module, list[str], list[Call]]:
    """The quantized model, what to warn of, and the first batches."""
    finder, kept = Finder(duplicate(model), options), list[Call]()
    for call in data:
        finder.observe(call)
        kept += [call] * (len(kept) < KEPT_BATCHES)
        if len(kept) == 1 and "" in finder.calibrators:
            _require_matches(model, finder)  # Before the user waits for calibration.
    if not (calibrators := finder.outermost()):
        raise ValueError(f"no part of the model can be traced:{_untraced(finder.refused)}")
    _require_matches(model, finder)
    parts = {path: each.convert(keeps_exact) for path, each in calibrators.items()}

    notes = []
    if finder.refused:
        notes.append(
            "these modules do not trace whole, so their own code stays as it is, and the "
            f"modules inside them that do trace are quantized:{_untraced(finder.refused)}"
        )
    if flat := [name for each in calibrators.values() for name in each.flat]:
        notes.append(
            f"calibration saw only zeros at {listed(flat)}, so with a range of zero any other "
            "value there is lost. Calibrate on typical inputs."
        )
    return with_parts(model, parts), notes, kept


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
) -> torch.nn.Module:
    """Returns an int8 copy of `model` in eval mode, with its signature, attributes and methods.

    Warns with a `QuantizationWarning` if the copy is far from `model` on the first batches, or
    if parts of it stay in float.

    Args:
        model: The float model, on any device and in any precision. It is not changed.
        calibration: An iterable of typical batches, read once. A batch is a tensor, a tuple or
            list of arguments, or a dict of keyword arguments. Items that `forward` has no
            parameter for, such as labels, are left out.
        skip: Module names, globs or module types to keep in float.
        rules: Maps an op to the `Rule` that replaces ours, or to None to keep it in float.
        observer: How an activation's range is chosen, "minmax" or "histogram".
        dynamic: Quantize only Linear, LSTM and Embedding, with each token's range found at run
            time. `calibration` is then one example, used for tracing.
        dynamic_shapes: Which sizes a trace leaves free, as for `torch.export.export`. None
            frees all that the model allows, and False fixes all.
        min_sqnr: Keeps layers in float until the results reach this many dB on `calibration`.
            The result's `qops_float_layers` lists them, each with its share of the work.
        metric: Scores a model, higher being better. It is called about 20 times at most.
        max_drop: Keeps layers in float until `metric` is at most this far below `model`'s.
        weight_bits: 8, or 7 for more speed on x86 processors without VNNI.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(unwrapped(model), torch.jit.ScriptModule):
        raise TypeError("model is TorchScript, which torch.export cannot trace: pass its source")
    settings: dict[str, Any] = {"rules": rules, "observer": observer, "dynamic": dynamic}
    settings["weight_bits"] = weight_bits
    selectors = QopsQuantizer(skip=skip, **settings).skip
    inner = next(path for path, each in model.named_modules() if each is unwrapped(model))
    selectors = [s.removeprefix(f"{inner}.") if isinstance(s, str) else s for s in selectors]
    options, budget = (
        Options(selectors, settings, dynamic_shapes),
        Budget(min_sqnr, metric, max_drop),
    )
    with torch.inference_mode(False):
        model = eval_copy(model)
        if parts_of(model):
            raise ValueError("model is quantized already: pass the float model")
        data = batches(model, calibration, "calibration")
        rest = calls(model, data, "calibration")
        first = next(rest)
        given = [first] if dynamic else _with_progress(data, chain([first], rest))
        quantized, notes, kept = _build(model, budget.sampling(given), options, budget.is_set)
        if budget.is_set:

            def again(more: list[str]) -> torch.nn.Module:
                progress = _with_progress(budget.calls, budget.calls)
                return _build(model, progress, replace(options, skip=selectors + more))[0]

            quantized, unmet = budget.meet(model, quantized, again)
            notes += unmet
        is_chosen = bool(options.skip or rules or dynamic or budget.is_set)
        notes += selfcheck.findings(model, quantized, kept, is_chosen)
    for part in parts_of(quantized).values():
        part._qops.checks = CHECKS
    for note in notes:
        warnings.warn(note, QuantizationWarning, stacklevel=2)
    return quantized
