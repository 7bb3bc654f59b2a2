"""Computes symbolic sizes from a graph's inputs, so that no size depends on a region's results.

A program's call takes the sizes of its results as arguments, so they must be known before it runs.
"""

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.targets import aten
from qops.graphs.nodes import value, values

# The function for each kind of symbolic expression, by its class name in SymPy or PyTorch.
_FUNCTIONS: dict[str, Any] = {
    **{"Add": operator.add, "Mul": operator.mul, "Max": torch.sym_max, "Min": torch.sym_min},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **{"ToFloat": torch.sym_float, "TruncToInt": math.trunc, "Pow": operator.pow},
    **{"FloorToInt": math.floor, "CeilToInt": math.ceil},
}


class Sizes:
    """Builds the nodes that compute symbolic sizes, at the start of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: dict[Any, Any] = {}
        self._last: Node | None = None
        # Maps each symbol to (input, dim, step, offset), where that size of the input is `step *
        # symbol + offset`. `dim` is None if the input is itself the size.
        self._roots: dict[Any, tuple[Node, int | None, int, int]] = {}
        for node in graph.find_nodes(op="placeholder"):
            held = value(node)
            sizes = enumerate(held.shape) if isinstance(held, torch.Tensor) else [(None, held)]
            for dim, size in sizes:
                if isinstance(size, torch.SymInt):
                    offset, term = size.node.expr.as_coeff_Add()
                    step, symbol = term.as_coeff_Mul()
                    self._roots.setdefault(symbol, (node, dim, int(step), int(offset)))

    def knows(self, held: Any) -> bool:
        """Whether every size and stride in `held` can be computed from the graph's inputs."""
        leaves = internals.tree_leaves(held)
        sizes = [
            n for t in leaves for n in ((*t.shape, *t.stride()) if torch.is_tensor(t) else [t])
        ]
        return all(self._knows(n.node.expr) for n in sizes if isinstance(n, torch.SymInt))

    def _knows(self, term: Any) -> bool:
        if term in self._roots or term.is_Integer or term.is_Float:
            return True
        return type(term).__name__ in _FUNCTIONS and all(map(self._knows, term.args))

    def node(self, size: int | torch.SymInt) -> Any:
        """The size as a constant, or as a node near the start of the graph."""
        return size if isinstance(size, int) else self._node(size.node.expr)

    def _call(self, function: Any, *args: Any) -> Node:
        anchor = self._last or self._graph.find_nodes(op="placeholder")[-1]
        with self._graph.inserting_after(anchor):
            self._last = self._graph.call_function(function, args)
        self._last.meta["val"] = function(*values(args))
        return self._last

    def _node(self, term: Any) -> Any:
        if term.is_Integer or term.is_Float:
            return int(term) if term.is_Integer else float(term)
        if term in self._nodes:
            return self._nodes[term]
        if term in self._roots:
            node, dim, step, offset = self._roots[term]
            node = node if dim is None else self._call(aten.sym_size.int, node, dim)
            node = self._call(operator.sub, node, offset) if offset else node
            node = self._call(operator.floordiv, node, step) if step != 1 else node
        else:
            call = functools.partial(self._call, _FUNCTIONS[type(term).__name__])
            operands = [self._node(each) for each in term.args]
            node = functools.reduce(call, operands) if len(operands) > 1 else call(*operands)
        return self._nodes.setdefault(term, node)

    def read_from_inputs(self) -> None:
        """Recomputes the `sym_size` nodes of intermediate tensors from the graph's inputs."""
        for node in self._graph.find_nodes(op="call_function", target=aten.sym_size.int):
            is_output = any(user.op == "output" for user in node.users)
            is_late = node.all_input_nodes[0].op != "placeholder" and not is_output
            if (
                is_late
                and self.knows(value(node))
                and isinstance(size := self.node(value(node)), Node)
            ):
                node.replace_all_uses_with(size)
                self._graph.erase_node(node)
