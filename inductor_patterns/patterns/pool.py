"""dq → max or average pool, or a mean or a sum → optional q"""

import math
import operator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from inductor_patterns.chain import Chain
from inductor_patterns.declining import constant, require
from inductor_patterns.internals import statically_known_true
from inductor_patterns.operands import dequantize_behind
from inductor_patterns.planes import (
    along_axes,
    along_depth,
    depth_taps,
    from_planes,
    stacked,
    to_planes,
)
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import aten, comes_from_fused_op
from qops.graphs.nodes import value
from qops.ops.pool import (
    ADAPTIVE_AVG_POOL2D,
    ADAPTIVE_MAX_POOL,
    ADAPTIVE_MAX_POOL2D,
    ADAPTIVE_POOLS,
    AVERAGE_POOLS,
    MAX_POOL,
    OTHER_MAX_POOLS,
    POOL2D,
    REDUCTIONS,
)
from qops.ops.schema import Op
from qops.spec.values import QTensor

Window = list[list[int]]  # The size, the stride, the padding and the dilation.
_UNPOOLED = (1, 1, 0, 1)  # The same four, for an axis that is not pooled.


def _codes(chain: Chain, x: Any) -> QTensor:
    """Returns the input's codes, and absorbs the q after the pool."""
    codes = chain.codes(x, "input")
    chain.absorb_quantize()
    return codes


