"""Finds the parts of a model, its largest modules that trace, and calibrates each.

While the float model runs, we try to trace each module that is called, unless it is inside one that
has traced. So a model that traces whole is one part, and any other is opened level by level.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qops.quantizer import internals
from qops.quantizer.calibration.calibrator import Calibrator
from qops.quantizer.calibration.harsher import coloured
from qops.quantizer.copies import checksums, duplicate, home_of, tensors
from qops.quantizer.graph import names
from qops.quantizer.internals import pytree
from qops.quantizer.options import Options
from qops.quantizer.recipe import Candidate, Recipe, joined
from qops.quantizer.tracing.rehearsal import PlainOps, Untraceable
from qops.quantizer.tracing.signature import PLAIN, Call, Form
from qops.quantizer.tracing.trace import Trace
from qops.quantizer.warning import listed
from qops.quantizer.watching import Visit, tensors_in, unwatched, watched

# Calibration data, or the user's function that drives the model.
Data = Iterable[Visit] | Callable[[nn.Module], Any]


@dataclass
class Calibrated:
    """What calibration has found.

    Attributes:
        traces: The traces of each part, by its path.
        settled: The float parameters that the model computes from others on its first call.
        examples: The `Form` of the first call of each module that did not trace.
        notes: The warnings for the user.
        candidates: A function for the repair. It observes the extra visits that it is given, fits
            each layer again to its own input range, and returns the layers by their names.
    """

    recipe: Recipe
    traces: dict[str, list[Trace]]
    settled: dict[str, Tensor]
    examples: dict[str, Form]
    notes: list[str]
    candidates: Callable[[list[Visit]], dict[str, Candidate]]


class _Observed(Exception):
    """Aborts an eager call once its trace has been observed, if nobody needs the result."""


class _Finder:
    """Runs a copy of the model under hooks, and passes each call of a part to its `Calibrator`.

    Attributes:
        refused: Why each module that was tried could not be traced, by its path.
        moving: The ids of the weights that the model's own code changes on every call.
        sums: Checksums of inner parts' weights, to notice if the code around them changes those.
        running: The paths of the modules whose calls are in progress, outermost first.
    """

    def __init__(self, model: nn.Module, options: Options, see: Callable[[Visit], None]) -> None:
        self.model, self.options, self.see = duplicate(model), options, see
        self.calibrators: dict[str, Calibrator] = {}
        self.refused: dict[str, str] = {}
        self.examples: dict[str, Form] = {}
        self.moving: set[int] = set()
        self.sums: dict[str, dict[str, float]] = {}
        self.running: list[str] = []
        self.inside: int | None = None  # The depth of the part that is running.
        self.needs_results = True

    def _observe(self, path: str, module: nn.Module, call: Call) -> None:
        if path not in self.calibrators:
            if not self.moving.isdisjoint(map(id, module.parameters())):
                raise Untraceable("its weights change between calls")
            stack = names.stack_of(self.model, path)
            self.calibrators[path] = Calibrator(unwatched(module), call, stack, self.options)
            if len(self.running) > 1 and not self.calibrators[path].first.settled:
                self.sums[path] = checksums(module)
            if not path:
                self.require_matches()  # Before the user waits for calibration.
        elif path in self.sums and self.sums[path] != checksums(module):
            raise Untraceable("its weights change between calls")
        elif self.options.dynamic:
            return
        self.calibrators[path].observe(call)

    def _refuse(self, path: str, module: nn.Module, call: Call, reason: Untraceable) -> None:
        if not path and self.options.sizes:
            raise ValueError(f"the model does not trace with dynamic_shapes: {reason}") from None
        self.calibrators.pop(path, None)
        self.refused[path] = str(reason)
        self.moving |= {id(module.get_parameter(name)) for name in reason.moving}
        if all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in pytree.tree_leaves(call)):
            self.examples[path] = Form.of(inspect.signature(module.forward), call)

    def enter(self, path: str, module: nn.Module, call: Call) -> None:
        self.running.append(path)
        if len(self.running) == 1 and self.needs_results:
            self.see(Visit(path, call))
        if (
            self.inside is not None
            or path in self.refused
            or not any(True for _ in tensors_in(call))
        ):
            return
        if path and not any(value.ndim > 1 for value in tensors(module).values()):
            return
        try:
            # The caller's modes and context must not leak into a trace.
            with torch.inference_mode(False), torch.no_grad(), internals.outside_modes():
                self._observe(path, module, pytree.tree_map_only(Tensor, torch.clone, call))
        except Untraceable as reason:
            return self._refuse(path, module, call, reason)
        self.inside = len(self.running)
        if self.inside == 1 and not self.needs_results:
            raise _Observed

    def leave(self, path: str) -> None:
        if self.inside == len(self.running):
            self.inside = None
        del self.running[-1:]

    def run(self, data: Data) -> None:
        with watched(self.model, self.enter, self.leave):
            if callable(data):
                with torch.no_grad(), PlainOps(), torch.compiler.set_stance("force_eager"):
                    data(self.model)
                return
            self.needs_results = False
            for visit in data:
                self.see(visit)
                with suppress(_Observed):
                    visit.run(self.model)

    def require_matches(self) -> None:
        """Raises if an entry of `skip` selects nothing."""
        found = self.calibrators.values()
        for selector in self.options.skip:
            in_float = "" not in self.calibrators and names.names_a_module(self.model, selector)
            if not in_float and not any(selector in each.matched for each in found):
                known = set().union(*(each.observers.graphs[0].known for each in found))
                raise ValueError(names.no_match(known, selector))


def _untraced(refused: dict[str, str]) -> str:
    """Lists the refused modules for a message, grouped by reason since models repeat blocks."""
    paths: dict[str, list[str]] = {}
    for path, reason in refused.items():
        paths.setdefault(reason, []).append(path)
    return "".join(f"\n  {listed(group, 3)}: {reason}" for reason, group in paths.items())


def calibrate(
    model: nn.Module,
    data: Data,
    options: Options,
    see: Callable[[Visit], None] = lambda _: None,
    first: Sequence[Visit] = (),
) -> Calibrated:
    """Runs `data` through a copy of `model`, and fits a recipe.

    Args:
        see: A callback that gets each outermost call of a module, before it runs.
        first: The first few of those calls. It is read only after `data` has run, so `see` may fill
            it. If their images are grey, tinted copies are observed too.
    """
    finder = _Finder(model, options, see)
    finder.run(data)
    if not (finder.calibrators or finder.refused):
        raise ValueError("calibration did not call the model, or any module of it that has weights")
    if not finder.calibrators:
        raise ValueError(f"no part of the model can be traced:{_untraced(finder.refused)}")
    finder.require_matches()
    finder.see = lambda _: None
    if options.is_repairable:
        finder.run(coloured(list(first)))

    def candidates(more: list[Visit]) -> dict[str, Candidate]:
        parts = {path: each.observers for path, each in finder.calibrators.items()}
        choices = {path: observers.choose_for_readers() for path, observers in parts.items()}
        finder.run(more)
        found = {
            result.recipe.layers[joined(path, name)]: candidate
            for path, observers in parts.items()
            for name, candidate in observers.fit_readers(choices[path]).items()
        }
        return {name: found[old] for name, old in result.recipe.layers.items() if old in found}

    result = Calibrated(Recipe(), {}, {}, finder.examples, [], candidates)
    flat, unsettled, taken = [], [], set[Any]()

    def place(name: str) -> tuple[int, str]:
        home, last = home_of(model, name)
        return id(home), last

    def is_taken(path: str, name: str) -> bool:
        return place(joined(path, name)) in taken

    # A module that is also called alone is a part inside a part. The outer one names its layers.
    for path, calibrator in sorted(finder.calibrators.items(), key=lambda pair: len(pair[0])):
        layers, uses, result.traces[path] = calibrator.finish(partial(is_taken, path))
        result.recipe.uses[path] = uses
        inner = model.get_submodule(path)
        held = tensors(inner)
        for name, layer in layers.items():
            tied = [other for other, value in held.items() if value is held.get(name)] or [name]
            result.recipe.layers |= {joined(path, each): layer for each in tied}
            taken |= {place(joined(path, each)) for each in tied}
        result.settled |= {joined(path, n): t for n, t in calibrator.first.settled.items()}
        flat += calibrator.observers.zero_ranges()
        unsettled += calibrator.observers.unsettled()
    if finder.refused:
        result.notes.append(
            "these modules do not trace whole, so their own code stays as it is, and the "
            f"modules inside them that do trace are quantized:{_untraced(finder.refused)}"
        )
    if flat:
        result.notes.append(
            f"calibration saw only zeros at {listed(flat)}, so with a range of zero any other "
            "value there is lost. Calibrate on typical inputs."
        )
    if unsettled:
        result.notes.append(
            f"the inputs of {listed(unsettled, 3)} differ so much between so few samples that a "
            "new one may be clipped. Calibrate on more."
        )
    return result
