"""The torchao quantizer: turns a plan into annotations."""

import operator
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from qops.quantizer.graph import names
from qops.quantizer.graph.marks import SKIPPED
from qops.quantizer.options import ObserverName, Options
from qops.quantizer.planning import rules as tables
from qops.quantizer.planning.checkpoints import Checkpoints, Placement, Placements, placements_of
from qops.quantizer.planning.plan import plan
from qops.quantizer.planning.rules import Rule
from qops.quantizer.tracing.normalize import normalize

_OBSERVERS = {"minmax": pt2e.MinMaxObserver, "histogram": pt2e.HistogramObserver}


class QopsQuantizer(Quantizer):
    """A torchao PT2E `Quantizer` that annotates a graph for qops's int8 kernels.

    Pass it to `prepare_pt2e` or `prepare_qat_pt2e`, alone or in a `ComposableQuantizer`.
    Activations get an asymmetric int8 scale per tensor, and weights a symmetric scale per output
    channel. It has the same rules as `quantize`, but also quantizes the model's outputs, and uses
    no channel equalization, GPTQ or 16-bit activations.

    Args:
        skip: What to keep in float: module names, globs, module types, or names of single ops such
            as "block:add". An entry that matches nothing is an error.
        rules: Maps an op to a `Rule` that replaces the built-in one, or to None to keep the op in
            float.
        observer: How an activation's range is chosen, "minmax" or "histogram". It must be "minmax"
            with `dynamic` or `qat`.
        dynamic: Use dynamic quantization: only Linear, LSTM and large Embedding layers are
            quantized, and activations' ranges are found at run time.
        qat: Use fake quantization, for quantization-aware training with `prepare_qat_pt2e`.
        weight_bits: 8, or 7 for more speed on x86 processors without VNNI.
    """

    def __init__(
        self,
        *,
        skip: names.Selector | Iterable[names.Selector] = (),
        rules: Mapping[Any, Rule | None] | None = None,
        observer: ObserverName = "minmax",
        dynamic: bool = False,
        qat: bool = False,
        weight_bits: int = 8,
    ) -> None:
        super().__init__()
        self._options = Options.of(
            skip, rules=rules, observer=observer, dynamic=dynamic, weight_bits=weight_bits
        )
        if observer != "minmax" and qat:
            raise ValueError("observer must be 'minmax' with dynamic=True or qat=True")
        self.skip, self._qat, self._table = self._options.skip, qat, tables.custom(rules)
        self._checkpoints: Checkpoints | None = None
        if qat:
            averaging = {"averaging_constant": 1} if dynamic else {}
            watcher = pt2e.FakeQuantize.with_args(
                observer=pt2e.MovingAverageMinMaxObserver, **averaging
            )
        else:
            kind = pt2e.PlaceholderObserver if dynamic else _OBSERVERS[observer]
            watcher = kind.with_args(eps=torch.finfo(torch.float32).eps)
        self._activation = QuantizationSpec(
            dtype=torch.int8,
            observer_or_fake_quant_ctr=watcher,
            quant_min=-128,
            quant_max=127,
            qscheme=torch.per_tensor_affine,
            is_dynamic=dynamic,
        )

    def _weight(self, shape: torch.Size, axis: int) -> QuantizationSpec:
        axis %= len(shape)
        largest = (1 << (self._options.bits_for(shape, axis) - 1)) - 1
        watcher = pt2e.PerChannelMinMaxObserver
        if self._qat:
            watcher = pt2e.FakeQuantize.with_args(
                observer=pt2e.MovingAveragePerChannelMinMaxObserver, ch_axis=axis
            )
        return QuantizationSpec(
            dtype=torch.int8,
            observer_or_fake_quant_ctr=watcher,
            quant_min=-largest,
            quant_max=largest,
            qscheme=torch.per_channel_symmetric,
            ch_axis=axis,
        )

    def _annotation(self, node: Node, placement: Placement, named: dict[str, Node]) -> Any:
        inputs = [named[name] for name in placement.inputs]
        picks_part = node.target is operator.getitem
        specs = {} if picks_part else dict.fromkeys(inputs, self._activation)
        for weight in (named[name] for name in placement.weights):
            specs[weight] = self._weight(weight.meta["val"].shape, placement.axis)
        output = self._activation if placement.output == "own" else None
        if placement.output == "shared":
            edge = (inputs[0].all_input_nodes[0], inputs[0]) if picks_part else (inputs[0], node)
            output = SharedQuantizationSpec(edge)
        return QuantizationAnnotation(specs, output, _annotated=True)

    def _place(self, graph: Graph, placements: Placements) -> None:
        named = {node.name: node for node in graph.nodes}
        for name, placement in placements.items():
            named[name].meta[Q_ANNOTATION_KEY] = self._annotation(named[name], placement, named)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        # Match `skip` before and after `normalize`, which drops dropouts and renames clamps.
        early = set().union(*(names.matches(model.graph, selector) for selector in self.skip))
        unmatched = [s for s in self.skip if not names.matches(model.graph, s)]
        normalize(model.graph)
        late = {selector: names.matches(model.graph, selector) for selector in unmatched}
        for selector in (selector for selector, nodes in late.items() if not nodes):
            raise ValueError(names.no_match(names.known(model.graph), selector))
        for node in early.union(*late.values()):
            node.meta[SKIPPED] = True
        model.recompile()
        return model

    def _plan(self, graph: Graph, is_first_release: bool = False) -> Placements:
        """Places the observers. `is_first_release` uses the rules of version 1's checkpoints."""
        # An earlier quantizer's nodes are not ours to change.
        skip = {n for n in graph.nodes if SKIPPED in n.meta or Q_ANNOTATION_KEY in n.meta}
        dynamic = self._options.dynamic
        if not is_first_release:
            return placements_of(plan(graph, self._table + tables.table(dynamic), skip, dynamic))
        from qops.quantizer.legacy.planner.plan import plan as first_plan

        return placements_of(first_plan(graph, self._table, skip, dynamic, 1))

    def annotate(self, model: GraphModule) -> GraphModule:
        placements = self._plan(model.graph)
        if self._qat:
            first_plan = partial(self._plan, is_first_release=True)
            self._checkpoints = Checkpoints(model.graph, placements, first_plan, self._place)
        self._place(model.graph, placements)
        return model

    def validate(self, model: GraphModule) -> None:
        """Attaches the QAT checkpoint hooks. Nothing needs checking, as any op can run unfused.

        torchao calls this last, and only for a quantizer that is not composed with others. Only
        then does our plan account for all of the model's observers.
        """
        if self._checkpoints:
            self._checkpoints.follow(model.graph)
            self._checkpoints = None
