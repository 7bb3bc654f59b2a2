"""Finds the values that have gains (per-channel equalization factors) in format 2.

It works on a graph that holds torchao's observers.
"""

from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from qops.graphs.nodes import argument, packet, readers, tensor_of
from qops.quantizer.legacy.planner import rules
from qops.quantizer.legacy.planner.normalize import overwritten

aten = torch.ops.aten

# How many dimensions follow the channels, in what each layer reads and writes.
TRAILING = {aten.linear: 0, aten.conv1d: 1, aten.conv2d: 2, aten.conv3d: 3}
# A kernel can multiply the result of these by a factor for each channel.
_SCALABLE = (aten.hardtanh, aten.relu6, aten.hardswish, aten.silu, aten.gelu)
# With a positive gain for each channel before these, the result has the same gains.
_ANYWHERE = (aten.relu, aten.leaky_relu, aten.prelu, aten.contiguous, aten.clone)
_EPILOGUE = (aten.add, aten.mul, aten.permute)
_OVER_PIXELS = (
    *(aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d),
    *(*rules.NEAREST, *rules.BILINEAR),
)


def is_observer(node: object) -> bool:
    return isinstance(node, Node) and node.op == "call_module"


@dataclass(eq=False)
class Group:
    """Values of a prepared graph that must all have the same gains.

    Attributes:
        values: Each with the number of dimensions that follow its channels.
        writers: The layers whose weights and bias take the gains.
        readers: The layers whose weights take the gains out again.
    """

    channels: int
    values: dict[Node, int] = field(default_factory=dict)
    writers: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    is_blocked: bool = False

    @property
    def observers(self) -> list[Node]:
        return list(filter(is_observer, self.values))


# A user, and a value that it reads through a multiplication by the ratio of their gains.
Bridge = tuple[Node, Node]


def _shape(node: Node) -> list[int | None]:
    """None stands for a size that is free."""
    found = tensor_of(node.all_input_nodes[0] if is_observer(node) else node)
    return [] if found is None else [n if isinstance(n, int) else None for n in found.shape]


def weight_of(layer: Node) -> Node | None:
    """The attribute that is the int8 weight of `layer`, and of nothing else."""
    if packet(layer) not in TRAILING or not is_observer(observer := argument(layer, 1)):
        return None
    if not set(layer.args[:3]).issuperset(layer.all_input_nodes):  # Its padding is computed, say.
        return None
    weight = observer.all_input_nodes[0]
    is_private = weight.op == "get_attr" and len(weight.users) == len(observer.users) == 1
    is_unique = len(layer.graph.find_nodes(op="get_attr", target=weight.target)) == 1
    return weight if is_private and is_unique and len(_shape(weight)) > 1 else None


def _moved(node: Node, before: list[int | None], trailing: int) -> int | None:
    """`_carried`, for an op that only rearranges or picks its input's values."""
    op, after, rank = packet(node), _shape(node), len(before)
    channel = rank - 1 - trailing
    if op is aten.permute:
        return rank - 1 - [dim % rank for dim in argument(node, 1)].index(channel)
    if op is aten.transpose:
        first, second = (argument(node, i) % rank for i in (1, 2))
        return rank - 1 - {first: second, second: first}.get(channel, channel)
    if op is aten.pad and not argument(node, 3):
        return None if any(argument(node, 1)[2 * trailing :][:2]) else trailing
    if op is aten.roll:
        return (
            None if channel in [dim % rank for dim in argument(node, 2) or [channel]] else trailing
        )
    if op in (aten.slice, aten.select) and (dim := argument(node, 1) % rank) != channel:
        return trailing - (op is aten.select and dim > channel)
    if op in (aten.flatten, aten.reshape):
        if set(before[channel + 1 :]) <= {1} and after[-1:] == [before[channel]]:
            return 0
        if op is aten.flatten and argument(node, 1) % rank > channel:
            return len(after) - 1 - channel
    return None


def _carried(node: Node, x: Node, trailing: int) -> int | None:
    """How many dimensions follow the channels of `node`, if it keeps the gains of `x`."""
    op, before, after = packet(node), _shape(x), _shape(node)
    if op in (aten.add, aten.mul):
        keeps_channels = len(after) == len(before) and after[-1 - trailing] == before[-1 - trailing]
        return trailing if keeps_channels and node.args[0] is not node.args[1] else None
    if node.args[0] is not x:
        return None
    if is_observer(node) or op in _ANYWHERE:
        return trailing
    if op in _OVER_PIXELS:
        return 2 if trailing == 2 else None
    if node.target is aten.mean.dim and (dims := argument(node, 1)):
        if len(before) - 1 - trailing in (dims := {dim % len(before) for dim in dims}):
            return None
        dropped = sum(dim >= len(before) - trailing for dim in dims) * (not argument(node, 2))
        return trailing - dropped
    return _moved(node, before, trailing)


def _inner(step: Node) -> Node | None:
    """The unrounded value that a step of an epilogue works on."""
    found = [each for each in step.all_input_nodes[:2] if not is_observer(each)]
    return found[0] if found and packet(step) in _EPILOGUE else None


