"""Takes one module through calibration: traces its calls, observes them, and fits its recipe."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from qops.quantizer.calibration.marking import MarkedGraph
from qops.quantizer.calibration.observers import Observer, Observers
from qops.quantizer.copies import cloned, tensors, unseen
from qops.quantizer.graph import names
from qops.quantizer.graph.marks import CHANGING, SKIPPED, copy_graph
from qops.quantizer.internals import pytree
from qops.quantizer.options import Options
from qops.quantizer.recipe import Layer, Uses
from qops.quantizer.tracing import exporting, rehearsal
from qops.quantizer.tracing.capture import Captured, as_dtype, capture
from qops.quantizer.tracing.rehearsal import Untraceable
from qops.quantizer.tracing.signature import Binder, Call
from qops.quantizer.tracing.trace import Trace

# The most backward passes that are run to measure each channel's sensitivity to noise.
_PROBES = 6
# Beyond these limits a call gets no new trace, and calibrates only the inputs of the layers.
_MOST_TRACES, _MOST_NODES = 8, 6000


class _LayerInputs(TorchFunctionMode):
    """Feeds the layers' inputs to their observers while a model runs eagerly, without a trace.

    `observers` is keyed by the `id` of each layer's weight.
    """

    def __init__(self, observers: dict[int, list[Observer]]) -> None:
        super().__init__()
        self.observers = observers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [each for each in (*args, *(kwargs or {}).values()) if torch.is_tensor(each)]
        for x, weight in pairwise(given):
            for observer in self.observers.get(id(weight), ()):
                observer.add(x)
        return func(*args, **(kwargs or {}))


class Calibrator:
    """Calibrates one module. The constructor traces `model` on `call`, or raises `Untraceable`.

    Attributes:
        matched: The entries of `skip` that name something in one of the module's graphs.
        last_traced: The `Form` of the newest trace, and the call that it was made from.
        state: Each tensor of the module that the graph mutates, with its value before calibration.
    """

    def __init__(self, model: nn.Module, call: Call, stack: names.Stack, options: Options) -> None:
        self.model, self.stack, self.options = model, stack, options
        self.binder = Binder(inspect.signature(model.forward))
        self.observers, self.matched = Observers(options), set[names.Selector]()
        self.probes, self.may_trace = 0, True
        self.first = self._add_graph(call, options.sizes_for(stack[-1][0])).captured
        changing = (n for n in self.first.graph.find_nodes(op="get_attr") if CHANGING in n.meta)
        self.state = [(t := self.first.fetch(node.target), t.clone()) for node in changing]

    def _skip_early(self, exported: GraphModule) -> None:
        """Applies `skip` before `normalize`, which drops dropouts and renames clamps."""
        names.nest(nested := copy_graph(exported.graph), self.stack)
        originals = {node.name: node for node in exported.graph.nodes}
        for selector in self.options.skip:
            is_op = isinstance(selector, str) and ":" in selector
            if not is_op or str(selector).rpartition(":")[2].startswith(("cl", "dropout")):
                for node in names.matches(nested, selector):
                    originals[node.name].meta[SKIPPED] = True
                    self.matched.add(selector)

    def _add_graph(self, call: Call, sizes: Any) -> MarkedGraph:
        captured = capture(self.model, call, sizes, self.stack, self._skip_early)
        marked = MarkedGraph(captured, self.options)
        self.matched |= set(self.options.skip) - set(marked.unmatched)
        self.observers.add_graph(marked)
        self.last_traced = captured.trace.form, cloned(call)
        return marked

    def _find(self, call: Call) -> tuple[MarkedGraph, list[Any]] | None:
        named = self.binder.name(*call)
        for marked in self.observers.graphs:
            if (inputs := marked.captured.trace.form.inputs_for(self.binder, named)) is not None:
                return marked, inputs
        return None

    def _has_room(self) -> bool:
        sizes = [len(marked.graph.nodes) for marked in self.observers.graphs]
        return self.may_trace and len(sizes) < _MOST_TRACES and sum(sizes) + sizes[0] <= _MOST_NODES

    @torch.no_grad()
    def observe(self, call: Call) -> None:
        """Adds one call to the statistics, and first traces it if no graph serves it yet."""
        call = cloned(call)
        if self._find(call) is None and self._has_room():
            try:
                self._add_graph(call, False if self.first.trace.form.is_fixed else None)
            except Untraceable:
                self.may_trace = False
        if (found := self._find(call)) is None:
            return self._observe_layers(call)
        marked, inputs = found
        if marked.captured is self.first:
            is_needed = self.observers.groups or self.observers.readers
            for few in islice(self._few_at_a_time(call), _PROBES - self.probes if is_needed else 0):
                self.observers.probe(few)
                self.probes += 1
        self.observers.observe(marked, inputs)

    def _observe_layers(self, call: Call) -> None:
        """Observes only the layers' inputs, for a call that no trace serves."""
        model = self.first.model
        held = tensors(model)
        observers: dict[int, list[Observer]] = {}
        for _, weight in self.observers.weights:
            if weight.replaces and not self.options.dynamic:
                own = [reader.observer] if (reader := self.observers.readers.get(weight)) else []
                observers[id(held[weight.replaces])] = self.observers.inputs_of(weight) + own
        with unseen(model), _LayerInputs(observers):
            rehearsal.run(model, as_dtype(call, torch.float32))

    def _few_at_a_time(self, call: Call) -> Iterator[list[Any]]:
        """Splits a batch into pairs of samples if the trace takes those, to save memory."""
        form, named = self.first.trace.form, self.binder.name(*call)
        leaves = [each for each in pytree.tree_leaves(named) if torch.is_tensor(each) and each.ndim]
        count = len(leaves[0]) if leaves else 0

        def two(start: int, value: Tensor) -> Tensor:
            return value[start : start + 2] if value.shape[:1] == (count,) else value

        for start in range(0, max(count - 1, 1), 2):
            few = pytree.tree_map_only(Tensor, partial(two, start), named)
            if (inputs := form.inputs_for(self.binder, few)) is None:
                yield form.inputs_for(self.binder, named) or []
                return
            yield inputs

    def _odd_sizes(self) -> Captured | None:
        """An extra trace for images one pixel smaller, if the model pads them to a multiple.

        It starts from the last trace, since the first may be for the one size that a model's masks
        were made for.
        """
        form, example = self.last_traced
        has_multiples = any("%" in each for each in form.conditions)
        if not (has_multiples and self.options.sizes is None and self._has_room()):
            return None

        def crop(rows: int, columns: int, value: Tensor) -> Tensor:
            return value[:, :, rows:, columns:] if value.ndim == 4 else value

        for margins in ((1, 1), (1, 0), (0, 1)):
            call = pytree.tree_map_only(Tensor, partial(crop, *margins), example)
            if not self._find(call) and exporting.runs(self.model, call):
                with suppress(Untraceable):
                    return capture(self.model, call, None, self.stack)
                break
        return None

    @torch.no_grad()
    def finish(self, is_taken: Callable[[str], bool]) -> tuple[dict[str, Layer], Uses, list[Trace]]:
        """The module's share of the recipe, and its traces."""
        for buffer, initial in self.state:
            buffer.copy_(initial)
        layers, uses = self.observers.fit(is_taken)
        captures = [marked.captured for marked in self.observers.graphs]
        return layers, uses, [each.trace for each in (*captures, self._odd_sizes()) if each]
