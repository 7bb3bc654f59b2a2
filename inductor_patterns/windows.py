"""Folds the window partitioning of Swin-style attention into the fused op before it.

A layer norm can store its rows already rolled and split into windows, and attention can store its
rows merged back into an image, which saves the copies. `qops.spec.windows` defines the order.
"""

import math
from contextlib import suppress
from typing import Any

from torch.fx import Graph, Node

from inductor_patterns.chain import Chain
from inductor_patterns.declining import Declined, require
from inductor_patterns.editing import insert, set_argument
from inductor_patterns.mutation import Writes
from inductor_patterns.operands import keeps_codes, permutation
from inductor_patterns.targets import TRANSPOSES, aten, is_fused
from qops.graphs.nodes import arguments, same_sizes, sole_user, value, values
from qops.ops.attention import ATTENTION
from qops.ops.norm import LAYER_NORM
from qops.ops.pad import PAD

_RESHAPES = (aten.view.default, aten.reshape.default, aten.flatten.using_ints)
_NO_WINDOWS = "its result is not split into windows"


def _cancelling_transposes(node: Node) -> list[Node]:
    """The two transposes after `node` if they cancel, as they may after attention, or else []."""
    first = sole_user(node)
    second = first and sole_user(first)
    if not (first and second and first.target in TRANSPOSES and second.target in TRANSPOSES):
        return []
    order = [permutation(first)[dim] for dim in permutation(second)]
    return [first, second] if order == sorted(order) else []


def _reshaped(path: list[Node]) -> Any:
    """Extends `path` by the reshapes that follow it, and gives the next reader."""
    while (user := sole_user(path[-1])) is not None and user.target in _RESHAPES:
        path.append(user)
    return user


def _rolled(path: list[Node]) -> tuple[list[Any], list[int]] | None:
    """Extends `path` by a following roll of [B, H, W, C], if there is one.

    Returns [H, W, C] and the shifts along H and W, or None.
    """
    longer = list(path)
    roll = _reshaped(longer)
    if roll is None or roll.target is not PAD.overload or value(roll).dim() != 4:
        return None
    x, amounts, mode, _, out, _ = PAD.unpack(values(roll.args))
    if any(isinstance(each, Node) for each in roll.args[1:]):
        return None
    shifts = [*amounts[::2], 0, 0, 0, 0]
    rolls = mode == "circular" and all(isinstance(each, int) for each in amounts)
    rolls = rolls and not any(map(sum, zip(amounts[::2], amounts[1::2], strict=True)))
    if not (rolls and keeps_codes(x.qparams, out)) or shifts[0] or shifts[3]:
        return None
    path[:] = [*longer, roll]
    return list(value(roll).shape[1:]), [shifts[2], shifts[1]]


def _sizes(view: Node) -> list[Any]:
    """The shape of `view`, with its own argument in place of each symbolic size."""
    require(view.target in _RESHAPES[:2], _NO_WINDOWS)
    pairs = zip(value(view).shape, arguments(view)[1], strict=True)
    return [size if isinstance(size, int) else given for size, given in pairs]


def _only_fused_ops_read(node: Node) -> bool:
    return all(
        is_fused(u) or (u.target in _RESHAPES and _only_fused_ops_read(u)) for u in node.users
    )


def _absorb(node: Node, width: Any, writes: Writes) -> None:
    """Folds the rolls and the 6-D transpose after `node` into its `windows` argument.

    `width` is the number of elements in one row of the result.
    """
    path = [node, *_cancelling_transposes(node)]
    before, swap = _rolled(path), _reshaped(path)
    require(
        swap and swap.target in TRANSPOSES and permutation(swap) == [0, 1, 3, 2, 4, 5], _NO_WINDOWS
    )
    sizes, (_, a, b, c, d, channels) = _sizes(path[-1])[1:5], value(path[-1]).shape
    path.append(swap)
    after = _rolled(path)
    for roll, image in ((before, [a * b, c * d, width]), (after, [a * c, b * d, width])):
        require(roll is None or roll[0] == image, _NO_WINDOWS)
    fits = -1 not in sizes and same_sizes([channels], [width])
    require(fits and _only_fused_ops_read(end := path[-1]), _NO_WINDOWS)
    shape = _sizes(path[-2]) if after else [-1, *(sizes[i] for i in (0, 2, 1, 3)), width]
    chain = Chain(node, writes)
    chain.absorbed = path
    chain.check_writes()

    with node.graph.inserting_before(end):
        moved = node.graph.node_copy(node)
    shifts = [shift for roll in (before, after) for shift in (roll[1] if roll else (0, 0))]
    set_argument(moved, "windows", [*sizes, *shifts])
    chain.replace_with(insert(end, aten.reshape.default, moved, shape))


def absorb_windows(graph: Graph, writes: Writes) -> None:
    for op, dims in ((LAYER_NORM, 1), (ATTENTION, 2)):
        for node in graph.find_nodes(op="call_function", target=op.overload):
            width = math.prod(value(node).shape[-dims:])
            if isinstance(width, int) and arguments(node)[op.position("windows")] is None:
                with suppress(Declined):
                    _absorb(node, width, writes)
