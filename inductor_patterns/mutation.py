"""Finds which nodes write to which tensors. The matcher's own barrier misses most spellings."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.internals import FakeTensor, OpOverload
from inductor_patterns.nodes import arguments, has_format, insert, op_name, value
from inductor_patterns.respell import out_of_place, trace
from inductor_patterns.targets import aten
from qops.ops.layout import format_of


def storages(node: Node) -> set[int]:
    leaves = internals.tree_leaves(value(node))
    dense = (t for t in leaves if isinstance(t, FakeTensor) and t.layout == torch.strided)
    return {internals.storage_id(tensor) for tensor in dense}


def _written_by_schema(node: Node) -> list[Node]:
    assert isinstance(node.target, OpOverload)
    declared = zip(internals.schema_of(node.target).arguments, arguments(node), strict=True)
    written = [given for each, given in declared if each.alias_info and each.alias_info.is_write]
    return [leaf for leaf in internals.tree_leaves(written) if isinstance(leaf, Node)]


def _written_inputs(node: Node) -> list[Node]:
    if isinstance(node.target, OpOverload):
        return _written_by_schema(node)
    if node.op == "output" or op_name(node) in ("getitem", "getattr", "size", "item"):
        return []
    traced = trace(node)
    if traced is None or not all(_is_transparent(step) for step in traced.nodes):
        return node.all_input_nodes
    calls = (step for step in traced.nodes if isinstance(step.target, OpOverload))
    targets = {s for call in calls for t in _written_by_schema(call) for s in storages(t)}
    return [each for each in node.all_input_nodes if storages(each) & targets]


def _is_transparent(node: Node) -> bool:
    if node.op != "call_function" or isinstance(node.target, OpOverload):
        return True
    return node.target.__module__ in ("_operator", "math", "torch")


def reshapes_in_place(node: Node) -> bool:
    name = op_name(node) if node.op in ("call_function", "call_method") else ""
    packet = getattr(aten, name, None) if name.endswith("_") and name[0] != "_" else None
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()
    )


class Writes:
    """The writes of the graph as it was first given. Rewrites add none."""

    def __init__(self, graph: Graph) -> None:
        self._holders: dict[int, list[Node]] = defaultdict(list)
        self._readers: dict[int, list[Node]] = defaultdict(list)
        self._written: dict[Node, set[int]] = {}
        self._reshaped: set[int] = set()
        self._switches_grad = False
        for node in graph.nodes:
            self._switches_grad |= node.target is internals.SET_GRAD_ENABLED
            for storage in storages(node):
                self._holders[storage].append(node)
            for storage in {s for source in node.all_input_nodes for s in storages(source)}:
                self._readers[storage].append(node)
            if reshapes_in_place(node):
                self._reshaped |= storages(node)

    def writers(self, node: Node, after: Node, before: Node | None = None) -> Iterable[Node]:
        """The nodes between `after` and `before` that write to the memory of `node`."""
        for storage in storages(node):
            for reader in self._readers[storage]:
                between = after < reader and (before is None or reader < before)
                if between and not internals.is_erased(reader):
                    if reader not in self._written:
                        inputs = _written_inputs(reader)
                        self._written[reader] = {s for each in inputs for s in storages(each)}
                    if storage in self._written[reader]:
                        yield reader

    def is_written(self, node: Node, after: Node | None = None) -> bool:
        return any(self.writers(node, after or node))

    def is_reshaped(self, node: Node) -> bool:
        """Whether a call such as `t_()` leaves the example value of `node` in doubt."""
        return bool(storages(node) & self._reshaped)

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
            # A new tensor that fits both formats passes for contiguous, and its readers follow.
            form = {"memory_format": torch.channels_last}
            result = insert(node, aten.clone.default, result, result=value(node), **form)
            self._holders[storage].append(result)
        node.replace_all_uses_with(result)
        for each in same:
            each.replace_all_uses_with(result, lambda user: user > node)
        node.graph.erase_node(node)
