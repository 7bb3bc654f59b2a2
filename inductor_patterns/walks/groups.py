"""Partitions a graph's nodes into groups, each of which can become one walk."""

import math
from dataclasses import dataclass, field, replace

from torch.fx import Graph, Node

from inductor_patterns.mutation import Writes
from inductor_patterns.targets import is_copy
from inductor_patterns.walks.members import JOINS, SHUFFLES, Member, is_one_pixel, member_of, named
from qops.graphs.nodes import same_shape, value
from qops.ops.conv import CONV2D
from qops.spec.walk import Frame

_MOST_MEMBERS = 48
# Two thread blocks' weights must fit the smallest shared memory of any supported GPU.
_MOST_WEIGHT_BYTES = 48 * 1024
_MOST_FACTORS = 448  # Per-channel scales, biases and slopes. Each thread holds a quarter of them.


@dataclass(eq=False)
class Group:
    """The nodes of one walk, and the resources that they need.

    Attributes:
        frames: The member nodes, each with the tile layout of its result.
        factors: The number of per-channel values held, by the node that they belong to.
        weights: The bytes of shared memory used, by weight node.
    """

    frames: dict[Node, Frame] = field(default_factory=dict)
    factors: dict[Node, int] = field(default_factory=dict)
    weights: dict[Node, int] = field(default_factory=dict)

    def __or__(self, other: "Group") -> "Group":
        return Group(
            *(a | b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def fits(self) -> bool:
        fits = len(self.frames) <= _MOST_MEMBERS and sum(self.factors.values()) <= _MOST_FACTORS
        return fits and sum(self.weights.values()) <= _MOST_WEIGHT_BYTES


def alone(node: Node, member: Member, frame: Frame) -> Group:
    """The group that holds only `node`."""
    factors = {key: count * frame.columns for key, count in member.vectors.items()}
    return Group({node: frame}, factors, member.weights)


def _frame(node: Node, member: Member, inner: dict[Node, Frame]) -> Frame:
    """The tile layout of the result of `node`. `inner` has those of its operands in registers."""
    if node.target in JOINS:
        return Frame.joined([inner.get(n, Frame.of(value(n).shape[1])) for n in member.operands])
    if node.target in SHUFFLES:
        channels = value(member.operands[0]).shape[1]
        return Frame.of(channels, math.isqrt(channels // value(node).shape[1]))
    return member.frame or next(iter(inner.values()), Frame.of(value(node).shape[1]))


def misfits(node: Node, frame: Frame, inner: dict[Node, Frame]) -> list[Node]:
    """The operands in `inner` that `node` cannot take from registers in their tile layout."""
    if node.target in JOINS:
        return [each for each in inner if inner[each].shuffle > 1]
    if node.target in SHUFFLES:
        return [each for each in inner if inner[each] != replace(frame, shuffle=1)]
    if node.target is not CONV2D.overload:
        return [each for each in inner if inner[each] != frame]
    given = named(node)
    is_local = is_one_pixel(given) and inner.get(given.x, Frame(())).shuffle == 1
    is_whole = given.residual in inner and same_shape(value(given.residual), value(node))
    fits = [(given.x, is_local), (given.residual, is_whole and inner[given.residual] == frame)]
    return [each for each, lies_right in fits if each in inner and not lies_right]


def find_groups(graph: Graph, writes: Writes) -> list[Group]:
    """Returns the groups in the order of their last nodes, which is where each walk will run.

    A group grows until a node outside it reads one of its values, so no node has to move past one
    of its users.
    """
    closed: list[Group] = []
    growing: dict[Node, Group] = {}

    def close(nodes: list[Node]) -> None:
        for group in dict.fromkeys(growing[each] for each in nodes if each in growing):
            closed.append(group)
            for each in group.frames:
                del growing[each]

    def join(node: Node, member: Member) -> None:
        """Adds `node` to its operands' groups. Those that do not fit are closed first."""
        inner = {each: growing[each].frames[each] for each in member.operands if each in growing}
        if not inner and (is_copy(node) or node.target in SHUFFLES):
            return
        frame = _frame(node, member, inner)
        group = alone(node, member, frame)
        for other in dict.fromkeys(map(growing.__getitem__, inner)):
            group |= other
        # If the layouts agree but the merged group is too large, close the oldest operand's group.
        if apart := misfits(node, frame, inner) or ([] if group.fits else sorted(inner)[:1]):
            close(apart)
            join(node, member)
        elif group.fits:
            growing.update(dict.fromkeys(group.frames, group))

    for node in graph.nodes:
        member = member_of(node, writes)
        close([each for each in node.all_input_nodes if not (member and each in member.operands)])
        if member:
            join(node, member)
    close(list(growing))
    return sorted(closed, key=lambda group: max(group.frames))
