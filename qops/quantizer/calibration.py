"""Takes one traced module through calibration to a part."""

import inspect
import operator
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from qops.graphs.nodes import packet
from qops.quantizer import blocks, names, rules, tokens, transposed
from qops.quantizer.annotate import QopsQuantizer
from qops.quantizer.capture import Ways, capture, device_of, in_float32, take_inputs_flat
from qops.quantizer.copies import cloned, precision
from qops.quantizer.finish import finish
from qops.quantizer.fold import fold, respell_norms
from qops.quantizer.nodes import ROW, WEIGHT, adds_gains, is_observer, reading_inputs
from qops.quantizer.normalize import overwritten
from qops.quantizer.options import Options
from qops.quantizer.result import state
from qops.quantizer.result.dropin import Quantized, assemble
from qops.quantizer.result.floats import find_spares, skeleton_of
from qops.quantizer.result.part import MOST_TRACES, Part
from qops.quantizer.result.trace import Trace
from qops.quantizer.signature import Binder, Call, Form
from qops.quantizer.tails import spare_faint_channels
from qops.quantizer.transplant import transplant
from qops.quantizer.tuning import Tuner

aten = torch.ops.aten

KEPT_BATCHES = 4
_PROBES = 6


class _Observing(torch.fx.Interpreter):
    def __init__(self, module: GraphModule, tuner: Tuner) -> None:
        super().__init__(module)
        self.tuner, self.extra_traceback = tuner, False

    def run_node(self, node: Node) -> Any:
        if is_observer(node) and isinstance(self.fetch_attr(str(node.target)), ObserverBase):
            self.tuner.observe(node, value := self.env[node.all_input_nodes[0]])
            return value
        self.tuner.see(node, self.env)
        return super().run_node(node)


def _attributes(module: GraphModule) -> dict[str, Any]:
    targets = (str(node.target) for node in module.graph.find_nodes(op="get_attr"))
    return {name: operator.attrgetter(name)(module) for name in targets}


