"""Keeps a QAT checkpoint loadable when the rules that place observers change.

torchao numbers a model's observers in the order of its graph, so other rules would give a
checkpoint's ranges to the wrong values. A checkpoint therefore holds the plan that it was trained
with, and a model that loads it is prepared again by that plan.
"""

import copy
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from qops.quantizer import internals

KEY = "qops_training_plan"  # In the state dict: JSON as bytes. Checkpoints of version 1 lack it.
VERSION = 2
_OBSERVER = "activation_post_process_"


class Placement(NamedTuple):
    """The observers around one op, by the names of its graph's nodes.

    Attributes:
        axis: The weights' output-channel dimension, which has one scale per entry.
        output: "own", "shared" with the first input, or "" for no observer.
    """

    inputs: list[str]
    weights: list[str]
    axis: int
    output: str


Placements = dict[str, Placement]
Place = Callable[[Graph, Placements], None]


def placements_of(planned: Mapping[Node, Any]) -> Placements:
    return {
        node.name: Placement(
            [each.name for each in op.inputs],
            [each.name for each in op.weights],
            op.rule.axis,
            op.rule.output if op.output else "",
        )
        for node, op in planned.items()
    }


def _encoded(placements: Placements) -> Tensor:
    text = json.dumps({"version": VERSION, "placements": placements})
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _decoded(stored: Tensor) -> Placements:
    record = json.loads(stored.to("cpu", torch.uint8).numpy().tobytes())
    if record["version"] > VERSION:
        raise ValueError(f"it is from a newer qops (format {record['version']}): upgrade qops")
    return {name: Placement(*fields) for name, fields in record["placements"].items()}


class _Placer(Quantizer):
    """Annotates a graph that has been normalized already, by a given plan."""

    def __init__(self, place: Place, placements: Placements) -> None:
        super().__init__()
        self.place, self.placements = place, placements

    def annotate(self, model: GraphModule) -> GraphModule:
        self.place(model.graph, self.placements)
        return model

    def validate(self, model: GraphModule) -> None:
        """The plan has been checked against the graph."""


def _copy(graph: Graph) -> Graph:
    twin = copy.deepcopy(graph)
    for node, own in zip(twin.nodes, graph.nodes, strict=True):
        node.name = own.name  # A copy renames what would shadow a builtin, such as `input`.
    return twin


def _observers(module: GraphModule) -> dict[str, Any]:
    children = internals.children_of(module).items()
    return {name: child for name, child in children if name.startswith(_OBSERVER)}


class Checkpoints:
    """The state dict hooks of a prepared model, with what they need to prepare it again.

    Args:
        graph: The model's graph, before it is annotated.
        placements: The plan that the model is being prepared with.
        first_plan: Computes a graph's plan for checkpoints of version 1, which store none.
        place: Annotates a graph by a plan.
    """

    def __init__(
        self,
        graph: Graph,
        placements: Placements,
        first_plan: Callable[[Graph], Placements],
        place: Place,
    ) -> None:
        self.graph, self.placements = _copy(graph), placements
        self.first_plan, self.place = first_plan, place
        self.prepared = ""  # The text of the graph with its observers, to notice later edits.

    def __deepcopy__(self, memo: Any) -> "Checkpoints":
        return copy.copy(self)  # The graph is never changed, so copies of a model can share it.

    def follow(self, graph: Graph) -> None:
        """Registers the hooks on the new module that torchao is about to build from `graph`.

        torchao never passes that module to a quantizer. So we hook the graph's code generation,
        which runs while the module is built, when `graph.owning_module` is already the new one.
        """
        first_owner = graph.owning_module

        def attach(code: list[str]) -> list[str]:
            module: Any = graph.owning_module
            if module is not first_owner:
                graph.on_generate_code(lambda _: None)  # type: ignore[arg-type,return-value]
                self.prepared = str(graph)
                module.register_state_dict_post_hook(partial(Checkpoints._save, self))
                module.register_load_state_dict_pre_hook(partial(Checkpoints._load, self))
            return code

        graph.on_generate_code(lambda _: attach)

    def _save(self, module: GraphModule, state: dict[str, Any], prefix: str, _: Any) -> None:
        state[prefix + KEY] = _encoded(self.placements)

    def _load(self, module: GraphModule, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored, errors = state.pop(prefix + KEY, None), rest[-1]
        if not any(key.startswith(prefix + _OBSERVER) for key in state):
            return  # Float weights alone say nothing about observers.
        try:
            wanted = self.first_plan(_copy(self.graph)) if stored is None else _decoded(stored)
            if wanted != self.placements:
                self._prepare_again(module, wanted)
        except (ValueError, KeyError, TypeError) as error:
            errors.append(f"{prefix}{KEY}: {error}")

    def _prepare_again(self, module: GraphModule, wanted: Placements) -> None:
        """Replaces the module's observers and graph in place by those of the plan `wanted`.

        The parameters stay the same objects, so an existing optimizer keeps working.
        """
        graph = _copy(self.graph)
        named = {n for name, each in wanted.items() for n in (name, *each.inputs, *each.weights)}
        if unknown := named - {node.name for node in graph.nodes}:
            raise ValueError(f"it is of another model, which has the value {min(unknown)!r}")
        if str(module.graph) != self.prepared:
            raise ValueError("it has other observers, so load it straight after prepare_qat_pt2e")
        for node in graph.find_nodes(op="get_attr"):
            if not node.users:  # The prepared module may have dropped such a tensor.
                graph.erase_node(node)
        fresh = prepare_qat_pt2e(GraphModule(module, graph), _Placer(self.place, wanted))
        for name in _observers(module):
            delattr(module, name)
        for name, observer in _observers(fresh).items():
            module.add_module(name, observer)
        module.graph = fresh.graph
        self.placements, self.prepared = wanted, str(module.graph)
