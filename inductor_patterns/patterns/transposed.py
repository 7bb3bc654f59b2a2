"""dq, dq → transposed convolution → epilogue → optional q

The outputs at one offset modulo the stride form a "phase". Each phase is an ordinary convolution
with a subset of the kernel's taps. One convolution computes all phases as extra channels, and a
pixel shuffle interleaves them.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from inductor_patterns.chain import MULTIPLY_ADDS, Chain
from inductor_patterns.channels import absorb_affine, absorb_leaky_factors
from inductor_patterns.declining import constant, require
from inductor_patterns.epilogue import (
    absorb_activation,
    absorb_epilogue,
    absorb_gain,
    absorb_slope,
)
from inductor_patterns.operands import codes_behind
from inductor_patterns.patterns.conv import Geometry, convolution, in_planes
from inductor_patterns.planes import along_axes, from_planes, residual_in_planes
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import RESHAPES, aten
from qops.graphs.nodes import arguments, example, value
from qops.ops.conv import ANY_CONVOLUTION, CONV2D, TRANSPOSED
from qops.spec.values import NO_EPILOGUE, QParams, QTensor


@dataclass(frozen=True)
class _Axis:
    """One spatial axis, as a convolution with `taps` taps for each of `stride` phases.

    Attributes:
        spread: The original dilation, applied by putting zeros between the kernel's taps. With a
            stride of 1 this is 1, and `dilation` holds it instead.
        lead: The number of zeros that are put before the kernel's taps.
        padding: The ordinary convolution's padding, at the start and at the end.
        crop: The elements to drop from the shuffled result, at the start and at the end.
    """

    stride: int
    taps: int
    spread: int
    dilation: int
    lead: int
    padding: tuple[int, int]
    crop: tuple[int, int]


def _axis(size: int, stride: int, padding: int, extra: int, gap: int) -> _Axis:
    """Plans one axis from its kernel size, stride, padding, output padding and dilation."""
    span = (size - 1) * gap + 1
    reach = -(-span // stride)
    # Leading zeros round the padding up to a multiple of the stride, which avoids cropping the
    # start. They are added only if that takes no extra tap.
    lead = -padding % stride if span + -padding % stride <= reach * stride else 0
    before = max(reach - 1 - (padding + lead) // stride, 0)
    start = padding + lead - stride * (reach - 1 - before)
    # For n inputs, (n - 1) * stride + length results are needed.
    length = start + span + extra - 2 * padding
    after = max(-(-length // stride) - before + reach - 2, 0)
    end = (before + after - reach + 2) * stride - length
    gaps = (size, 1, gap) if stride == 1 else (reach, gap, 1)
    return _Axis(stride, *gaps, lead, (before, after), (start, end))


def _repeated(chain: Chain, vector: Any, times: int, inner: bool = True) -> Any:
    """Repeats each element of `vector`, or tiles the whole vector if `inner` is False.

    Numbers, None and one-element tensors are returned as they are.
    """
    if not isinstance(vector, Node) or value(vector).numel() == 1 or times == 1:
        return vector
    column = chain.add(aten.unsqueeze.default, vector, int(inner))
    wide = chain.add(aten.expand.default, column, [-1, times] if inner else [times, -1])
    return chain.add(aten.reshape.default, wide, [-1])


def _with_channels(chain: Chain, qparams: QParams, times: int, inner: bool = True) -> QParams:
    """Repeats per-channel scales and zero points, for a weight with `times` as many filters."""
    scale, zero = (_repeated(chain, v, times, inner) for v in (qparams.scale, qparams.zero_point))
    return replace(qparams, scale=scale, zero_point=zero)


def _stored_by_output(weight: Node, groups: int) -> Node | None:
    """The [out, in / groups, ...] tensor that `weight` is a view of, or None.

    The quantizer stores a grouped weight that way, so that each output channel has its own scale.
    """
    inputs, outputs, *kernel = value(weight).shape
    if (inputs, outputs) == (groups, 1):
        is_first = codes_behind(weight, "weight").axis == 0
        return weight if is_first else None
    swap: Any = weight.args[0] if weight.target in RESHAPES else None
    if not (swap and swap.target is aten.transpose.int and arguments(swap)[1:] == [1, 2]):
        return None
    split = swap.args[0]
    if split.target not in RESHAPES:
        return None
    wanted = (groups, outputs, inputs // groups, *kernel), (groups * outputs, inputs // groups)
    found = value(split).shape, value(split.args[0]).shape[:2]
    return split.args[0] if found == wanted else None


def _by_output(chain: Chain, weight: Node, groups: int) -> QTensor:
    """The weight's codes in an ordinary convolution's layout, [out, in / groups, ...]."""
    rank = value(weight).dim()
    if (stored := _stored_by_output(weight, groups)) is not None:
        while weight is not stored:
            chain.sources.append(weight)
            weight = weight.all_input_nodes[0]
        return chain.codes(stored, "weight", channel_axis=-rank)
    codes = chain.codes(weight, "weight", channel_axis=1 - rank)
    data = chain.add(aten.unflatten.int, codes.data, 0, [groups, -1])
    data = chain.add(aten.flatten.using_ints, chain.add(aten.transpose.int, data, 1, 2), 0, 1)
    return QTensor(data, _with_channels(chain, codes.qparams, groups, inner=False))


def _by_phase(chain: Chain, weight: QTensor, axes: list[_Axis]) -> QTensor:
    """Splits a weight [out, in, taps...] into one filter per phase: [out × phases, in, taps...]."""
    data: Any = weight.data
    zero: Any = weight.qparams.zero_point
    sizes = list(map(int, value(data).shape[2:]))
    has_gaps = any(a.taps * a.stride != n for a, n in zip(axes, sizes, strict=True))
    if has_gaps and isinstance(zero, Node):
        zero = chain.add(aten.to.dtype, zero, weight.qparams.dtype)
        zero = chain.add(aten.reshape.default, zero, [-1] + [1] * (len(axes) + 1))
    # The gaps must hold the zero point, so subtract it, pad with zeros and add it back. Byte
    # arithmetic wraps around, so the other codes come back unchanged.
    if centres := has_gaps and zero != 0:
        data = chain.add(aten.sub.Tensor, data, zero)
    for i, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
        behind = [0, 0] * (len(axes) - 1 - i)
        if axis.spread > 1:
            data = chain.add(aten.unsqueeze.default, data, 3 + i)
            data = chain.add(aten.constant_pad_nd.default, data, [*behind, 0, axis.spread - 1])
            data = chain.add(aten.flatten.using_ints, data, 2 + i, 3 + i)
        if any(ends := [axis.lead, axis.taps * axis.stride - axis.lead - size * axis.spread]):
            data = chain.add(aten.constant_pad_nd.default, data, [*behind, *ends])
    if centres:
        data = chain.add(aten.add.Tensor, data, zero)
    split = [n for axis in axes for n in (axis.taps, axis.stride)]
    data = chain.add(aten.reshape.default, data, [*map(int, value(data).shape[:2]), *split])
    taps = list(range(2, 2 + len(split), 2))
    if flipped := [dim for dim, axis in zip(taps, axes, strict=True) if axis.taps > 1]:
        data = chain.add(aten.flip.default, data, flipped)
    data = chain.add(aten.permute.default, data, [0, *(dim + 1 for dim in taps), 1, *taps])
    data = chain.add(aten.flatten.using_ints, data, 0, len(axes))
    return QTensor(data, _with_channels(chain, weight.qparams, math.prod(split[1::2])))


def _shuffled(chain: Chain, phases: Any, strides: list[int]) -> Any:
    """Interleaves the phases with reshapes, for strides that the kernel's 2-D shuffle cannot do."""
    rank = len(strides)
    data = chain.add(aten.unflatten.int, phases, 1, [-1, *strides])
    pairs = [dim for i in range(rank) for dim in (2 + rank + i, 2 + i)]
    data = chain.add(aten.permute.default, data, [0, *pairs, 1])
    for dim in range(1, 1 + rank):
        data = chain.add(aten.flatten.using_ints, data, dim, dim + 1)
    return chain.add(aten.permute.default, data, [0, 1 + rank, *range(1, 1 + rank)])


