"""Finds the layers where a quantized model loses accuracy."""

import inspect
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from qops.graphs.nodes import packet, readers
from qops.ops.lstm import LSTM
from qops.quantizer import closeness, names, rehearsal, rules
from qops.quantizer.batches import batches, calls
from qops.quantizer.capture import capture, in_float32
from qops.quantizer.chains import find_chains
from qops.quantizer.copies import cloned, duplicate, eval_copy, precision, unseen, unwrapped
from qops.quantizer.fold import fold
from qops.quantizer.nodes import DEQUANTIZE_OPS, GAINS, QUANTIZE_OPS, adds_gains
from qops.quantizer.normalize import normalize
from qops.quantizer.places import PLACE
from qops.quantizer.result.dropin import parts_of
from qops.quantizer.signature import Binder, Call
from qops.quantizer.watching import unwatched, watched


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
        return closeness.decibels(self.signal, self.noise)


def _floats(value: Any) -> list[torch.Tensor]:
    leaves = torch.utils._pytree.tree_leaves(value)
    return [t for t in leaves if torch.is_tensor(t) and t.is_floating_point()]


class _Tap(Interpreter):
    """Runs a graph, passing each node's value through `visit`."""

    def __init__(self, module: GraphModule, visit: Callable[[Node, Any], Any]) -> None:
        super().__init__(module)
        self.visit = visit
        self.extra_traceback = False

    def run_node(self, node: Node) -> Any:
        return self.visit(node, super().run_node(node))

    def __call__(self, inputs: list[Any]) -> Any:
        return self.run(*cloned(inputs), enable_io_processing=False)


def _gives_codes(value: Node, user: Node) -> bool:
    source = value.all_input_nodes[0] if adds_gains(value) else value
    return packet(source) in DEQUANTIZE_OPS and user in readers(value)


def _writes_codes(node: Node) -> bool:
    users = readers(find_chains([node])[node][-1])
    return len(users) == 1 and (adds_gains(users[0]) or packet(users[0]) in QUANTIZE_OPS)


def int8_layers(graph: Graph) -> list[list[Node]]:
    """Each op that reads int8 data, with the ops that follow it before the next rounding."""
    heads = [
        node
        for node in graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and packet(node) not in (*rules.VIEWS, *QUANTIZE_OPS, *DEQUANTIZE_OPS)
        and not adds_gains(node)
        and (node.target is LSTM or any(_gives_codes(a, node) for a in node.all_input_nodes))
    ]
    # A norm may read floats, and still be what writes the codes.
    heads += [n for n in graph.nodes if packet(n) in rules.NORMS and _writes_codes(n)]
    chains = find_chains(heads := sorted(set(heads)))
    inner = {node for chain in chains.values() for node in chain[1:]}
    return [chains.get(head, [head]) for head in heads if head not in inner]


def _gains(module: GraphModule, node: Node) -> Any:
    """What the channels of `node` have been multiplied by."""
    name, trailing = node.meta.get(GAINS, (None, 0))
    return getattr(module, name).view(-1, *[1] * trailing) if name else 1


def _rounded(module: GraphModule, node: Node, value: Any) -> Any:
    """`value` as the readers of `node` get it, less any gains."""
    users, gains = readers(node), _gains(module, node)
    if len(users) == 1 and adds_gains(users[0]):
        added = getattr(module, str(users[0].all_input_nodes[1].target))
        users, gains, value = readers(users[0]), gains * added, value * added
    if len(users) == 1 and users[0].target is QUANTIZE_OPS[0].default:
        parameters = users[0].args[1:]
        value = DEQUANTIZE_OPS[0](QUANTIZE_OPS[0](value, *parameters), *parameters)
    return value / gains if torch.is_tensor(gains) else value


