"""The torchao quantizer: turns a plan into annotations."""

import operator
from collections.abc import Iterable, Mapping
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
from qops.quantizer.planning.plan import plan
from qops.quantizer.planning.rules import Rule
from qops.quantizer.tracing.normalize import normalize

_OBSERVERS = {"minmax": pt2e.MinMaxObserver, "histogram": pt2e.HistogramObserver}


class QopsQuantizer(Quantizer):
    """Annotates asymmetric int8 activations and per-channel symmetric int8 weights.

    Args:
        skip: Module names, globs or module types to keep in float.
        rules: Maps an op to the `Rule` that replaces ours, or to None to keep it in float.
        observer: How an activation's range is chosen, "minmax" or "histogram".
        dynamic: Quantize only Linear and LSTM, with ranges found at run time.
        qat: Use fake quantization, for `prepare_qat_pt2e`.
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

    def _annotation(self, node: Node, op: Any) -> QuantizationAnnotation:
        picks_part = node.target is operator.getitem
        specs = {} if picks_part else dict.fromkeys(op.inputs, self._activation)
        specs |= {w: self._weight(w.meta["val"].shape, op.rule.axis) for w in op.weights}
        output = self._activation if op.output else None
        if op.output and op.rule.output == "shared":
            source = op.inputs[0]
            edge = (source.all_input_nodes[0], source) if picks_part else (source, node)
            output = SharedQuantizationSpec(edge)
        return QuantizationAnnotation(specs, output, _annotated=True)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        # A dropout can be named only while it is there, and a clamp's name is about to change.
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

    def _plan(self, graph: Graph, skip: set[Node]) -> Mapping[Node, Any]:
        dynamic = self._options.dynamic
        if not self._qat:
            return plan(graph, self._table + tables.table(dynamic), skip, dynamic)
        # A training checkpoint numbers its observers, so other rules would keep it from loading.
        from qops.quantizer.legacy.planner.plan import plan as first_plan

        return first_plan(graph, self._table, skip, dynamic, 1)

    def annotate(self, model: GraphModule) -> GraphModule:
        # An earlier quantizer's nodes are not ours to change.
        skip = {n for n in model.graph.nodes if SKIPPED in n.meta or Q_ANNOTATION_KEY in n.meta}
        for node, op in self._plan(model.graph, skip).items():
            node.meta[Q_ANNOTATION_KEY] = self._annotation(node, op)
        return model

    def validate(self, model: GraphModule) -> None:
        """Nothing to check: what has no int8 kernel runs unfused."""
