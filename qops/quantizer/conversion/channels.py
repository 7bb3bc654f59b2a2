"""Tracks a value's channel axis through the ops that do not mix channels.

Such an op commutes with a positive factor per channel, so its input's gains pass to its result. The
channel axis is given as `trailing`, the number of dimensions that follow it.
"""

import torch
from torch.fx import Node

from qops.graphs.nodes import argument, packet
from qops.quantizer.graph import ops
from qops.quantizer.graph.marks import CHANGING, is_mark, stored_shape

aten = torch.ops.aten

# These ops keep the gains wherever the channel axis is. `_OVER_PIXELS` need it before H and W.
ANYWHERE = (aten.relu, aten.leaky_relu, aten.prelu, aten.contiguous, aten.clone)
_OVER_PIXELS = (
    *(aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d),
    *(*ops.NEAREST, *ops.BILINEAR),
)


def _moved(node: Node, before: list[int | None], trailing: int) -> int | None:
    """The case of `carried` for ops that only rearrange, pad or select their input's values."""
    op, after, rank = packet(node), stored_shape(node), len(before)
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


def carried(node: Node, x: Node, trailing: int) -> int | None:
    """The `trailing` of the result of `node`, or None if the gains on `x` do not survive it."""
    op, before, after = packet(node), stored_shape(x), stored_shape(node)
    if CHANGING in node.meta:
        return None
    if op in (aten.add, aten.mul):
        keeps_channels = len(after) == len(before) and after[-1 - trailing] == before[-1 - trailing]
        return trailing if keeps_channels and node.args[0] is not node.args[1] else None
    if node.args[0] is not x:
        return None
    if is_mark(node) or op in ANYWHERE:
        return trailing
    if op in _OVER_PIXELS:
        return 2 if trailing == 2 else None
    if node.target is aten.mean.dim and (dims := argument(node, 1)):
        if len(before) - 1 - trailing in (dims := {dim % len(before) for dim in dims}):
            return None
        dropped = sum(dim >= len(before) - trailing for dim in dims) * (not argument(node, 2))
        return trailing - dropped
    return _moved(node, before, trailing)