class _Meter:
    """Measures the layers of one int8 graph against the float graph of the same calls."""

    def __init__(
        self, model: torch.nn.Module, graph: GraphModule, stack: list[tuple[str, str]]
    ) -> None:
        self.graph, self.layers = graph, int8_layers(graph.graph)
        self.model, self.stack = model, stack
        self.alone = defaultdict[Node, _Ratio](_Ratio)
        self.cumulative = defaultdict[Node, _Ratio](_Ratio)
        self.references: list[tuple[Any, GraphModule, dict[Node, Node]]] = []

    def _reference(self, call: Call) -> tuple[Any, GraphModule, dict[Node, Node]]:
        """The float graph with the same folds, and the int8 layer that ends at each node."""
        module, form = capture(self.model, call, first=False)
        names.nest(module.graph, self.stack)
        ops, keys = names.op_names(module.graph), names.op_names(self.graph.graph)
        if places := {node.meta[PLACE] for node in keys if PLACE in node.meta}:
            keep = {node for node in ops if node.meta.get(PLACE) in places}
        else:
            gone = Counter(map(names.kind, ops)) - Counter(map(names.kind, keys))
            keep = {node for node in ops if names.kind(node) not in gone}
        fold(module, keep)
        normalize(module.graph)
        twins = {key: node for node, key in names.op_names(module.graph).items()}
        # An op's count in its module can differ between traces, unlike its place.
        twins |= {node.meta[PLACE]: node for node in module.graph.nodes if PLACE in node.meta}
        ends = {
            place if (place := end.meta.get(PLACE)) in twins else keys[end]: end
            for *_, end in self.layers
        }
        if missing := ends.keys() - twins.keys():
            raise ValueError(f"float_model lacks quantized_model's layer {min(missing)!r}")
        return form, module, {twins[key]: end for key, end in ends.items()}

    def add(self, call: Call, inputs: list[Any]) -> None:
        binder = Binder(inspect.signature(self.model.forward))
        named = binder.name(*call)
        fitting = (r for r in self.references if r[0].inputs_for(binder, named) is not None)
        if (reference := next(fitting, None)) is None:
            self.references.append(reference := self._reference(call))
        form, module, ends = reference
        truth: dict[Node, Any] = {}

        def record(node: Node, value: Any) -> Any:
            if node in ends:
                truth[ends[node]] = cloned(value)
            return value

        def measure(node: Node, value: Any) -> Any:
            if node in truth:
                self.cumulative[node].add(truth[node], _rounded(self.graph, node, value))
            return value

        def measure_and_correct(node: Node, value: Any) -> Any:
            if node in truth:
                self.alone[node].add(truth[node], _rounded(self.graph, node, value))
                for part, exact in zip(_floats(value), _floats(truth[node]), strict=True):
                    part.copy_(exact * _gains(self.graph, node))
            return value

        for graph, visit, values in (
            (module, record, form.inputs_for(binder, named)),
            (self.graph, measure, inputs),
            (self.graph, measure_and_correct, inputs),
        ):
            with unseen(graph):
                _Tap(graph, visit)(values)

    def rows(self) -> Iterator[tuple[str, str, _Ratio, _Ratio]]:
        labels = names.layer_names(self.graph.graph, self.layers)
        for label, chain in zip(labels, self.layers, strict=True):
            ops = "+".join(packet(node).__name__ for node in chain)
            yield label, ops, self.alone[chain[-1]], self.cumulative[chain[-1]]


def compare_calls(
    model: torch.nn.Module, quantized: torch.nn.Module, data: Iterable[Call]
) -> Comparison:
    """`compare` for a model that is in eval mode already. Each part gets the float inputs."""
    parts, meters = parts_of(quantized), dict[GraphModule, _Meter]()

    def measure(path: str, module: torch.nn.Module, call: Call) -> None:
        if path in parts:
            part = parts[path]._qops
            if (found := part.extend(call) and part.find(call)) is False:
                return
            graph, inputs, stack = found[0].module, found[1], part.stack  # type: ignore[index]
        elif not path and isinstance(quantized, GraphModule):
            graph, stack = quantized, [("", "")]
            inputs = torch.fx._pytree.tree_flatten_spec(call, quantized._in_spec)
        else:
            return
        dtype = precision(module)
        if graph not in meters:
            meters[graph] = _Meter(in_float32(unwatched(module), call, dtype)[0], graph, stack)
        meters[graph].add(in_float32(meters[graph].model, call, dtype)[1], inputs)

    model, subject = duplicate(model), duplicate(quantized)
    signal = noise = 0.0
    for call in data:
        with torch.no_grad(), watched(model, measure):
            expected = rehearsal.run(model, call)
        pairs = closeness.paired([expected], [rehearsal.run(subject, call)])
        for a, b in (pair for each in pairs.values() for pair in each):
            if a.is_floating_point() and a.shape == b.shape:
                energy, error = closeness.energies(a, b).reshape(2, -1).sum(1).tolist()
                signal, noise = signal + energy, noise + error
    if not meters:
        raise ValueError(f"float_model lacks quantized_model's layer {min(parts)!r}")

    # A layer that runs on several branches is one row.
    merged: dict[tuple[str, str], tuple[_Ratio, _Ratio]] = {}
    for label, ops, *ratios in (row for meter in meters.values() for row in meter.rows()):
        totals = merged.setdefault((label, ops), (_Ratio(), _Ratio()))
        for total, ratio in zip(totals, ratios, strict=True):
            total.signal, total.noise = total.signal + ratio.signal, total.noise + ratio.noise
    rows = [Layer(*key, a.decibels(), b.decibels()) for key, (a, b) in merged.items()]
    return Comparison(rows, closeness.decibels(signal, noise))


def compare(
    float_model: torch.nn.Module, quantized_model: torch.nn.Module, inputs: Any
) -> Comparison:
    """Measures each int8 layer of `quantized_model` against `float_model` in eval mode.

    `inputs` is one batch or an iterable of batches, in the forms that `quantize` takes.
    """
    graphs = []
    if isinstance(quantized_model, torch.nn.Module):
        quantized_model = unwrapped(quantized_model)
        graphs = [part._qops.first.module.graph for part in parts_of(quantized_model).values()]
    if isinstance(quantized_model, GraphModule):
        graphs.append(quantized_model.graph)
    if not any(map(int8_layers, graphs)):
        raise ValueError("quantized_model must be a q/dq module with int8 layers")
    model = eval_copy(float_model)
    data = calls(model, batches(model, inputs, "inputs"), "inputs")
    return compare_calls(model, quantized_model, data)
