"""Checks whether an op can run in int8. Each check returns the reason why not, or None."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qops.graphs.nodes import argument, example, per_axis, shape_of, tensor_of

WIDEST_HEAD, MAX_REDUCTION, MOST_PADDED = 256, 32768, 4

aten = torch.ops.aten

_UNBATCHED = "its input has no batch dimension; add one"


def _sum(length: Any) -> str | None:
    if (terms := example(length)) <= MAX_REDUCTION:
        return None
    return f"it sums {terms} products, and more than {MAX_REDUCTION} could overflow int32"


def _rank(node: Node) -> int:
    """The spatial dimensions that the op's name gives, as in `max_pool3d`."""
    return int(str(node.target).split(".")[1][-2])


def convolution(node: Node) -> str | None:
    x, weight = map(shape_of, node.args[:2])
    return _UNBATCHED if len(x) != len(weight) else _sum(math.prod(map(example, weight[1:])))


def transposed(node: Node) -> str | None:
    x, weight = map(shape_of, node.args[:2])
    if len(x) != len(weight):
        return _UNBATCHED
    strides, gaps = (map(example, per_axis(argument(node, i), len(x) - 2)) for i in (3, 7))
    taps = (
        size if stride == 1 else (size - 1) * gap // stride + 1
        for size, stride, gap in zip(map(example, weight[2:]), strides, gaps, strict=True)
    )
    return _sum(example(weight[0]) // example(argument(node, 6)) * math.prod(taps))


def product(node: Node) -> str | None:
    x, weight = map(
        shape_of, node.args[1:3] if node.target is aten.addmm.default else node.args[:2]
    )
    if len(weight) < 2:
        return "its weight is a vector; give it a second dimension of 1"
    if node.target is aten.addmm.default and (argument(node, 3), argument(node, 4)) != (1, 1):
        return "its alpha or beta is not 1"
    return _sum(x[-1])


def pool(node: Node) -> str | None:
    x, rank = shape_of(node.args[0]), _rank(node)
    if len(x) != rank + 2:
        return "its input is not [N, C, " + ", ".join("DHW"[-rank:]) + "]"
    if node.target in (aten.avg_pool2d.default, aten.avg_pool3d.default) and argument(node, 6):
        return "it has a divisor_override"
    if node.target is aten.max_pool3d.default:
        is_sparse = any(per_axis(argument(node, 3), 3)) and max(per_axis(argument(node, 4), 3)) > 1
        return "it is both padded and dilated" if is_sparse else None
    if node.target is aten.avg_pool3d.default:
        padding, counts_padding = per_axis(argument(node, 3), 3)[0], argument(node, 5)
        is_uneven = argument(node, 4) or (padding and not counts_padding)
        return "its windows can differ in depth" if is_uneven else None
    if node.target is aten.adaptive_avg_pool3d.default:
        depth, *sides = shape_of(node)[2:]
        fits = all(statically_known_true(side == 1) for side in sides)
        fits = fits or statically_known_true(depth == x[2])
        return None if fits else "it must keep the depth, or give a height and width of 1"
    return None


def resize(node: Node) -> str | None:
    before, after = shape_of(node.args[0])[2:], shape_of(node)[2:]
    last = argument(node, len(node.target._schema.arguments) - 1)  # type: ignore[union-attr]
    if node.target._overloadname != "vec":  # type: ignore[union-attr]
        # This overload's scales steer the sampling without deciding the size.
        scales = [each for each in (*node.args[2:], *node.kwargs.values()) if each is not None]
        has_scales = any(not isinstance(each, bool) for each in scales)
        return "it has both a size and scales; use interpolate" if has_scales else None
    if len(before) == 3 and example(after[1]) * example(after[2]) >= 2**23:
        return "its planes have 2**23 pixels or more"
    if len(before) != 2 and last and may_ignore(last, before, after):
        return "its fractional factor may keep or double a size, where eager's kernels disagree"
    return None


def may_ignore(factors: Any, before: Any, after: Any) -> bool:
    """Whether a shortcut in some of eager's kernels would drop one of these scale factors."""
    return any(
        isinstance(factor, float)
        and ratio < factor < ratio + 1
        and not statically_known_true(target != ratio * source)
        for factor, source, target in zip(factors, before, after, strict=True)
        for ratio in (1, 2)
    )


def pad(node: Node) -> str | None:
    amounts = argument(node, 1)
    if len(amounts) > 2 * MOST_PADDED:
        return f"it pads more than {MOST_PADDED} dimensions"
    wraps = node.target is aten.pad.default and argument(node, 2) != "constant"
    return "it both crops and pads" if wraps and min(map(example, amounts), default=0) < 0 else None


def roll(node: Node) -> str | None:
    rank, dims = len(shape_of(node)), per_axis(argument(node, 2), 1)
    if not dims or not rank or any(dim % rank < rank - MOST_PADDED for dim in dims):
        return f"it must name dimensions among the last {MOST_PADDED}"
    is_fixed = all(isinstance(each, int) for each in per_axis(argument(node, 1), 1))
    return None if is_fixed else "its shift is computed at run time; pass a constant"


def reduction(node: Node) -> str | None:
    x, dims = shape_of(node.args[0]), argument(node, 1)
    if not (x and dims):
        return "it must name the dimensions that it reduces"
    varies = not all(isinstance(x[dim], int) for dim in dims if isinstance(dim, int))
    is_sum = node.target is aten.sum.dim_IntList
    return "the number of its terms varies" if is_sum and varies else None


def norm(node: Node) -> str | None:
    if node.target is not aten.instance_norm.default:
        return None
    has_history = node.args[3] is not None or not argument(node, 5)
    return "it has running statistics" if has_history else None


def attention(node: Node) -> str | None:
    query, key, value = map(shape_of, node.args[:3])
    if not (len(query) in (3, 4) and len(query) == len(key) == len(value)):
        return "its inputs must all have 3 dimensions, or all 4"
    if not all(statically_known_true(t[0] == query[0]) for t in (key, value)):
        return "its batches broadcast"
    if len(query) == 4 and not example(query[1]) >= example(key[1]) == example(value[1]):
        return "its heads broadcast"
    if max(example(query[-1]), example(value[-1])) > WIDEST_HEAD:
        return f"its heads are wider than {WIDEST_HEAD}"
    return "it applies dropout; call eval()" if argument(node, 4) else None


def function(node: Node) -> str | None:
    if all(tensor_of(each) is not None for each in node.all_input_nodes):
        return None if len(node.all_input_nodes) == 1 else "it reads more than one tensor"
    return "one of its numbers is computed at run time; pass a constant"
