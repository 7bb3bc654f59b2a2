"""Channel equalization: finds the values whose channels can be scaled before quantization.

With one scale for a whole tensor, channels with a small range get few codes. A per-channel gain
stretches them, and the layers that read the value divide their weights by it, so q and dq stay per
tensor and the result stays the same. A value gets gains only if `conversion.gains` can apply them
without an extra pass over the tensor.
"""

from collections.abc import Container
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from qops.graphs.nodes import packet, readers
from qops.quantizer.conversion.channels import ANYWHERE, carried
from qops.quantizer.graph import ops
from qops.quantizer.graph.marks import CHANGING, is_mark, stored_shape
from qops.quantizer.graph.ops import SCALABLE, TRAILING

aten = torch.ops.aten

_EPILOGUE = (aten.add, aten.mul, aten.permute)


@dataclass(eq=False)
class Group:
    """Values that must all have the same gains.

    Attributes:
        values: For each value, how many dimensions follow its channel axis.
        is_blocked: Whether the group can have no gains, as when a reader cannot undo them.
    """

    values: dict[Node, int] = field(default_factory=dict)
    is_blocked: bool = False

    @property
    def marks(self) -> list[Node]:
        return list(filter(is_mark, self.values))


def _inner(step: Node) -> Node | None:
    """The unquantized operand of an epilogue op, or None if `step` is no such op."""
    found = [each for each in step.all_input_nodes[:2] if not is_mark(each)]
    return found[0] if found and packet(step) in _EPILOGUE else None


def _head(value: Node) -> Node | None:
    """The layer or norm whose kernel computes `value`, if no step is quantized or read twice."""
    while not is_mark(value) and len(readers(value)) == 1:
        if packet(value) in (*ops.LAYERS, *ops.NORMS):
            return value
        if (inner := _inner(value)) is None:
            break
        value = inner
    return None


def _is_rounded(layer: Node) -> bool:
    """Whether the result of `layer` reaches a mark, through only ops that preserve gains."""
    node = layer
    while len(users := readers(node)) == 1 and packet(users[0]) in (*_EPILOGUE, *ANYWHERE):
        node = users[0]
    return len(users) == 1 and is_mark(users[0])


def _trailing_of(value: Node) -> int | None:
    """How many dimensions follow the channel axis of a norm, a layer or an op of its epilogue."""
    if packet(value) in ops.NORMS:
        return 0 if packet(value) in ops.ROW_NORMS else len(stored_shape(value)) - 2
    if (inner := _inner(value)) is None:
        return TRAILING.get(packet(value))
    trailing = _trailing_of(inner)
    is_moved = trailing is not None and packet(value) is aten.permute
    return carried(value, inner, trailing or 0) if is_moved else trailing


def _residual(node: Node) -> Node | None:
    """The quantized residual that `node` adds to a layer's result, if it is such an add.

    The layer's kernel can rescale each channel of the residual, so the two need not share gains.
    """
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    own, added = sorted(node.all_input_nodes, key=is_mark)
    head = _head(own)
    is_product = head is not None and packet(head) in TRAILING and packet(own) is not aten.add
    return (
        added
        if is_product and is_mark(added) and stored_shape(added) == stored_shape(own)
        else None
    )


class _Finder:
    """Grows and merges groups while `find_groups` walks a graph in order."""

    def __init__(self, layers: Container[Node], writers: Container[Node]) -> None:
        self.layers, self.writers = layers, writers
        self.groups: dict[Node, Group] = {}

    def enters(self, mark: Node) -> int | None:
        """If gains can be applied at `mark` with no extra pass, its `trailing`. Otherwise None."""
        if not is_mark(mark):
            return None
        source = mark.all_input_nodes[0]
        if packet(source) in ops.NORMS:
            return _trailing_of(source)
        if packet(source) in SCALABLE and _head(source.all_input_nodes[0]):
            return _trailing_of(source.all_input_nodes[0])
        if source in self.writers or source.op != "call_function":
            return None
        layers = [user for user in readers(mark) if user in self.layers and user.args[0] is mark]
        return TRAILING[packet(layers[0])] if layers else None

    def start(self, node: Node, trailing: int) -> None:
        shape = stored_shape(node)
        channels = len(shape) > trailing >= 0 and shape[-1 - trailing]
        self.groups[node] = Group({node: trailing}, is_blocked=(channels or 0) < 2)

    def merge(self, group: Group, other: Group) -> None:
        if other is not group:
            group.values |= other.values
            group.is_blocked |= other.is_blocked
            self.groups.update(dict.fromkeys(other.values, group))

    def require_axis(self, value: Node, trailing: int | None) -> None:
        """Blocks the group of `value` unless its gains lie along the axis that `trailing` gives."""
        if group := self.groups.get(value):
            group.is_blocked |= group.values[value] != trailing

    def read(self, node: Node) -> None:
        """Takes `node` into the group that it reads, or else blocks that group."""
        sources = [x for x in node.all_input_nodes if x in self.groups and node in readers(x)]
        if added := _residual(node):
            own = next(each for each in node.all_input_nodes if each is not added)
            self.require_axis(added, _trailing_of(own))
            sources = [x for x in sources if x is not added]
        if not sources:
            return
        x, group = sources[0], self.groups[sources[0]]
        if packet(node) in ops.NORMS and sources == [node.args[0]] and is_mark(x):
            return self.require_axis(x, _trailing_of(node))
        if node in self.layers and sources == [node.args[0]]:
            return self.require_axis(x, TRAILING[packet(node)])
        found = {
            None if self.groups[x].is_blocked else carried(node, x, self.groups[x].values[x])
            for x in sources
        }
        trailing, needed = found.pop(), 2 if packet(node) is aten.add and not added else 1
        if trailing is None or found or len(sources) != needed:
            for x in sources:
                self.groups[x].is_blocked = True
            return
        self.merge(group, self.groups[sources[-1]])
        group.values[node], self.groups[node] = trailing, group


def find_groups(graph: Graph, layers: Container[Node], writers: Container[Node]) -> list[Group]:
    """The groups of values that can get gains, in a graph that is folded and marked.

    Args:
        layers: The convolutions and linear layers that have int8 weights of their own.
        writers: The ops whose kernels write codes.
    """
    finder = _Finder(layers, writers)
    for node in graph.nodes:
        finder.read(node)
        if node in layers and _is_rounded(node):
            finder.start(node, TRAILING[packet(node)])
        elif node not in finder.groups and (trailing := finder.enters(node)) is not None:
            finder.start(node, trailing)
    groups = [g for g in dict.fromkeys(finder.groups.values()) if g.marks and not g.is_blocked]
    return [g for g in groups if not any(CHANGING in node.meta for node in g.values)]
