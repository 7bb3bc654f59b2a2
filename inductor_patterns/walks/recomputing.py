"""Has a later walk repeat a 1×1 convolution, so that its codes are stored and not its floats.

Spatial attention needs a layer's result twice: for the mask, and several launches later to multiply
it by. The layer's input takes half the bytes of a float16 result or less, and loses no precision.
"""

from torch.fx import Node

from inductor_patterns.mutation import Writes
from inductor_patterns.walks.groups import Group, alone, misfits
from inductor_patterns.walks.members import is_one_pixel, member_of, named
from qops.graphs.nodes import value
from qops.ops.conv import CONV2D
from qops.spec.walk import Frame


def _is_cheaper_to_repeat(node: Node) -> bool:
    if node.target is not CONV2D.overload or not value(node).is_floating_point():
        return False
    given = named(node)
    is_local = is_one_pixel(given) and given.shuffle == 1 and not given.residual
    return is_local and value(given.x).shape[1] <= value(node).shape[1]


def _repeat(node: Node, frame: Frame, readers: list[Node], later: Group, writes: Writes) -> None:
    """Gives `readers` a copy of `node` inside their group `later`, if it fits there."""
    member = member_of(node, writes)
    assert member
    for reader in readers:
        operands = getattr(member_of(reader, writes), "operands", ())
        if node not in operands or misfits(reader, later.frames[reader], {node: frame}):
            return
    if not (later | alone(node, member, frame)).fits:
        return
    with node.graph.inserting_before(min(readers)):
        copy = node.graph.node_copy(node)
    for reader in readers:
        reader.replace_input_with(node, copy)
    vars(later).update(vars(later | alone(copy, member, frame)))


def repeat_layers(groups: list[Group], writes: Writes) -> None:
    """Repeats each such layer whose result only its own group and one other read."""
    homes = {node: group for group in groups for node in group.frames}
    for node in filter(_is_cheaper_to_repeat, homes):
        readers = [each for each in node.users if homes.get(each) is not homes[node]]
        later, *others = {homes.get(each) for each in readers} or [None]
        if later and not others and len(readers) < len(node.users):
            _repeat(node, homes[node].frames[node], readers, later, writes)
