"""The torchao quantizer: turns a plan into annotations."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch.fx import GraphModule, Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from qops.quantizer import names
from qops.quantizer.nodes import SKIPPED
from qops.quantizer.normalize import normalize
from qops.quantizer.options import VERSION
from qops.quantizer.plan import Observed, plan
from qops.quantizer.rules import Rule, table

ObserverName = Literal["minmax", "histogram"]

_OBSERVERS = {"minmax": pt2e.MinMaxObserver, "histogram": pt2e.HistogramObserver}
_FEWEST_SEVEN_BIT_INPUTS = 8


def _op(key: Any) -> Any:
    op = key._opoverload if isinstance(key, torch.library.CustomOpDef) else key
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise TypeError(f"rules must be keyed by ops, such as torch.ops.aten.conv3d, not {key!r}")
    return op


def _checked(op: Any, rule: Rule | None) -> Rule:
    if not isinstance(rule, Rule | None):
        raise TypeError(f"rules[{op}] must be a Rule or None, not {rule!r}")
    rule = rule or Rule()
    overloads = [op] if hasattr(op, "_schema") else [getattr(op, name) for name in op.overloads()]
    count = max(sum(not a.kwarg_only for a in o._schema.arguments) for o in overloads)
    if (last := max(rule.inputs + rule.weights, default=-1)) >= count:
        raise ValueError(f"rules[{op}] names position {last}, but the op has {count} arguments")
    return rule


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
        if observer not in _OBSERVERS:
            raise ValueError(f"observer must be 'minmax' or 'histogram', not {observer!r}")
        if observer != "minmax" and (dynamic or qat):
            raise ValueError("observer must be 'minmax' with dynamic=True or qat=True")
        if weight_bits not in (7, 8):
            raise ValueError(f"weight_bits must be 7 or 8, not {weight_bits!r}")
        self.skip = names.selectors(skip)
        # Where a list is put here, it takes the entries that name nothing, in place of an error.
        self.unmatched: list[names.Selector] | None = None
        self._dynamic, self._qat, self._weight_bits = dynamic, qat, weight_bits
        custom = {_op(key): rule for key, rule in (rules or {}).items()}
        self._table = [((op,), _checked(op, rule)) for op, rule in custom.items()]
        # A training checkpoint numbers its observers, so more rules would keep it from loading.
        self.version = 1 if qat else VERSION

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
        # Depthwise layers and those that read a photo would lose a bit and gain no speed.
        is_narrow = len(shape) > 1 and shape[1 if axis == 0 else 0] < _FEWEST_SEVEN_BIT_INPUTS
        largest = 63 if self._weight_bits == 7 and not is_narrow else 127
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

    def _annotation(self, node: Node, op: Observed) -> QuantizationAnnotation:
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
            if self.unmatched is None:
                raise ValueError(names.no_match(names.known(model.graph), selector))
            self.unmatched.append(selector)
        for node in early.union(*late.values()):
            node.meta[SKIPPED] = True
        model.recompile()
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        # An earlier quantizer's nodes are not ours to change.
        skip = {n for n in model.graph.nodes if SKIPPED in n.meta or Q_ANNOTATION_KEY in n.meta}
        rules = self._table + table(self._dynamic, self.version)
        for node, op in plan(model.graph, rules, skip, self._dynamic, self.version).items():
            node.meta[Q_ANNOTATION_KEY] = self._annotation(node, op)
        return model

    def validate(self, model: GraphModule) -> None:
        """Nothing to check: what has no int8 kernel runs unfused."""
