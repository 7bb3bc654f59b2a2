"""Finds the layers where a quantized model loses accuracy."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from qops import routes
from qops.graphs.nodes import packet, readers
from qops.quantizer import closeness
from qops.quantizer.calibration.batches import batches, visits
from qops.quantizer.copies import (
    cloned,
    duplicate,
    eval_copy,
    store_computed_weights,
    unseen,
    unwrapped,
)
from qops.quantizer.evaluation.layers import int8_layers, named_layers, traced_calls
from qops.quantizer.floats import true_floats
from qops.quantizer.graph import ops
from qops.quantizer.graph.marks import GAINS, LOW_BYTE, STANDS_FOR, adds_gains
from qops.quantizer.graph.running import run_graph
from qops.quantizer.internals import pytree
from qops.quantizer.process import TRACING
from qops.quantizer.runtime.accelerator import Accelerator
from qops.quantizer.runtime.part import parts_of
from qops.quantizer.watching import Visit


@dataclass(frozen=True)
class Layer:
    """One row of a `Comparison`: an int8 layer, with the ops that are fused after it.

    Attributes:
        name: The layer's name. Pass it to `quantize` in `skip=` to keep the layer in float.
        ops: The ops that the layer is made of, such as "conv2d+relu".
        sqnr: The SQNR of its output in dB when it gets the float model's inputs, which measures the
            layer's own error.
        cumulative: The SQNR of its output in dB inside the quantized model, which includes the
            errors of all earlier layers.
        bits: The width of its input, 8 or 16.
    """

    name: str
    ops: str
    sqnr: float
    cumulative: float
    bits: int = 8


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Print it for a table with one row per layer.

    All figures are signal-to-quantization-noise ratios (SQNR) in dB, so higher is better.

    Attributes:
        layers: The int8 layers, in the order they run.
        sqnr: The SQNR of the whole model, over all of its float outputs.
    """

    layers: list[Layer]
    sqnr: float

    @property
    def worst(self) -> Layer:
        """The layer that adds the most error by itself: the one with the lowest `sqnr`."""
        return min(self.layers, key=lambda layer: layer.sqnr)

    def __repr__(self) -> str:
        worst = self.worst
        rows = [("layer", "ops", "alone", "cumulative", "")]
        for layer in self.layers:
            figures = f"{layer.sqnr:.1f} dB", f"{layer.cumulative:.1f} dB"
            ops = layer.ops if layer.bits == 8 else f"{layer.ops} ({layer.bits} bits)"
            rows.append((layer.name, ops, *figures, "<- worst" if layer is worst else ""))
        rows.append(("(output)", "", "", f"{self.sqnr:.1f} dB", ""))
        a, b = (max(len(row[i]) for row in rows) for i in range(2))
        return "\n".join(
            f"{name:<{a}}  {ops:<{b}}  {alone:>8}  {cumulative:>10}  {mark}".rstrip()
            for name, ops, alone, cumulative, mark in rows
        )

    def save_chart(self, path: str | os.PathLike[str]) -> None:
        """Saves a bar chart of the layers' SQNRs. Needs matplotlib.

        Args:
            path: The file to write. Its extension, such as ".png" or ".svg", picks the format.
        """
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
    leaves = pytree.tree_leaves(value)
    return [t for t in leaves if torch.is_tensor(t) and t.is_floating_point()]


def _gains(node: Node, like: Any) -> Any:
    """What the channels of `node` have been multiplied by."""
    return node.meta[GAINS].tensor(like.device) if GAINS in node.meta else 1


def _rounded(node: Node, value: Any) -> Any:
    """`value` after any quantization that follows `node`, and with any gains divided out."""
    if not (torch.is_tensor(value) and value.is_floating_point()):
        return value
    users, value = readers(node), value / _gains(node, value)
    users = readers(users[0]) if len(users) == 1 and adds_gains(users[0]) else users
    if len(users) != 1 or users[0].target is not ops.QUANTIZE_OPS[0].default:
        return value
    gains, given = _gains(users[0], value), users[0].args[1:]
    return ops.DEQUANTIZE_OPS[0](ops.QUANTIZE_OPS[0](value * gains, *given), *given) / gains


# For each layer's name, ops and bits: its own error, and its cumulative error.
Ratios = dict[tuple[str, str, int], tuple[_Ratio, _Ratio]]


