"""Says what was fused, and why the rest of what is quantized was not."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from inductor_patterns import float_gemms, internals
from inductor_patterns.chain import DECLINED, FUSED, follower
from inductor_patterns.epilogue import ACTIVATIONS, ADDS
from inductor_patterns.nodes import module_name, op_name, value
from inductor_patterns.operands import dequantize_behind
from inductor_patterns.rewrite import rewrite
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE, is_copy, is_fused, is_view, namespace
from qops.ops.lstm import LSTM


@dataclass(frozen=True)
class Fused:
    """The qops op `op` runs in place of the ATen ops `replaces`."""

    module: str
    op: str
    replaces: tuple[str, ...]


@dataclass(frozen=True)
class Skipped:
    """The ATen op `op` runs in float."""

    module: str
    op: str
    reason: str


@dataclass
class Report:
    fused: list[Fused] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def __str__(self) -> str:
        entries: list[Fused | Skipped] = [*self.fused, *self.skipped]
        width = max((len(_label(entry)) for entry in entries), default=0)
        lines = [f"Fused: {len(self.fused)}"]
        for fused in self.fused:
            replaces = " + ".join(name.removesuffix("_per_tensor") for name in fused.replaces)
            lines.append(f"  {_label(fused):{width}}  qops.{fused.op} ← {replaces}")
        lines.append(f"Skipped: {len(self.skipped)}")
        lines += [f"  {_label(each):{width}}  {each.op}: {each.reason}" for each in self.skipped]
        if not entries:
            lines.append("The model holds nothing quantized. Pass it through qops.quantize first.")
        return "\n".join(lines)


def _label(entry: Fused | Skipped) -> str:
    return entry.module or "(model)"


def _reason(node: Node) -> str | None:
    """Why `node` stayed in float, if it is one that the user meant to run in int8."""
    if namespace(node.target) == "quantized_decomposed":
        unknown = node.target not in (*QUANTIZE, *DEQUANTIZE) and "quantize" in op_name(node)
        return "qops reads per-tensor activations and per-channel weights only" if unknown else None
    results = internals.tree_leaves(value(node))
    if is_copy(node) or is_view(node) or not any(isinstance(r, torch.Tensor) for r in results):
        return None
    if any(dequantize_behind(source) for source in node.all_input_nodes):
        return node.meta.get(DECLINED) or "qops has no int8 kernel for this op"
    # What follows a float op is part of that op's story.
    if node.target not in (*ACTIVATIONS, *ADDS) and follower(node, QUANTIZE):
        return node.meta.get(DECLINED)
    return node.meta.get(float_gemms.DECLINED_FLOAT)


def add_to_report(report: Report, graph: Graph) -> None:
    """Reads a graph that has been rewritten."""
    for node in graph.nodes:
        if FUSED in node.meta:
            module, replaces = node.meta[FUSED]
            report.fused.append(Fused(module, op_name(node), tuple(replaces)))
        elif node.target == LSTM:  # The quantizer has put it there.
            report.fused.append(Fused(module_name(node), "lstm", ("lstm",)))
        elif node.op.startswith("call") and not is_fused(node) and (reason := _reason(node)):
            report.skipped.append(Skipped(module_name(node), op_name(node), reason))


def explain(
    model: Callable[..., Any], *inputs: Any, options: dict[str, Any] | None = None
) -> Report:
    """Reports what `backend="qops"` does with `model` on `inputs`, in the current grad mode.

    It runs the model once, unfused, and compiles no code. `options` are `torch.compile`'s.
    """
    report, traced_code = Report(), set()
    floats = float_gemms.is_enabled(options)

    def collect(graph_module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        traced_code.add(internals.code_being_compiled())
        for module in graph_module.modules():
            if isinstance(module, GraphModule):
                graph = Graph(module)
                graph.output(graph.graph_copy(module.graph, {}))
                rewrite(graph)
                if floats:
                    float_gemms.rewrite_float_gemms(graph)
                add_to_report(report, graph)
        return graph_module.forward

    limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    try:
        with internals.dynamo_config.patch(limits):
            torch.compile(getattr(model, "_orig_mod", model), backend=collect, dynamic=False)(
                *inputs
            )
    finally:
        # Dynamo stops compiling a function after a few versions, and these must not count.
        for code in traced_code:
            internals.reset_code(code)
    return report
