"""Finds in-place writes by Python functions, and removes in-place ops that no alias can observe.

Inductor's pattern matcher has its own guard against mutation, but it misses most ways to write one.
"""

import torch
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.editing import insert
from inductor_patterns.internals import OpOverload
from inductor_patterns.respell import trace
from inductor_patterns.targets import aten
from qops.graphs import mutation
from qops.graphs.mutation import out_of_place, storages, written
from qops.graphs.nodes import has_format, op_name, value
from qops.ops.layout import format_of


def _written_inputs(node: Node) -> list[Node]:
    """The inputs that `node` may write to: all of them, if the call cannot be traced."""
    if isinstance(node.target, OpOverload):
        return written(node)
    if node.op == "output" or op_name(node) in ("getitem", "getattr", "size", "item"):
        return []
    traced = trace(node)
    if traced is None or not all(_is_transparent(step) for step in traced.nodes):
        return node.all_input_nodes
    calls = (step for step in traced.nodes if isinstance(step.target, OpOverload))
    targets = {s for call in calls for t in written(call) for s in storages(t)}
    return [each for each in node.all_input_nodes if storages(each) & targets]


def _is_transparent(node: Node) -> bool:
    """Whether a traced node hides no write: it has a schema, or is a known pure function."""
    if node.op != "call_function" or isinstance(node.target, OpOverload):
        return True
    return node.target.__module__ in ("_operator", "math", "torch")


class Writes(mutation.Writes):
    """The writes of a graph from Dynamo, whose nodes may call any Python function."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._switches_grad = any(n.target is internals.SET_GRAD_ENABLED for n in graph.nodes)

    def written_inputs(self, node: Node) -> list[Node]:
        return _written_inputs(node)

    def make_out_of_place(self, node: Node) -> None:
        """Turns `y.relu_()` into `y = y.relu()` if nothing else can see the old memory."""
        functional = out_of_place(node.target)
        if functional is node.target or self.is_reshaped(node):
            return
        target = node.args[0]
        assert isinstance(target, Node)
        held = value(target)
        tensors = [t for t in map(value, node.all_input_nodes) if isinstance(t, torch.Tensor)]
        is_one_float_type = held.is_floating_point() and all(t.dtype == held.dtype for t in tensors)
        if not is_one_float_type or not internals.is_dense(held):
            return
        if held.requires_grad and self._switches_grad:
            return
        (storage,) = storages(target)
        earlier = [n for n in self._holders[storage] if n < node and not internals.is_erased(n)]
        same = [each for each in earlier if value(each) is held]
        if any(each.op in ("placeholder", "get_attr") for each in earlier) or any(
            user > node for each in earlier if each not in same for user in each.users
        ):
            return
        result = insert(node, functional, *node.args, result=value(node), **node.kwargs)
        self._holders[storage].append(result)
        if format_of(held) == torch.channels_last and has_format(held, torch.contiguous_format):
            # A new tensor whose strides fit both formats counts as contiguous, and its readers
            # would then write contiguous results. The clone keeps it channels-last.
            form = {"memory_format": torch.channels_last}
            result = insert(node, aten.clone.default, result, result=value(node), **form)
            self._holders[storage].append(result)
        node.replace_all_uses_with(result)
        for each in same:
            each.replace_all_uses_with(result, lambda user: user > node)
        node.graph.erase_node(node)
