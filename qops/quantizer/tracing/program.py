"""A trace after quantization and fusion, which a model runs when it is called without compile."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from qops.quantizer.graph.marks import copy_graph
from qops.quantizer.tracing import conditions
from qops.quantizer.tracing.filters import refresh_on_each_call


@dataclass(frozen=True, eq=False)
class Program:
    """A fused graph. It holds no weights and follows from a q/dq graph, so files can cache it.

    Attributes:
        graph: The qops ops and the ops that stay in float. It reads the q/dq graph's tensors.
        blobs: The serialized native programs that the graph also reads, by name.
        conditions: What the kernels require of the sizes, beyond the trace's own conditions.
    """

    graph: Graph
    blobs: dict[str, Tensor]
    conditions: list[str]

    def __deepcopy__(self, memo: Any) -> "Program":
        return self

    def bind(self, given: dict[str, Any]) -> tuple[Callable[..., bool], Callable[..., Any]]:
        """Binds the `given` tensors, and returns a test of the conditions and the graph's function.

        Both take flat inputs.
        """
        graph, held = copy_graph(self.graph), SimpleNamespace()
        given = given | self.blobs
        given |= refresh_on_each_call(graph, given)
        # Hold the tensors as plain attributes, since each lookup on a module takes microseconds.
        for index, node in enumerate(graph.find_nodes(op="get_attr")):
            value = given[node.target]
            node.target = f"held_{index}"
            setattr(held, node.target, value)
        module = GraphModule(nn.Module(), Graph())
        module.graph = graph
        inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        return conditions.compiled(inputs, self.conditions), type(module).forward.__get__(held)
