"""dq, dq → convolution → optional batch norm → epilogue → optional q

The pattern also absorbs zero padding before the convolution. In 2-D it absorbs a pixel shuffle
after it, wherever the shuffle commutes with the rest of the chain.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from inductor_patterns.chain import Chain, follower
from inductor_patterns.channels import BATCH_NORMS, absorb_affine, absorb_leaky_factors
from inductor_patterns.declining import Declined, constant, require
from inductor_patterns.epilogue import absorb_epilogue
from inductor_patterns.operands import codes_behind, keeps_codes, result_qparams, skip_copies
from inductor_patterns.planes import (
    along_axes,
    depth_taps,
    from_planes,
    residual_in_planes,
    stacked,
    to_planes,
)
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE, aten, fill_of
from qops.graphs.nodes import arguments, value
from qops.ops.conv import CONV2D, CONVOLUTIONS, four_sides
from qops.spec.values import NO_EPILOGUE, Epilogue, QTensor

_SHUFFLE = (aten.pixel_shuffle.default,)


@dataclass(frozen=True)
class Geometry:
    """A convolution's parameters, by spatial axis. `padding` lists all starts, then all ends."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int


def in_planes(chain: Chain, x: QTensor, weight: QTensor, geometry: Geometry) -> list[Any]:
    """Returns `x`, `weight`, stride, padding, dilation and groups for an equivalent `CONV2D`.

    A 1-D convolution gets a height of 1. In 3-D, the taps along the depth become input channels.
    """
    stride, padding, dilation, groups = vars(geometry).values()
    if len(stride) == 1:
        images = [each.with_data(to_planes(chain, each.data)) for each in (x, weight)]
        return [*images, [1, *stride], [0, padding[0], 0, padding[1]], [1, *dilation], groups]
    if len(stride) == 3:
        size = int(value(weight.data).shape[2])
        taps = depth_taps(chain, x, size, stride[0], padding[::3], dilation[0])
        taps = [chain.add(aten.unflatten.int, tap, 4, [groups, -1]) for tap in taps]
        data = chain.add(aten.flatten.using_ints, stacked(chain, x, taps, 5), 4, 5)
        data = chain.add(aten.flatten.using_ints, data, 0, 1)
        x = x.with_data(chain.add(aten.permute.default, data, [0, 3, 1, 2]))
        filters = chain.add(aten.transpose.int, weight.data, 1, 2)
        weight = weight.with_data(chain.add(aten.flatten.using_ints, filters, 1, 2))
        padding = [*padding[1:3], *padding[4:]]
    return [x, weight, stride[-2:], padding, dilation[-2:], groups]


def _unpadded(chain: Chain, x: Any, padding: list[int]) -> tuple[QTensor, list[int]]:
    """The input's codes and the total padding, with a preceding zero pad folded into `padding`."""
    with suppress(Declined):
        outer = codes_behind(x, "input")
        require(outer.data.target in QUANTIZE and not outer.views, "no padding")
        pad, copies = skip_copies(arguments(outer.data)[0])
        require(fill_of(pad) == 0, "no padding")
        source, amounts = arguments(pad)[:2]
        inner, rounding = codes_behind(source, "input"), result_qparams(outer.data)
        kept = keeps_codes(inner.qparams, rounding) and keeps_codes(outer.qparams, rounding)
        amounts = [*amounts, *[0] * (len(padding) - len(amounts))]
        is_fixed = all(isinstance(each, int) and 0 <= each < 2**16 for each in amounts)
        require(kept and is_fixed and not any(amounts[len(padding) :]), "other padding")
        codes, amounts = chain.codes(source, "input"), amounts[: len(padding)]
        chain.sources += [*outer.path, outer.data, *copies, pad]
        more = [*amounts[-2::-2], *amounts[::-2]]
        return codes, [a + b for a, b in zip(padding, more, strict=True)]
    return chain.codes(x, "input"), padding


def _absorb_float_shuffle(chain: Chain, epilogue: Epilogue) -> tuple[int, Epilogue]:
    """Absorbs a pixel shuffle and the epilogue after it. With no shuffle, the factor is 1."""
    path = follower(chain.last, _SHUFFLE)
    if not path:
        return 1, epilogue
    chain.absorbed += path
    factor, had_slope = constant(arguments(path[-1])[1], "factor"), epilogue.slope is not None
    epilogue = absorb_epilogue(chain, epilogue)
    slope: Any = epilogue.slope
    if slope is not None and not had_slope and value(slope).numel() > 1:
        slope = chain.add(aten.repeat_interleave.self_int, slope, factor**2)
    return factor, replace(epilogue, slope=slope)


def _absorb_quantized_shuffle(chain: Chain) -> int:
    """Absorbs dq → pixel shuffle → q if that changes no code. Returns the factor, or else 1."""
    path = follower(chain.last, DEQUANTIZE)
    shuffle = path and follower(path[-1], _SHUFFLE)
    quantize = shuffle and follower(shuffle[-1], QUANTIZE)
    if not quantize:
        return 1
    try:
        read = codes_behind(path[-1], "input")
        kept = read.axis is None and keeps_codes(chain.out, read.qparams)
        if not kept or not keeps_codes(chain.out, result_qparams(quantize[-1])):
            return 1
    except Declined:
        return 1
    chain.absorbed += [*path, *shuffle, *quantize]
    return constant(arguments(shuffle[-1])[1], "factor")


@pattern(Stage.PRODUCT, CONVOLUTIONS, through=BATCH_NORMS)
def convolution(
    chain: Chain,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> None:
    rank = value(weight).dim() - 2
    stride, dilation = along_axes(stride, rank, "stride"), along_axes(dilation, rank, "dilation")
    if isinstance(padding, str):
        sides = four_sides(padding, list(map(int, value(weight).shape[2:])), dilation)
        padding = sides if padding == "same" else [0] * 2 * rank
    else:
        padding = along_axes(padding, rank, "padding") * 2
    codes, padding = _unpadded(chain, x, padding)
    filters = chain.codes(weight, "weight", channel_axis=-2 - rank)
    geometry = Geometry(stride, padding, dilation, constant(groups, "groups"))

    shuffle, affine = 1, absorb_affine(chain, bias)
    epilogue = absorb_epilogue(chain, NO_EPILOGUE, scales_residual=True, broadcasts=rank == 2)
    # The fused op adds its residual after the shuffle, so it cannot take a shuffle that follows
    # one.
    can_shuffle = epilogue.residual is None and rank == 2
    if can_shuffle:
        shuffle, epilogue = _absorb_float_shuffle(chain, epilogue)
    affine, epilogue = absorb_leaky_factors(chain, affine, epilogue, phases=shuffle**2)
    if not chain.absorb_quantize().is_float and can_shuffle and shuffle == 1:
        shuffle = _absorb_quantized_shuffle(chain) if epilogue.residual is None else 1
    image, filters, *window = in_planes(chain, codes, affine.scaled(chain, filters), geometry)
    then = None if rank == 2 else lambda planes: from_planes(chain, planes, codes.data)
    ending = shuffle, residual_in_planes(chain, epilogue)
    chain.fuse(CONV2D, image, filters, affine.offsets, *window, *ending, then=then)
