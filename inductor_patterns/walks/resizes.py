"""Finds the bilinear resizes that a walk computes itself, and so never stores."""

import torch
from torch.fx import Graph, Node

from inductor_patterns.editing import insert
from inductor_patterns.mutation import Writes
from inductor_patterns.walks.groups import Group
from inductor_patterns.walks.members import JOINS, eager_format, given_as_tensors, member_of, named
from qops.graphs.nodes import same_shape, value
from qops.ops.conv import CONV2D
from qops.ops.pointwise import POINTWISE
from qops.ops.upsample import UPSAMPLE
from qops.spec.values import FLOAT, NO_EPILOGUE, QParams, QTensor, Resize


def _is_bilinear(node: Node, writes: Writes) -> bool:
    if node.target is not UPSAMPLE.overload:
        return False
    given = named(node)
    is_usual = value(given.x).dtype != torch.int16 and not given_as_tensors(given)
    return given.mode == "bilinear" and is_usual and not writes.is_written(given.x)


def split_epilogues(graph: Graph, writes: Writes) -> None:
    """Moves the epilogue of a resize into an op of its own, if that adds a walk's result."""
    for node in graph.find_nodes(op="call_function", target=UPSAMPLE.overload):
        given = named(node)
        if not (given.residual and _is_bilinear(node, writes) and eager_format(node)):
            continue
        is_whole = same_shape(value(given.residual), value(node))
        if not (is_whole and member_of(given.residual, writes)):
            continue
        x = QTensor(given.x, QParams(given.x_scale, given.x_zero_point, value(given.x).dtype))
        resize = Resize(given.mode, given.size, given.scale_factors, given.align_corners)
        alone = UPSAMPLE.pack([x, resize, NO_EPILOGUE, FLOAT, eager_format(node)])
        resized = QTensor(insert(node, UPSAMPLE.overload, *alone))  # type: ignore[arg-type]
        bare = POINTWISE.pack([resized, None, NO_EPILOGUE, FLOAT, eager_format(node)])
        rest = dict(zip(POINTWISE.names, bare, strict=True))
        ending = POINTWISE.names[POINTWISE.position("activation") : -1]  # The epilogue and `out`.
        rest |= {name: getattr(given, name) for name in ending}
        node.target, node.args, node.kwargs = POINTWISE.overload, tuple(rest.values()), {}


def _knows_its_size(group: Group) -> bool:
    """Whether a tensor other than a resize's source gives the walk its height and width."""
    for node, frame in group.frames.items():
        if node.target is CONV2D.overload:
            if named(node).x not in group.frames:
                return True
        elif frame.shuffle == 1 and any(
            each not in group.frames
            and each.target is not UPSAMPLE.overload
            and same_shape(value(each), value(node))
            for each in node.all_input_nodes
        ):
            return True
    return False


def _is_bare(node: Node) -> bool:
    """Whether a resize gives float32, with no epilogue."""
    given = named(node)
    has_epilogue = given.activation != "none" or given.gain != 1 or given.residual or given.slope
    return not has_epilogue and value(node).dtype == torch.float32


def resizes_for(group: Group, writes: Writes) -> set[Node]:
    """The bare resizes that only `group` reads, and that it does not broadcast."""

    def takes(user: Node, node: Node) -> bool:
        if user not in group.frames:
            return False
        return user.target in JOINS or same_shape(value(user), value(node))

    read = {each for node in group.frames for each in node.all_input_nodes}
    found = {node for node in read if _is_bilinear(node, writes) and _is_bare(node)}
    found = {node for node in found if all(takes(user, node) for user in node.users)}
    return found if found and _knows_its_size(group) else set()
