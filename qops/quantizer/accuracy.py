"""Finds the layers where a quantized model loses accuracy."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from qops.ops.lstm import LSTM
from qops.quantizer import names, rules
from qops.quantizer.batches import batches, calls
from qops.quantizer.capture import capture, flat_inputs
from qops.quantizer.chains import find_chains
from qops.quantizer.fold import fold
from qops.quantizer.nodes import DEQUANTIZE_OPS, QUANTIZE_OPS, packet, readers
from qops.quantizer.normalize import normalize


@dataclass(frozen=True)
class Layer:
    """One int8 layer, with the ops that are fused behind it. Ratios are in dB.

    Attributes:
        name: What `skip=` takes to keep the layer in float.
        ops: The ops that it is made of.
        sqnr: Its result's SQNR when it is given the float model's inputs: its own error.
        cumulative: Its result's SQNR in the quantized model, with all earlier errors.
    """

    name: str
    ops: str
    sqnr: float
    cumulative: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """The int8 layers in the order they run, and the SQNR of the model's output."""

    layers: list[Layer]
    sqnr: float

    @property
    def worst(self) -> Layer:
        return min(self.layers, key=lambda layer: layer.sqnr)

    def __repr__(self) -> str:
        worst = self.worst
        rows = [("layer", "ops", "alone", "cumulative", "")]
        for layer in self.layers:
            figures = f"{layer.sqnr:.1f} dB", f"{layer.cumulative:.1f} dB"
            rows.append((layer.name, layer.ops, *figures, "<- worst" * (layer is worst)))
        rows.append(("(output)", "", "", f"{self.sqnr:.1f} dB", ""))
        a, b = (max(len(row[i]) for row in rows) for i in range(2))
        return "\n".join(
            f"{name:<{a}}  {ops:<{b}}  {alone:>8}  {cumulative:>10}  {mark}".rstrip()
            for name, ops, alone, cumulative, mark in rows
        )

    def save_chart(self, path: str | os.PathLike[str]) -> None:
        """Draws the table as bars, in the format of the file's extension. Needs matplotlib."""
        from matplotlib.figure import Figure

        def heights(values: list[float]) -> list[float]:
            return [value if math.isfinite(value) else math.nan for value in values]

        worst, rows = self.worst, range(len(self.layers))
        figure = Figure(figsize=(8, 1.5 + 0.25 * len(rows)), layout="constrained")
        axes = figure.subplots()
        colours = ["tab:red" if layer is worst else "tab:blue" for layer in self.layers]
        axes.barh(rows, heights([layer.sqnr for layer in self.layers]), color=colours)
        axes.plot(heights([layer.cumulative for layer in self.layers]), rows, "k.-")
        axes.set_yticks(rows, [layer.name for layer in self.layers])
        axes.set(xlabel="SQNR in dB: alone (bars), cumulative (line)", ylim=(len(rows), -1))
        axes.set_title(f"Worst layer: {worst.name}")
        figure.savefig(path)


class _Ratio:
    """Signal and noise energy, summed over batches."""

    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, truth: Any, value: Any) -> None:
        for a, b in zip(_floats(truth), _floats(value), strict=True):
            if a.shape != b.shape:
                raise ValueError("quantized_model was not made from float_model: shapes differ")
            finite = a.isfinite()  # Masked attention scores are -inf in both.
            self.signal += a[finite].double().square().sum().item()
            self.noise += (a - b)[finite].double().square().sum().item()

    def decibels(self) -> float:
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def _floats(value: Any) -> list[torch.Tensor]:
    leaves = torch.utils._pytree.tree_leaves(value)
    return [t for t in leaves if torch.is_tensor(t) and t.is_floating_point()]


def _copy(value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, value)


class _Tap(Interpreter):
    """Runs a graph, passing each node's value through `visit`."""

    def __init__(self, module: GraphModule, visit: Callable[[Node, Any], Any]) -> None:
        super().__init__(module)
        self.visit = visit
        self.extra_traceback = False

    def run_node(self, node: Node) -> Any:
        return self.visit(node, super().run_node(node))

    def __call__(self, inputs: list[Any]) -> Any:
        return self.run(*_copy(inputs), enable_io_processing=False)


