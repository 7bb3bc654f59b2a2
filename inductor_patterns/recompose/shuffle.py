"""Recognises reshape → permute → reshape as a pixel shuffle or unshuffle."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from inductor_patterns.internals import statically_known_true
from inductor_patterns.operands import skip_copies
from inductor_patterns.targets import PERMUTES, RESHAPES, aten
from qops.graphs.nodes import arguments, value

# A match: the single op, its arguments, and the nodes that it replaces.
Found = tuple[Any, list[Any], list[Node]]


def _equal(shape: Sequence[Any], expected: Sequence[Any]) -> bool:
    pairs = zip(shape, expected, strict=False)
    return len(shape) == len(expected) and all(statically_known_true(a == b) for a, b in pairs)


def find_shuffle(last: Node) -> Found | None:
    """The pixel shuffle or unshuffle that the nodes ending in `last` compute, or None."""
    if last.target not in RESHAPES:
        return None
    permute, after = skip_copies(arguments(last)[0])
    if permute.target not in PERMUTES:
        return None
    split, before = skip_copies(arguments(permute)[0])
    if split.target not in RESHAPES or value(split).dim() < 5:
        return None
    source, rank = arguments(split)[0], value(split).dim()
    *batch, c, first, second, third, fourth = value(split).shape
    order = [dim % rank - len(batch) for dim in arguments(permute)[1]]
    if order == [*range(-len(batch), 0), 0, 3, 1, 4, 2]:
        target, r, other, h, w = aten.pixel_shuffle.default, first, second, third, fourth
        shapes = (c * r * r, h, w), (c, h * r, w * r)
    elif order == [*range(-len(batch), 0), 0, 2, 4, 1, 3]:
        target, h, r, w, other = aten.pixel_unshuffle.default, first, second, third, fourth
        shapes = (c, h * r, w * r), (c * r * r, h, w)
    else:
        return None
    ends = zip((source, last), shapes, strict=True)
    fits = all(_equal(value(node).shape, (*batch, *shape)) for node, shape in ends)
    if not fits or not isinstance(r, int) or not _equal([r], [other]):
        return None
    return target, [source, r], [split, *before, permute, *after]
