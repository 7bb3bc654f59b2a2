"""Finds which nodes write to which tensors, by the memory that their example values share."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from qops.graphs.nodes import argument, aten, op_name, schema_of, value


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def storages(node: Node) -> set[int]:
    """The ids of the storages behind the example value of `node`."""
    tensors = (t for t in tree_leaves(value(node)) if isinstance(t, torch.Tensor))
    return {storage_id(t) for t in tensors if t.layout == torch.strided}


def written(node: Node) -> list[Node]:
    """The arguments that `node` changes in place, as its op's schema declares them."""
    if not isinstance(node.target, OpOverload):
        return []
    given = [argument(node, i) for i, each in enumerate(schema_of(node).arguments) if each.is_write]
    return [leaf for leaf in tree_leaves(given) if isinstance(leaf, Node)]


def reshapes_in_place(node: Node) -> bool:
    """Whether `node` changes its input's shape or strides in place, as `t_()` does."""
    name = op_name(node) if node.op in ("call_function", "call_method") else ""
    packet = getattr(aten, name, None) if name.endswith("_") and name[0] != "_" else None
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()
    )


def out_of_place(target: Any) -> Any:
    """The functional form of an in-place ATen overload, or else `target` itself."""
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return target
    name, overload = target.__name__.split(".")
    if not name.endswith("_") or name.endswith("__"):
        return target
    return getattr(getattr(aten, name[:-1], None), overload, target)


class Writes:
    """An index of a graph's in-place writes.

    It is built once, and stays valid while the graph is rewritten, since rewrites add no writes.
    """

    def __init__(self, graph: Graph) -> None:
        self._holders: dict[int, list[Node]] = defaultdict(list)
        self._readers: dict[int, list[Node]] = defaultdict(list)
        self._written: dict[Node, set[int]] = {}
        self._reshaped: set[int] = set()
        for node in graph.nodes:
            for storage in (own := storages(node)):
                self._holders[storage].append(node)
            for storage in {s for source in node.all_input_nodes for s in storages(source)}:
                self._readers[storage].append(node)
            if reshapes_in_place(node):
                self._reshaped |= own

    def written_inputs(self, node: Node) -> list[Node]:
        """The inputs that `node` mutates. Override this for graphs that hold more than ATen ops."""
        return written(node)

    def _writes_to(self, node: Node, storage: int) -> bool:
        if node not in self._written:
            self._written[node] = {s for each in self.written_inputs(node) for s in storages(each)}
        return storage in self._written[node]

    def writers(self, node: Node, after: Node, before: Node | None = None) -> Iterable[Node]:
        """The nodes between `after` and `before` that write to the memory of `node`."""
        for storage in storages(node):
            for reader in self._readers[storage]:
                between = after < reader and (before is None or reader < before)
                if between and not reader._erased and self._writes_to(reader, storage):
                    yield reader

    def is_written(self, node: Node, after: Node | None = None) -> bool:
        """Whether the memory of `node` is written later than `after`, which defaults to `node`."""
        return any(self.writers(node, after or node))

    def is_reshaped(self, node: Node) -> bool:
        """Whether an in-place view op, such as `t_()`, may have changed the example of `node`."""
        return bool(storages(node) & self._reshaped)

    def overwritten_groups(self) -> list[list[Node]]:
        """For each storage that some op writes to, the nodes that alias it, in graph order."""
        return [
            group
            for storage, group in self._holders.items()
            if any(self._writes_to(reader, storage) for reader in self._readers[storage])
        ]


def overwritten(graph: Graph) -> set[Node]:
    """The nodes that alias a storage which some op of `graph` writes to."""
    return {node for group in Writes(graph).overwritten_groups() for node in group}