def _head(value: Node) -> Node | None:
    """The op whose kernel computes `value`, if that is unrounded and has no other reader."""
    while not is_observer(value) and len(readers(value)) == 1:
        if packet(value) in (*rules.LAYERS, *rules.NORMS):
            return value
        if (inner := _inner(value)) is None:
            break
        value = inner
    return None


def _is_rounded(layer: Node) -> bool:
    """Whether gains in the weights of `layer` would reach an observer."""
    node = layer
    while len(users := readers(node)) == 1 and packet(users[0]) in (*_EPILOGUE, *_ANYWHERE):
        node = users[0]
    return len(users) == 1 and is_observer(users[0])


def _trailing_of(value: Node) -> int | None:
    """Of a norm or a layer, or of a step of its epilogue."""
    if packet(value) in rules.NORMS:
        return 0 if packet(value) in rules.ROW_NORMS else len(_shape(value)) - 2
    if (inner := _inner(value)) is None:
        return TRAILING.get(packet(value))
    trailing = _trailing_of(inner)
    is_moved = trailing is not None and packet(value) is aten.permute
    return _moved(value, _shape(inner), trailing or 0) if is_moved else trailing


def _enters(observer: Node) -> int | None:
    """How many dimensions follow the channels, where a multiplication before it costs no pass."""
    if not (is_observer(observer) and observer.args and readers(observer)):
        return None
    source = observer.all_input_nodes[0]
    if packet(source) in rules.NORMS:
        return _trailing_of(source)
    if packet(source) in _SCALABLE and _head(source.all_input_nodes[0]):
        return _trailing_of(source.all_input_nodes[0])
    writes_codes = getattr(source.meta.get(Q_ANNOTATION_KEY), "output_qspec", None) is not None
    if writes_codes or source.op != "call_function":
        return None
    layers = [user for user in readers(observer) if user.args[0] is observer and weight_of(user)]
    return TRAILING[packet(layers[0])] if layers else None


def _residual(node: Node) -> Node | None:
    """The codes that `node` adds to a layer's result. That kernel can scale each channel."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    own, added = sorted(node.all_input_nodes, key=is_observer)
    head = _head(own)
    is_product = head is not None and packet(head) in TRAILING and packet(own) is not aten.add
    return added if is_product and is_observer(added) and _shape(added) == _shape(own) else None


class _Finder:
    def __init__(self) -> None:
        self.groups: dict[Node, Group] = {}
        self.bridges: list[Bridge] = []

    def start(self, node: Node, trailing: int) -> Group:
        shape = _shape(node)
        channels = len(shape) > trailing >= 0 and shape[-1 - trailing]
        self.groups[node] = Group(channels or 0, {node: trailing}, is_blocked=(channels or 0) < 2)
        return self.groups[node]

    def merge(self, group: Group, other: Group) -> None:
        if other is not group:
            group.values |= other.values
            group.writers += other.writers
            group.readers += other.readers
            group.is_blocked |= other.is_blocked
            self.groups.update(dict.fromkeys(other.values, group))

    def bridge(self, user: Node, value: Node, trailing: int | None) -> None:
        self.bridges.append((user, value))
        if group := self.groups.get(value):
            group.is_blocked |= group.values[value] != trailing

    def read(self, node: Node) -> None:
        """Takes `node` into the group that it reads, or else blocks that group."""
        sources = [x for x in node.all_input_nodes if x in self.groups and node in readers(x)]
        if added := _residual(node):
            own = next(each for each in node.all_input_nodes if each is not added)
            self.bridge(node, added, _trailing_of(own))
            sources = [x for x in sources if x is not added]
        if not sources:
            return
        x, group = sources[0], self.groups[sources[0]]
        if packet(node) in rules.NORMS and sources == [node.args[0]] and is_observer(x):
            return self.bridge(node, x, _trailing_of(node))
        if weight_of(node) and sources == [node.args[0]]:
            group.readers.append(node)
            group.is_blocked |= group.values[x] != TRAILING[packet(node)]
            return
        found = {
            None if self.groups[x].is_blocked else _carried(node, x, self.groups[x].values[x])
            for x in sources
        }
        trailing, needed = found.pop(), 2 if packet(node) is aten.add and not added else 1
        if trailing is None or found or len(sources) != needed:
            for x in sources:
                self.groups[x].is_blocked = True
            return
        self.merge(group, self.groups[sources[-1]])
        group.values[node], self.groups[node] = trailing, group


def find_groups(graph: Graph) -> tuple[list[Group], list[Bridge]]:
    """In a prepared graph whose folds are done."""
    finder, changing = _Finder(), overwritten(graph)
    for node in graph.nodes:
        finder.read(node)
        if weight_of(node) and _is_rounded(node):
            bias = argument(node, 2)
            if bias is None or bias.op == "get_attr":
                finder.start(node, TRAILING[packet(node)]).writers.append(node)
        elif node not in finder.groups and (trailing := _enters(node)) is not None:
            finder.start(node, trailing)
            finder.bridges.append((node, node.all_input_nodes[0]))
    groups = dict.fromkeys(finder.groups.values())
    kept = [g for g in groups if g.observers and not g.is_blocked and changing.isdisjoint(g.values)]
    return kept, finder.bridges
