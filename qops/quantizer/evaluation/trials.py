"""Tries a quantized model with some of its layers in float, without calibrating again."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from qops.graphs.nodes import packet, readers
from qops.ops.work import Work
from qops.quantizer.copies import cloned, duplicate, sharing_weights, unseen
from qops.quantizer.evaluation.layers import named_layers, passes_on, traced_calls
from qops.quantizer.graph import ops
from qops.quantizer.graph.marks import ROUNDS, USES
from qops.quantizer.graph.running import run_graph
from qops.quantizer.model.assembly import install
from qops.quantizer.recipe import joined
from qops.quantizer.runtime.part import parts_of
from qops.quantizer.runtime.weight import layers_of
from qops.quantizer.watching import Visit


def _owners(graph: Graph, layer_of: dict[Node, str]) -> dict[str, set[str | None]]:
    """Maps each use, by its name in the recipe, to the layers for whose sake it is quantized."""
    served: dict[Node, set[str | None]] = {}
    for node in filter(passes_on, reversed(graph.nodes)):
        writer = node
        while passes_on(writer):
            writer = writer.all_input_nodes[0]
        # If a reader is not an int8 layer, the value is quantized for the layer that writes it.
        served[node] = set().union(
            *(served.get(u) or {layer_of.get(u) or layer_of.get(writer)} for u in readers(node))
        )
    owners = {name: {layer_of[node]} for node in layer_of for name in node.meta.get(USES, ())}
    for node in served:
        for values in readers(node) if packet(node) in ops.QUANTIZE_OPS else ():
            names = {name for user in values.users for name in user.meta.get(USES, ())}
            owners |= dict.fromkeys(names.intersection(node.meta.get(ROUNDS, ())), served[values])
    return owners  # type: ignore[return-value]


class Trials:
    """Builds variants of a quantized model in which chosen layers run in float.

    Attributes:
        work: The multiply-adds of each int8 layer in `visit`, by the layer's name.
        total: The multiply-adds of the whole model in `visit`.
    """

    def __init__(self, model: nn.Module, quantized: nn.Module, visit: Visit) -> None:
        self.model, self.layers, parts = model, layers_of(quantized), parts_of(quantized)
        self.setups = {path: part.current() for path, part in parts.items()}
        self.owners: dict[str, dict[str, set[str | None]]] = {}
        self.work: dict[str, int] = {}
        for path, part in parts.items():
            graph = part.accelerators[0].module.graph
            layer_of = {n: name for name, chain in named_layers(graph).items() for n in chain}
            self.owners[path] = _owners(graph, layer_of)
            self.work |= dict.fromkeys(layer_of.values(), 0)

        counts: list[int] = []
        with unseen(twin := duplicate(model)), Work(lambda op, result, n: counts.append(n)):
            visit.run(twin)
        self.total, done = sum(counts), Counter[Any]()
        for _, accelerator, inputs in traced_calls(twin, duplicate(quantized), visit)[1]:
            graph = accelerator.module.graph
            layer_of = {n: name for name, chain in named_layers(graph).items() for n in chain}

            def count(node: Node, value: Any, layer_of: dict[Node, str] = layer_of) -> Any:
                done[layer_of.get(node)] += sum(counts)
                counts.clear()
                return value

            counts.clear()
            with unseen(accelerator.module), Work(lambda op, result, n: counts.append(n)):
                run_graph(graph, accelerator.fetch, cloned(inputs), count)
        self.work = {name: done[name] for name in self.work}

    def with_floats(self, floats: Collection[str]) -> nn.Module:
        """The quantized model without the roundings that serve only the layers in `floats`."""
        setups, dropped = {}, set()
        for path, setup in self.setups.items():
            off = {name for name, owners in self.owners[path].items() if owners <= set(floats)}
            dropped |= {
                joined(path, use) for name in off if isinstance(use := setup.uses.get(name), str)
            }
            setups[path] = replace(
                setup, uses={k: v for k, v in setup.uses.items() if k not in off}
            )
        gone = {self.layers[name] for name in dropped}
        layers = {name: layer for name, layer in self.layers.items() if layer not in gone}
        return install(sharing_weights(self.model), layers, setups, None, fuses=False)
