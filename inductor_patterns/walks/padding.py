"""Keeps channels padded in the ops that stand between walks.

Otherwise a pool or a depthwise layer of 26 channels would load single bytes, and the next walk
would have to copy its result. An op that treats each channel alone runs on the padded channels, and
any other only pads its result. What the padding channels hold does not matter: their weights are 0.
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
from qops.ops.walk import FEEDERS
from qops.spec.walk import RUN

_CHANNELWISE = {
    op.overload for op in (POOL2D, ADAPTIVE_AVG_POOL2D, ADAPTIVE_MAX_POOL2D, UPSAMPLE, PAD, CONV2D)
}


def _images(node: Node) -> list[Node]:
    given = named(node)
    return [each for each in (given.x, getattr(given, "residual", None)) if each]


def _needs_padding(node: Node) -> bool:
    if node.target not in FEEDERS or value(node).dim() != 4:
        return False
    return isinstance(channels := value(node).shape[1], int) and channels % RUN != 0


def _is_channelwise(node: Node) -> bool:
    if node.target not in _CHANNELWISE:
        return False
    given, (x, *residual), channels = named(node), _images(node), value(node).shape[1]
    if value(x).shape[1] != channels:
        return False
    if not all(same_shape(value(each), value(node)) for each in residual):
        return False
    if node.target is CONV2D.overload:
        return 1 < given.groups == channels == len(value(given.weight))
    tensors = {each for each in node.all_input_nodes if torch.is_tensor(value(each))}
    return tensors == {x, *residual} and len(getattr(given, "amounts", ())) <= 4


def ops_to_pad(
    graph: Graph, groups: list[Group], walked: Collection[Node], writes: Writes
) -> tuple[set[Node], set[Node]]:
    """The ops that run on padded channels, and the others that must pad their results."""

    def stays_ours(node: Node) -> bool:
        return all(each in walked or is_fused(each) for each in layout_readers(node))

    able = {
        node
        for node in graph.nodes
        if node not in walked and _needs_padding(node) and not writes.is_written(node)
    }
    frames = {node: frame for group in groups for node, frame in group.frames.items()}
    sources = set(filter(stays_ours, able | {n for n in frames if frames[n].shuffle == 1}))
    between = {n for n in able if _is_channelwise(n) and sources.issuperset(_images(n))}
    while misfits := {
        node
        for node in between
        if not all(each in walked or each in between for each in layout_readers(node))
    }:
        between -= misfits
    wanted = {named(node).x for node in frames if node.target is CONV2D.overload}
    wanted |= {image for node in between for image in _images(node)}
    return between, (wanted & able & sources) - between


def sliced(whole: Node, like: Node, before: Node, padded: dict[Node, Node]) -> Node:
    """Inserts a view of `whole` with only the channels of `like`, and notes it in `padded`."""
    if value(whole).shape[1] == value(like).shape[1]:
        return whole
    padded[view := insert(before, aten.slice.Tensor, whole, 1, 0, value(like).shape[1])] = whole
    return view


def pad_op(node: Node, padded: dict[Node, Node], reads_padded: bool) -> None:
    """Replaces `node` by the same op with a padded result, and perhaps on its padded images."""
    given, target = named(node), FEEDERS[node.target].overload
    given.memory_format = torch.channels_last
    arguments = list(vars(given).values())
    if reads_padded:
        target = PADDED_DEPTHWISE.overload if node.target is CONV2D.overload else node.target
        arguments = [padded[each] if each in _images(node) else each for each in arguments]
    node.replace_all_uses_with(sliced(insert(node, target, *arguments), node, node, padded))
    node.graph.erase_node(node)