def _window(x: Any, size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    """The pool's window, for each spatial axis. A 1-D pool gets a leading height axis of 1."""
    rank, given = value(x).dim() - 2, (size, stride or size, padding, dilation)
    found = [along_axes(each, rank, "window") for each in given]
    return [
        ([unit] if rank == 1 else []) + each for unit, each in zip(_UNPOOLED, found, strict=True)
    ]


def _fuse(chain: Chain, op: Op, x: QTensor, planes: Any, *parameters: Any) -> None:
    """Fuses `op` on `planes`, which is `x` in 2-D form, and restores the rank of its result."""
    then = None if planes is x.data else lambda result: from_planes(chain, result, x.data)
    chain.fuse(op, x.with_data(planes), *parameters, then=then)


@pattern(Stage.MOVEMENT, MAX_POOL, OTHER_MAX_POOLS)
def max_pool(chain: Chain, x: Any, *arguments: Any) -> None:
    codes, window, ceil_mode = _codes(chain, x), _window(x, *arguments[:4]), arguments[4]
    planes, across = to_planes(chain, codes.data), [each[-2:] for each in window]
    if len(window[0]) == 2:
        return _fuse(chain, POOL2D, codes, planes, "max", *across, ceil_mode)
    # A 3-D max pool is separable: pool the height and the width, and then the depth.
    image = codes.with_data(planes)
    planes = chain.step(POOL2D, image, "max", *across, ceil_mode, out=codes.qparams)
    columns, sides = along_depth(chain, planes, codes.data)
    down = [[each[0], unit] for unit, each in zip(_UNPOOLED, window, strict=True)]

    def unflattened(result: Node) -> Node:
        return chain.add(aten.unflatten.int, result, 3, sides)

    chain.fuse(POOL2D, codes.with_data(columns), "max", *down, ceil_mode, then=unflattened)


@pattern(Stage.MOVEMENT, AVERAGE_POOLS)
def avg_pool(chain: Chain, x: Any, *arguments: Any) -> None:
    codes, window = _codes(chain, x), _window(x, *(*arguments[:3], 1))
    ceil_mode, count_include_pad = arguments[3:5]
    if len(window[0]) == 3:
        # The taps along the depth become rows, so that one window holds them all.
        size, stride, padding, _ = (each.pop(0) for each in window)
        taps = depth_taps(chain, codes, size, stride, [padding] * 2, 1)
        rows = stacked(chain, codes, [chain.add(aten.unsqueeze.default, t, 3) for t in taps], 3)
        rows = chain.add(aten.flatten.using_ints, rows, 2, 3)
        rows = chain.add(aten.flatten.using_ints, rows, 0, 1)
        planes = chain.add(aten.permute.default, rows, [0, 3, 1, 2])
        for each in window[:3]:
            each[0] *= size
    else:
        planes = to_planes(chain, codes.data)
    reduction = "avg" if count_include_pad else "avg_exclude_pad"
    _fuse(chain, POOL2D, codes, planes, reduction, *window, ceil_mode)


@pattern(Stage.MOVEMENT, ADAPTIVE_POOLS)
def adaptive_avg_pool(chain: Chain, x: Any, size: Any) -> None:
    codes, depth = _codes(chain, x), value(x).shape[2]
    if len(size) < 3 or statically_known_true(value(chain.core).shape[2] == depth):
        planes = to_planes(chain, codes.data)
        return _fuse(chain, ADAPTIVE_AVG_POOL2D, codes, planes, [1, *size][-2:])
    columns = codes.with_data(chain.add(aten.flatten.using_ints, codes.data, 3, 4))

    def widened(result: Node) -> Node:
        return chain.add(aten.unsqueeze.default, result, 4)

    chain.fuse(ADAPTIVE_AVG_POOL2D, columns, [size[0], 1], then=widened)


@pattern(Stage.MOVEMENT, ADAPTIVE_MAX_POOL)
def adaptive_max_pool(chain: Chain, x: Any, size: Any) -> None:
    """Also accepts a fused op's float result, so that the pool does not split a native program."""
    readers = [each for each in chain.core.users if each.users]
    takes_values = [each.target is operator.getitem and each.args[1] == 0 for each in readers]
    require(takes_values == [True], "its indices are read")
    operand = chain.operand(x, "input")
    require(comes_from_fused_op(operand.data) or dequantize_behind(x), "its input is not quantized")
    chain.sources += chain.core.users
    chain.absorbed += readers
    chain.absorb_quantize()
    chain.fuse(ADAPTIVE_MAX_POOL2D, operand, size)


@pattern(Stage.MOVEMENT, REDUCTIONS)
def reduction(chain: Chain, x: Any, dims: Any, keepdim: bool, _: Any) -> None:
    """Fuses a mean or a sum as a global average pool. A sum scales the input by the count."""
    codes, shape = _codes(chain, x), value(x).shape
    over = sorted(dim % len(shape) for dim in constant(dims, "dim"))
    kept = [dim for dim in range(len(shape)) if dim not in over]
    if chain.core.target is aten.sum.dim_IntList:
        count, scale = math.prod(int(shape[dim]) for dim in over), codes.qparams.scale
        scale = (
            chain.add(aten.mul.Tensor, scale, count) if isinstance(scale, Node) else scale * count
        )
        codes = replace(codes, qparams=replace(codes.qparams, scale=scale))
    if kept == [0, 1] and over == [2, 3]:

        def flattened(result: Node) -> Node:
            return chain.add(aten.flatten.using_ints, result, 1)

        chain.fuse(ADAPTIVE_AVG_POOL2D, codes, [1, 1], then=None if keepdim else flattened)
        return
    # Reshape to [N, C, 1, L], where C is the last kept dimension and L is all the reduced ones.
    data = chain.add(aten.permute.default, codes.data, [*kept, *over])
    data = chain.add(aten.flatten.using_ints, data, len(kept), -1)
    for _ in range(2 - len(kept)):
        data = chain.add(aten.unsqueeze.default, data, 0)
    data = to_planes(chain, chain.add(aten.flatten.using_ints, data, 0, -3))
    dims = range(len(shape)) if keepdim else kept
    sizes = [chain.size(codes.data, dim) if dim in kept else 1 for dim in dims]

    def reshaped(result: Node) -> Node:
        return chain.add(aten.reshape.default, result, sizes)

    chain.fuse(ADAPTIVE_AVG_POOL2D, codes.with_data(data), [1, 1], then=reshaped)
