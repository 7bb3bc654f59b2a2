"""Runs a quantized model with any of its layers in float, without quantizing it again."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from torch import nn
from torch.fx import GraphModule, Interpreter, Node

from qops.graphs.nodes import packet, readers
from qops.ops.work import Work
from qops.quantizer import names, rehearsal, rules
from qops.quantizer.accuracy import int8_layers
from qops.quantizer.copies import duplicate, unseen
from qops.quantizer.nodes import DEQUANTIZE_OPS, EXACT, QUANTIZE_OPS, adds_gains
from qops.quantizer.result.dropin import parts_of
from qops.quantizer.signature import Call


def _passes_on(node: Node) -> bool:
    return packet(node) in (*rules.VIEWS, *QUANTIZE_OPS, *DEQUANTIZE_OPS) or adds_gains(node)


def _owners(graph: Any) -> tuple[dict[Node, str], dict[Node, set[str | None]]]:
    """The layer of each op, and for each dequantize the layers that it rounds for."""
    layers = int8_layers(graph)
    labels = zip(names.layer_names(graph, layers), layers, strict=True)
    layer_of = {node: label for label, chain in labels for node in chain}
    owners: dict[Node, set[str | None]] = {}
    for node in filter(_passes_on, reversed(graph.nodes)):
        writer = node
        while _passes_on(writer):
            writer = writer.all_input_nodes[0]
        # What the caller reads is rounded because of the layer that writes it.
        owners[node] = set().union(
            *(owners.get(u) or {layer_of.get(u) or layer_of.get(writer)} for u in readers(node))
        )
    return layer_of, owners


class _Run(Interpreter):
    """A quantize passes its floats on, and each dequantize that is in use does the rounding."""

    def __init__(self, module: GraphModule, board: "Switchboard") -> None:
        super().__init__(module)
        self.board, self.extra_traceback = board, False
        self.layer_of, self.owners = _owners(module.graph)
        self.weights: dict[Node, Any] = {}

    def run_node(self, node: Node) -> Any:
        self.board.running = self.layer_of.get(node)
        if packet(node) in QUANTIZE_OPS:
            return self.env[node.all_input_nodes[0]]
        if packet(node) not in DEQUANTIZE_OPS:
            return super().run_node(node)
        is_off, source = self.owners[node] <= self.board.floats, node.all_input_nodes[0]
        if packet(source) in QUANTIZE_OPS:
            value, *given = self.fetch_args_kwargs_from_env(node)[0]
            return value if is_off else node.target(source.target(value, *given[:5]), *given)  # type: ignore[operator]
        if node not in self.weights:
            self.weights[node] = super().run_node(node)
        exact = next(iter(node.users)).meta.get(EXACT)
        fits = exact is not None and exact.shape == self.weights[node].shape
        return exact if is_off and fits else self.weights[node]


def _run(runner: _Run, owner: nn.Module, inputs: list[Any]) -> Any:
    return runner.run(*inputs)


class Switchboard:
    """Switches the calibrated traces of a copy of `quantized`, whose layers have `EXACT`.

    Attributes:
        work: The multiply-adds of each int8 layer in `call`.
        total: Those of the whole model.
    """

    def __init__(self, quantized: nn.Module, call: Call) -> None:
        self.model, self.floats = duplicate(quantized), set[str | None]()
        self.running: str | None = None
        layers: list[str] = []
        for each in parts_of(self.model).values():
            runner = _Run(each._qops.first.module, self)
            vars(each._qops.first)["run"] = partial(_run, runner)
            layers += runner.layer_of.values()
        for each in parts_of(quantized).values():
            for node in each._qops.first.module.graph.nodes:
                node.meta.pop(EXACT, None)
        counts = Counter[str | None]()
        with unseen(self.model), Work(lambda op, result, n: counts.update({self.running: n})):
            rehearsal.run(self.model, call)
        self.work, self.total = {name: counts[name] for name in layers}, counts.total()

    def with_floats(self, layers: Collection[str]) -> nn.Module:
        self.floats = set(layers)
        return self.model