class Calibrator:
    """Traces `model` on `call`, or raises `Untraceable`. `stack` is as for a `Part`."""

    def __init__(
        self, model: nn.Module, call: Call, stack: list[tuple[str, str]], options: Options
    ) -> None:
        self.dtype, self.stack, self.options = precision(model), stack, options
        self.model, call = in_float32(model, call, self.dtype)
        self.binder = Binder(inspect.signature(model.forward))
        ways = Ways(options.inline, rebinds=options.version > 1)
        traced, self.form = capture(self.model, call, options.sizes, ways=ways)
        self.device = device_of(call)
        self.outputs, self.read = traced._out_spec, set(_attributes(traced))
        self.inlined = blocks.INLINED in traced.meta
        names.nest(traced.graph, stack)
        for node in traced.graph.nodes:
            if packet(node) in (*rules.LAYERS, aten.embedding):
                weight = node.args[{aten.addmm: 2, aten.embedding: 0}.get(packet(node), 1)]
                node.meta.update({WEIGHT: weight.target} if weight.op == "get_attr" else {})

        # Names such as "block:add_1" count the ops that are left after folding.
        modules = [s for s in options.skip if isinstance(s, type) or ":" not in s]
        keep = set().union(*(names.matches(traced.graph, s) for s in modules))
        fold(traced, keep, past_views=options.version > 1)
        # If torchao saw a batch norm it would fold it regardless, or trace a hundred patterns.
        respell_norms(traced, torch.ops.aten.batch_norm)
        quantizer = QopsQuantizer(skip=options.skip, **options.quantizer)
        quantizer.version = options.version
        quantizer.unmatched = self.unmatched = list[names.Selector]()
        self.known = names.known(traced.graph)
        self.prepared = prepare_pt2e(traced, quantizer)
        fits = options.version > 1 and not options.quantizer["dynamic"]
        # A histogram of values without their gains cannot be turned into one with them.
        spreads = fits and options.quantizer["observer"] == "minmax"
        self.tuner, self.probes = Tuner(self.prepared, spreads, fits), 0
        self.initial = {name: value.clone() for name, value in self._state().items()}
        self.branches: list[tuple[Form, GraphModule, Call]] = []
        self.kept: list[list[Any]] = []
        self.flat: list[str] = []

    def _state(self) -> dict[str, torch.Tensor]:
        changing = overwritten(self.prepared.graph)
        targets = {node.target for node in changing if node.op == "get_attr"}
        return {name: t for name, t in _attributes(self.prepared).items() if name in targets}

    def _branch(self, call: Call) -> tuple[Form, GraphModule, Call]:
        """A graph for `call` that feeds the first one's observers."""
        sizes = False if self.options.sizes is False else None
        module, form = capture(self.model, call, sizes, first=False)
        names.nest(module.graph, self.stack)
        respell_norms(self.prepared, torch.ops.aten.batch_norm.default)
        own, _ = transplant(module, self.prepared.graph, _attributes(self.prepared).__contains__)
        respell_norms(self.prepared, torch.ops.aten.batch_norm)
        trace = Trace(module.graph, form, own)
        trace.attach(self.prepared)
        vars(trace.module).update(_attributes(self.prepared))
        return form, trace.module, call

    @torch.no_grad()
    def observe(self, call: Call) -> None:
        call = cloned(in_float32(self.model, call, self.dtype)[1])
        named = self.binder.name(*call)
        module = self.prepared
        if (inputs := self.form.inputs_for(self.binder, named)) is None:
            fitting = (b for b in self.branches if b[0].inputs_for(self.binder, named) is not None)
            if (branch := next(fitting, None)) is None:
                branch = self._branch(call)
                self.branches = [*self.branches[1 - MOST_TRACES :], branch]
            module, inputs = branch[1], branch[0].inputs_for(self.binder, named)
        elif len(self.kept) < KEPT_BATCHES:
            self.kept.append(cloned(inputs))
        if module is self.prepared and self.tuner.groups:
            for few in islice(self._few_at_a_time(named), _PROBES - self.probes):
                self.tuner.probe(module, few)
                self.probes += 1
        _Observing(module, self.tuner).run(*inputs or (), enable_io_processing=False)

    def _few_at_a_time(self, named: Any) -> Iterator[list[Any]]:
        """The inputs for two samples at a time, if the trace takes those, to spare memory."""
        leaves = [each for each in pytree.tree_leaves(named) if torch.is_tensor(each) and each.ndim]
        count = len(leaves[0]) if leaves else 0

        def two(start: int, value: torch.Tensor) -> torch.Tensor:
            return value[start : start + 2] if value.shape[:1] == (count,) else value

        for start in range(0, max(count - 1, 1), 2):
            few = pytree.tree_map_only(torch.Tensor, partial(two, start), named)
            if (inputs := self.form.inputs_for(self.binder, few)) is None:
                yield self.form.inputs_for(self.binder, named) or []
                return
            yield inputs

    def _zero_ranges(self) -> list[str]:
        """The values that were zero throughout, of which only the first of a run is named."""
        found = []
        zero: set[Node] = set()
        varying = reading_inputs(self.prepared.graph)
        for node in self.prepared.graph.nodes:
            watcher = self.prepared.get_submodule(node.target) if node.op == "call_module" else None
            low, high = (getattr(watcher, end, None) for end in ("min_val", "max_val"))
            inherited = bool(zero.intersection(node.all_input_nodes))
            if low is not None and high is not None and not hasattr(watcher, "ch_axis"):
                if low.any() or high.any():
                    continue
                source = node.all_input_nodes[0]
                source = source.all_input_nodes[0] if adds_gains(source) else source
                found += [names.label(source)] * (node in varying and not inherited)
            elif not inherited:
                continue
            zero.add(node)
        return list(dict.fromkeys(found))

    @torch.no_grad()
    def convert(self, keeps_exact: bool = False) -> Quantized:
        for name, value in self._state().items():
            value.copy_(self.initial[name])
        gains = self.tuner.apply(keeps_exact)
        self.flat = self._zero_ranges()
        grouped = transposed.weights(self.prepared)
        converted = convert_pt2e(self.prepared)
        respell_norms(converted, torch.ops.aten.batch_norm.default)
        transposed.regroup(converted, grouped)
        if self.options.version > 1:
            tokens.scale_each_token(converted.graph)
        spare_faint_channels(converted, self.kept)
        graph = (finished := finish(converted, self.device)).graph
        take_inputs_flat(graph, self.outputs)
        for row, node in enumerate(state.activation_nodes(graph)):
            node.meta[ROW] = row

        found = gains | _attributes(finished)
        held = {name: value for name, value in found.items() if torch.is_tensor(value)}
        spares = find_spares(self.model, graph, held, self.read)
        tokens.look_up_codes(graph)
        first = Trace(graph, self.form, {name: found[name] for name in found if name not in held})
        fixed = self.options.sizes is False
        part = Part(
            first, self.binder, list(held), spares, self.stack, fixed, self.device, self.dtype
        )
        part.skeleton = skeleton_of(self.model)
        part.version, part.options = self.options.version, self.options
        module = assemble(part, held)
        for _, _, call in self.branches:
            part.extend(call)
        return module


def rebuilt(part: Part, version: int) -> Iterator[Quantized]:
    """The module as a state dict of `version` may have been taken from it, and uncalibrated."""
    if part.options is None or part.skeleton is None:
        return
    for inline in (True, False):
        options = replace(part.options, inline=inline, version=version)
        call = part.first.form.blank_call(part.device)
        calibrator = Calibrator(part.float_module(), call, part.stack, options)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "must run observer")
            module = calibrator.convert().to(part.dtype)
        module._qops.checks = part.checks
        yield module
        if version > 1 or not calibrator.inlined:
            return