@pattern(Stage.PRODUCT, TRANSPOSED)
def transposed(chain: Chain, x: Any, weight: Any, bias: Any, *window: Any) -> None:
    stride, padding, extra, groups, dilation = window
    rank, groups = value(weight).dim() - 2, constant(groups, "groups")
    given = (along_axes(each, rank, "window") for each in (stride, padding, extra, dilation))
    axes = list(map(_axis, map(int, value(weight).shape[2:]), *given))
    strides, crops = [axis.stride for axis in axes], any(any(axis.crop) for axis in axes)
    codes, phases = chain.codes(x, "input"), math.prod(strides)
    filters, affine = _by_output(chain, weight, groups), absorb_affine(chain, bias)
    shuffle = strides[0] if rank == 2 and strides[0] == strides[1] else 1
    is_shuffled = shuffle**2 == phases

    if is_shuffled and not crops:
        epilogue = absorb_epilogue(chain, NO_EPILOGUE, broadcasts=rank == 2)
    else:
        epilogue = absorb_slope(chain, absorb_activation(chain, absorb_gain(chain, NO_EPILOGUE)), 1)
    affine, epilogue = absorb_leaky_factors(chain, affine, epilogue)
    filters, bias = _by_phase(chain, affine.scaled(chain, filters), axes), affine.offsets
    epilogue = replace(epilogue, slope=_repeated(chain, epilogue.slope, phases))
    chain.absorb_quantize()

    def finish(planes: Node) -> Node:
        result = from_planes(chain, planes, codes.data)
        result = result if is_shuffled else _shuffled(chain, result, strides)
        for dim, (start, end) in enumerate((axis.crop for axis in axes), 2):
            if start or end:
                result = chain.add(aten.slice.Tensor, result, dim, start, -end or None)
        return result

    sides = [axis.padding[end] for end in (0, 1) for axis in axes]
    geometry = Geometry([1] * rank, sides, [axis.dilation for axis in axes], groups)
    image, filters, *sliding = in_planes(chain, codes, filters, geometry)
    if bias is not None and value(bias).numel() == 1:
        bias = chain.add(aten.expand.default, bias, [phases])
    else:
        bias = _repeated(chain, bias, phases)
    ending = shuffle, residual_in_planes(chain, epilogue)
    then = None if rank == 2 and is_shuffled and not crops else finish
    node = chain.fuse(CONV2D, image, filters, bias, *sliding, *ending, then=then)
    # Report the original op's multiply-adds, which exclude the zeros added to the filters.
    node.meta[MULTIPLY_ADDS] = example(value(x).numel()) * example(value(weight).shape[1:].numel())


@pattern(Stage.PRODUCT, ANY_CONVOLUTION)
def any_convolution(chain: Chain, x: Any, weight: Any, bias: Any, *window: Any) -> None:
    stride, padding, dilation, is_transposed, extra, groups = window
    require(value(x).dim() == value(weight).dim(), "its input has no batch dimension; add one")
    if is_transposed:
        transposed(chain, x, weight, bias, stride, padding, extra, groups, dilation)
    else:
        convolution(chain, x, weight, bias, stride, padding, dilation, groups)