def _measure(module: nn.Module, accelerator: Accelerator, inputs: list[Any], rows: Ratios) -> None:
    """Adds one call of a part to `rows`, by running its float trace and its q/dq graph.

    The q/dq graph runs twice. The first run gives the cumulative errors. The second overwrites each
    layer's result with the float one, which leaves the next layer only its own error.
    """
    trace, truth, ends = accelerator.trace, dict[str, Any](), dict[Node, Any]()
    for name, chain in named_layers(accelerator.module.graph).items():
        own = [packet(node).__name__ for node in chain if LOW_BYTE not in node.meta]
        row = rows[name, "+".join(own), 8 if len(own) == len(chain) else 16]
        ends[chain[-1]] = chain[-1].meta.get(STANDS_FOR, chain[-1].name), *row
    wanted = {name for name, *_ in ends.values()}

    def fetch(name: str) -> Any:
        if name in trace.constants:
            return trace.constant(name, accelerator.device)
        try:
            value = attrgetter(name)(module)
        except AttributeError:
            if not trace.is_rigid:
                raise ValueError(f"float_model lacks quantized_model's tensor {name!r}") from None
            value = attrgetter(name)(accelerator.owner)
        return value.float() if value.is_floating_point() else value

    def record(node: Node, value: Any) -> Any:
        if node.name in wanted:
            truth[node.name] = cloned(value)
        return value

    def measure(node: Node, value: Any) -> Any:
        if node in ends:
            ends[node][2].add(truth[ends[node][0]], _rounded(node, value))
        return value

    def measure_and_correct(node: Node, value: Any) -> Any:
        if node in ends:
            ends[node][1].add(exact := truth[ends[node][0]], _rounded(node, value))
            for part, true in zip(_floats(value), _floats(exact), strict=True):
                part.copy_(true * _gains(node, true))
        return value

    with unseen(module):
        run_graph(trace.graph, fetch, cloned(inputs), record)
    for visit in (measure, measure_and_correct):
        with unseen(accelerator.module):
            run_graph(accelerator.module.graph, accelerator.fetch, cloned(inputs), visit)


def compare_visits(model: nn.Module, quantized: nn.Module, data: Iterable[Visit]) -> Comparison:
    """`compare` for a model that is in eval mode already. Each part gets the float inputs."""
    # A layer that runs on several branches is one row.
    rows: Ratios = defaultdict(lambda: (_Ratio(), _Ratio()))
    model, subject = duplicate(model), duplicate(quantized)
    signal = noise = 0.0
    for visit in data:
        expected, calls = traced_calls(model, subject, visit)
        for module, accelerator, inputs in calls:
            _measure(module, accelerator, inputs, rows)
        with routes.unfused():
            more = closeness.float_energies([expected], [visit.run(subject)])
        signal, noise = signal + more[0], noise + more[1]
    if not rows:
        raise ValueError(f"float_model lacks quantized_model's layer {min(parts_of(quantized))!r}")
    layers = [
        Layer(name, kinds, alone.decibels(), cumulative.decibels(), bits)
        for (name, kinds, bits), (alone, cumulative) in rows.items()
    ]
    return Comparison(layers, closeness.decibels(signal, noise))


def compare(float_model: nn.Module, quantized_model: nn.Module, inputs: Any) -> Comparison:
    """Measures how much accuracy each int8 layer of a quantized model loses.

    Neither model is changed. The float model is run as a copy in eval mode.

    Args:
        float_model: The model that was given to `quantize`.
        quantized_model: The model that `quantize` or `load` returned.
        inputs: One batch or an iterable of batches, in the forms that `quantize` takes.

    Returns:
        A `Comparison` with the signal-to-quantization-noise ratio of each layer and of the output.

    Raises:
        ValueError: `quantized_model` has no int8 layers or does not match `float_model`, or
            `inputs` is empty.
    """
    is_module = isinstance(quantized_model, nn.Module)
    parts = parts_of(quantized_model := unwrapped(quantized_model)) if is_module else {}
    if not any(int8_layers(part.accelerators[0].module.graph) for part in parts.values()):
        raise ValueError("quantized_model must be a q/dq module with int8 layers")
    with TRACING, torch.inference_mode(False), torch.no_grad(), true_floats(quantized_model):
        store_computed_weights(model := eval_copy(float_model))
        data = visits(model, batches(model, inputs, "inputs"), "inputs")
        return compare_visits(model, quantized_model, data)
