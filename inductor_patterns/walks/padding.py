"""Runs the ops that treat each channel alone on padded channels, where they stand between walks.

Otherwise a pool or a depthwise layer of 26 channels would load single bytes, and the next walk
would have to copy its result. What the padding channels hold does not matter: their weights are 0.
"""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from inductor_patterns.editing import insert
from inductor_patterns.mutation import Writes
from inductor_patterns.targets import aten, is_fused
from inductor_patterns.walks.groups import Group
from inductor_patterns.walks.members import named
from qops.graphs.nodes import layout_readers, same_shape, value
from qops.ops.conv import CONV2D, PADDED_DEPTHWISE
from qops.ops.pad import PAD
from qops.ops.pool import ADAPTIVE_AVG_POOL2D, ADAPTIVE_MAX_POOL2D, POOL2D
from qops.ops.upsample import UPSAMPLE
from qops.spec.walk import RUN

_CHANNELWISE = {
    op.overload for op in (POOL2D, ADAPTIVE_AVG_POOL2D, ADAPTIVE_MAX_POOL2D, UPSAMPLE, PAD, CONV2D)
}


def _images(node: Node) -> list[Node]:
    given = named(node)
    return [each for each in (given.x, getattr(given, "residual", None)) if each]


def _gains_from_padding(node: Node) -> bool:
    """Whether `node` treats each channel alone, and has a number of them that needs padding."""
    if node.target not in _CHANNELWISE or value(node).dim() != 4:
        return False
    given, (x, *residual), channels = named(node), _images(node), value(node).shape[1]
    if not isinstance(channels, int) or channels % RUN == 0 or value(x).shape[1] != channels:
        return False
    if not all(same_shape(value(each), value(node)) for each in residual):
        return False
    if node.target is CONV2D.overload:
        return 1 < given.groups == channels == len(value(given.weight))
    tensors = {each for each in node.all_input_nodes if torch.is_tensor(value(each))}
    return tensors == {x, *residual} and len(getattr(given, "amounts", ())) <= 4


def ops_to_pad(
    graph: Graph, groups: list[Group], walked: Collection[Node], writes: Writes
) -> set[Node]:
    """The ops whose images all come from walks or from each other, and go only to those."""
    sources = {n for group in groups for n, frame in group.frames.items() if frame.shuffle == 1}
    found = {
        node
        for node in graph.nodes
        if node not in walked and _gains_from_padding(node) and not writes.is_written(node)
    }

    def arrives_padded(image: Node) -> bool:
        readers = layout_readers(image)
        return image in found or (
            image in sources and all(n in walked or is_fused(n) for n in readers)
        )

    def fits(node: Node) -> bool:
        is_ours = all(each in walked or each in found for each in layout_readers(node))
        return is_ours and all(map(arrives_padded, _images(node)))

    while misfits := {node for node in found if not fits(node)}:
        found -= misfits
    return found


def sliced(whole: Node, like: Node, before: Node, padded: dict[Node, Node]) -> Node:
    """Inserts a view of `whole` with only the channels of `like`, and notes it in `padded`."""
    if value(whole).shape[1] == value(like).shape[1]:
        return whole
    padded[view := insert(before, aten.slice.Tensor, whole, 1, 0, value(like).shape[1])] = whole
    return view


def pad_op(node: Node, padded: dict[Node, Node]) -> None:
    """Replaces `node` by the same op on the padded forms of its images."""
    target = PADDED_DEPTHWISE.overload if node.target is CONV2D.overload else node.target
    images, given = _images(node), named(node)
    given.memory_format = torch.channels_last
    arguments = [padded[each] if each in images else each for each in vars(given).values()]
    node.replace_all_uses_with(sliced(insert(node, target, *arguments), node, node, padded))  # type: ignore[arg-type]
    node.graph.erase_node(node)