def _int8_layers(module: GraphModule) -> list[list[Node]]:
    """Each op that reads int8 data, with the ops that follow it before the next rounding."""
    heads = [
        node
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and packet(node) not in (*rules.VIEWS, *QUANTIZE_OPS, *DEQUANTIZE_OPS)
        and (
            node.target is LSTM
            or any(packet(a) in DEQUANTIZE_OPS and node in readers(a) for a in node.all_input_nodes)
        )
    ]
    chains = find_chains(heads)
    inner = {node for chain in chains.values() for node in chain[1:]}
    return [chains.get(head, [head]) for head in heads if head not in inner]


def _rounded(node: Node, value: Any) -> Any:
    """`value` as the readers of `node` get it."""
    users = readers(node)
    if len(users) != 1 or users[0].target is not QUANTIZE_OPS[0].default:
        return value
    parameters = users[0].args[1:]
    return DEQUANTIZE_OPS[0].default(QUANTIZE_OPS[0].default(value, *parameters), *parameters)


def _reference(model: torch.nn.Module, call: Any, quantized: GraphModule) -> GraphModule:
    """The float graph, with the folds that `quantized` has had."""
    module = capture(model, call)
    ops = names.op_names(module.graph)
    gone = Counter(map(names.kind, ops)) - Counter(map(names.kind, names.op_names(quantized.graph)))
    fold(module, keep={node for node in ops if names.kind(node) not in gone})
    normalize(module.graph)
    return module


@torch.no_grad()
def compare(float_model: torch.nn.Module, quantized_model: GraphModule, inputs: Any) -> Comparison:
    """Measures each int8 layer of `quantized_model` against `float_model` in eval mode.

    `inputs` is one batch or an iterable of batches, in the forms that `quantize` takes.
    """
    if not isinstance(quantized_model, GraphModule) or not (
        layers := _int8_layers(quantized_model)
    ):
        raise ValueError("quantized_model must be an uncompiled q/dq module with int8 layers")
    keys = names.op_names(quantized_model.graph)
    ends = {chain[-1]: keys[chain[-1]] for chain in layers}
    alone, cumulative = defaultdict[Node, _Ratio](_Ratio), defaultdict[Node, _Ratio](_Ratio)
    output = _Ratio()
    truth: dict[str, Any] = {}
    twins: dict[Node, str] = {}

    def record(node: Node, value: Any) -> Any:
        if node in twins:
            truth[twins[node]] = _copy(value)
        return value

    def measure(node: Node, value: Any) -> Any:
        if node in ends:
            cumulative[node].add(truth[ends[node]], _rounded(node, value))
        return value

    def measure_and_correct(node: Node, value: Any) -> Any:
        if node in ends:
            alone[node].add(truth[ends[node]], _rounded(node, value))
            for part, exact in zip(_floats(value), _floats(truth[ends[node]]), strict=True):
                part.copy_(exact)
        return value

    reference = None
    for call in calls(float_model, batches(float_model, inputs, "inputs"), "inputs"):
        if reference is None:
            reference = _reference(float_model, call, quantized_model)
            wanted = set(ends.values())
            twins.update({n: k for n, k in names.op_names(reference.graph).items() if k in wanted})
            if missing := wanted - set(twins.values()):
                raise ValueError(f"float_model lacks quantized_model's layer {min(missing)!r}")
        expected = _Tap(reference, record)(flat_inputs(reference, call))
        flat = flat_inputs(quantized_model, call)
        output.add(expected, _Tap(quantized_model, measure)(flat))
        _Tap(quantized_model, measure_and_correct)(flat)

    labels = names.layer_names(quantized_model.graph, layers)
    rows = [
        Layer(
            label,
            "+".join(packet(node).__name__ for node in chain),
            alone[chain[-1]].decibels(),
            cumulative[chain[-1]].decibels(),
        )
        for label, chain in zip(labels, layers, strict=True)
    ]
    return Comparison(rows, output.decibels())
