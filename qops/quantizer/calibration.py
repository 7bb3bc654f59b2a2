"""Takes one traced module through calibration to a part."""

import inspect
import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from qops.quantizer import blocks, names, rules, transposed
from qops.quantizer.annotate import QopsQuantizer
from qops.quantizer.capture import capture, device_of, in_float32, take_inputs_flat
from qops.quantizer.copies import cloned, precision
from qops.quantizer.finish import finish
from qops.quantizer.fold import fold, respell_norms
from qops.quantizer.nodes import ROW, WEIGHT, packet, reading_inputs
from qops.quantizer.normalize import overwritten
from qops.quantizer.result import state
from qops.quantizer.result.dropin import Quantized, assemble
from qops.quantizer.result.floats import find_spares, skeleton_of
from qops.quantizer.result.part import MOST_TRACES, Part
from qops.quantizer.result.trace import Trace
from qops.quantizer.signature import Binder, Call, Form
from qops.quantizer.tails import spare_faint_channels
from qops.quantizer.transplant import transplant

KEPT_BATCHES = 4


@dataclass(frozen=True)
class Options:
    """What `quantize` was given. `quantizer` holds all but `skip` of `QopsQuantizer`'s."""

    skip: list[names.Selector]
    quantizer: dict[str, Any]
    sizes: Any = None
    inline: bool = True


class _Observing(torch.fx.Interpreter):
    """Runs a prepared graph, and lets no observer see NaN or inf."""

    def run_node(self, node: Node) -> Any:
        if node.op == "call_module" and isinstance(self.fetch_attr(str(node.target)), ObserverBase):
            source = node.all_input_nodes[0]
            if not self.env[source].isfinite().all():
                raise ValueError(f"calibration gives NaN or inf at {names.label(source)!r}")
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
        traced, self.form = capture(self.model, call, options.sizes, inline=options.inline)
        self.device = device_of(call)
        self.outputs, self.read = traced._out_spec, set(_attributes(traced))
        self.inlined = blocks.INLINED in traced.meta
        names.nest(traced.graph, stack)
        for node in traced.graph.nodes:
            if packet(node) in rules.LAYERS:
                weight = node.args[2 if packet(node) is torch.ops.aten.addmm else 1]
                node.meta.update({WEIGHT: weight.target} if weight.op == "get_attr" else {})

        # Names such as "block:add_1" count the ops that are left after folding.
        modules = [s for s in options.skip if isinstance(s, type) or ":" not in s]
        fold(traced, keep=set().union(*(names.matches(traced.graph, s) for s in modules)))
        # If torchao saw a batch norm it would fold it regardless, or trace a hundred patterns.
        respell_norms(traced, torch.ops.aten.batch_norm)
        quantizer = QopsQuantizer(skip=options.skip, **options.quantizer)
        quantizer.unmatched = self.unmatched = list[names.Selector]()
        self.known = names.known(traced.graph)
        self.prepared = prepare_pt2e(traced, quantizer)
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
        runner = _Observing(module)
        runner.extra_traceback = False
        runner.run(*inputs or (), enable_io_processing=False)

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
                found += [names.label(node.all_input_nodes[0])] * (
                    node in varying and not inherited
                )
            elif not inherited:
                continue
            zero.add(node)
        return list(dict.fromkeys(found))

    @torch.no_grad()
    def convert(self) -> Quantized:
        self.flat = self._zero_ranges()
        for name, value in self._state().items():
            value.copy_(self.initial[name])
        grouped = transposed.weights(self.prepared)
        converted = convert_pt2e(self.prepared)
        respell_norms(converted, torch.ops.aten.batch_norm.default)
        transposed.regroup(converted, grouped)
        spare_faint_channels(converted, self.kept)
        graph = (finished := finish(converted, self.device)).graph
        take_inputs_flat(graph, self.outputs)
        for row, node in enumerate(state.activation_nodes(graph)):
            node.meta[ROW] = row

        found = _attributes(finished)
        held = {name: value for name, value in found.items() if torch.is_tensor(value)}
        first = Trace(graph, self.form, {name: found[name] for name in found if name not in held})
        spares = find_spares(self.model, graph, held, self.read)
        fixed = self.options.sizes is False
        part = Part(
            first, self.binder, list(held), spares, self.stack, fixed, self.device, self.dtype
        )
        part.skeleton = skeleton_of(self.model)
        if self.inlined:
            part.with_closed_blocks = partial(_again, replace(self.options, inline=False))
        module = assemble(part, held)
        for _, _, call in self.branches:
            part.extend(call)
        return module


def _again(options: Options, part: Part) -> Quantized:
    """The same module under other options, with ranges that a state dict is about to replace."""
    call = part.first.form.blank_call(part.device)
    calibrator = Calibrator(part.float_module(), call, part.stack, options)
    calibrator.observe(call)
    return calibrator.convert().to(part.dtype)
