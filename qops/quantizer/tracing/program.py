"""A trace with its recipe applied and fused: what a plain call runs."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from qops.ops.prepared import pack_filters, sum_codes
from qops.quantizer.graph.marks import copy_graph
from qops.quantizer.graph.weights import constants, evaluate
from qops.quantizer.tracing import conditions


def _fold_weights(graph: Graph, given: dict[str, Any]) -> dict[str, Tensor]:
    """Has `graph` read the packed weights and the sums that the GPU's products need, by name."""
    made = {}
    if nodes := [node for node in graph.nodes if node.target in (pack_filters, sum_codes)]:
        for node in sorted(constants(graph).intersection(nodes)):
            made[name := f"qops_folded_{node.name}"] = evaluate(node, given.__getitem__)
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.create_node("get_attr", name))
        graph.eliminate_dead_code()
    return made


@dataclass(frozen=True, eq=False)
class Program:
    """It holds no weight, and follows from a q/dq graph alone, so a file keeps it as a cache.

    Attributes:
        graph: Of qops's ops and of those that stay in float. It reads the q/dq graph's tensors.
        blobs: The native programs that it also reads, by their names.
        conditions: What its kernels need of the sizes, beyond what the trace does.
    """

    graph: Graph
    blobs: dict[str, Tensor]
    conditions: list[str]

    def __deepcopy__(self, memo: Any) -> "Program":
        return self

    def bind(self, given: dict[str, Any]) -> tuple[Callable[..., bool], Callable[..., Any]]:
        """A test of flat inputs, and a function from those to flat results."""
        graph, held = copy_graph(self.graph), SimpleNamespace()
        given = given | self.blobs
        given |= _fold_weights(graph, given)
        # Plain attributes, since a module takes microseconds to find each of its own.
        for index, node in enumerate(graph.find_nodes(op="get_attr")):
            value = given[node.target]
            node.target = f"held_{index}"
            setattr(held, node.target, value)
        module = GraphModule(nn.Module(), Graph())
        module.graph = graph
        inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        return conditions.compiled(inputs, self.conditions), type(module).forward.__get__(held)
