"""A trace after quantization and fusion, which a model runs when it is called without compile."""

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
    """Constant-folds the packed weights and weight sums that the GPU's kernels need.

    Returns the new tensors, by the attribute names under which `graph` now reads them.
    """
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
        given |= _fold_weights(graph, given)
        # Hold the tensors as plain attributes, since each lookup on a module takes microseconds.
        for index, node in enumerate(graph.find_nodes(op="get_attr")):
            value = given[node.target]
            node.target = f"held_{index}"
            setattr(held, node.target, value)
        module = GraphModule(nn.Module(), Graph())
        module.graph = graph
        inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        return conditions.compiled(inputs, self.conditions), type(module).forward.__get__(held)
