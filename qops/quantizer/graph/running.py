"""Runs a graph one node at a time, for code that looks at its values or changes them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.fx import Graph, Interpreter, Node

# A callback that gets each node and its value, and returns the value to continue with.
Visit = Callable[[Node, Any], Any]


class _Run(Interpreter):
    def __init__(self, graph: Graph, fetch: Callable[[str], Any], visit: Visit | None) -> None:
        super().__init__(nn.Module(), graph=graph)
        self.fetch, self.visit, self.extra_traceback = fetch, visit, False

    def fetch_attr(self, target: str) -> Any:
        return self.fetch(target)

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        return self.visit(node, value) if self.visit else value


def run_graph(
    graph: Graph, fetch: Callable[[str], Any], inputs: Sequence[Any], visit: Visit | None = None
) -> Any:
    """The flat results for the flat `inputs`. `fetch` gives an attribute by its name."""
    return _Run(graph, fetch, visit).run(*inputs, enable_io_processing=False)
