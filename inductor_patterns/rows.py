"""Moves ops that only reorder whole rows from a linear layer's result to its input.

Windowed attention puts its windows back into an image between the output projection and the
residual add. Reordering the projection's input codes instead moves a quarter of the bytes, and lets
the add join the projection's epilogue.
"""

from collections import Counter
from typing import Any

from torch.fx import Node

from inductor_patterns.chain import Chain
from inductor_patterns.epilogue import ADDS
from inductor_patterns.operands import permutation
from inductor_patterns.targets import TRANSPOSES, aten, is_copy
from qops.graphs.nodes import arguments, per_axis, same_sizes, sole_user, value
from qops.ops.pad import PAD, roll_obstacle
from qops.spec.values import QTensor

_RESHAPES = (aten.view.default, aten.reshape.default)


def roll_amounts(roll: Node) -> list[int]:
    """The padding amounts with which a circular `pad` does the same as the node `roll`."""
    x, shifts, dims = arguments(roll)
    shape, totals, amounts = value(x).shape, Counter[int](), []
    for dim, shift in zip(per_axis(dims, 1), per_axis(shifts, 1), strict=True):
        totals[dim % len(shape)] += shift
    for dim in range(len(shape) - 1, min(totals) - 1, -1):
        shift = (
            totals[dim] if abs(totals[dim]) <= shape[dim] else totals[dim] % int(shape[dim] or 1)
        )
        amounts += [shift, -shift]
    return amounts


def _keeps_rows(node: Node, source: Node) -> bool:
    """Whether `node` only moves whole rows of `source`, leaving its last dimension intact."""
    last = value(source).dim() - 1
    if node.target in _RESHAPES:
        return same_sizes(value(node).shape[-1:], value(source).shape[-1:])
    if node.target in TRANSPOSES:
        return permutation(node)[-1:] == [last]
    if node.target is aten.slice.Tensor:
        return arguments(node)[1] not in (last, -1)
    if node.target is aten.roll.default:
        return not roll_obstacle(node) and not roll_amounts(node)[0]
    return is_copy(node)


def move_rows_first(chain: Chain, x: QTensor) -> QTensor:
    """Absorbs the row moves between the chain and an add, and returns `x` with them applied."""
    path = [chain.last]
    while (user := sole_user(path[-1])) is not None and _keeps_rows(user, path[-1]):
        path.append(user)
    if user is None or user.target not in ADDS or not isinstance(x.qparams.scale, float):
        return x
    chain.absorbed += path[1:]
    data: Any = x.data
    for move in (each for each in path[1:] if not is_copy(each)):
        if move.target in _RESHAPES:
            sizes = [*arguments(move)[1][:-1], chain.size(x.data, -1)]
            data = chain.add(aten.reshape.default, data, sizes)
        elif move.target is aten.roll.default:
            rolling = x.with_data(data), roll_amounts(move), "circular", 0.0
            data = chain.step(PAD, *rolling, out=x.qparams)
        else:
            data = chain.add(move.target, data, *arguments(move)[1:])  # type: ignore[arg-type]
    return x.with_data(data)
