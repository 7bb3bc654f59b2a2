"""dq, dq → conv2d → epilogue → optional q, with a pixel shuffle anywhere that it commutes"""

from dataclasses import replace
from typing import Any

from inductor_patterns.chain import Chain, follower
from inductor_patterns.epilogue import absorb_epilogue
from inductor_patterns.nodes import Declined, arguments, constant, require, value
from inductor_patterns.operands import codes_behind, keeps_codes, result_qparams
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE, aten
from qops.ops.conv import CONV2D, four_sides
from qops.ops.values import NO_EPILOGUE, Epilogue

_SHUFFLE = (aten.pixel_shuffle.default,)


def height_and_width(argument: Any, name: str) -> list[int]:
    sizes = constant(argument, name)
    sizes = sizes if isinstance(sizes, list) else [sizes]
    return sizes * 2 if len(sizes) == 1 else sizes


def _absorb_float_shuffle(chain: Chain, epilogue: Epilogue) -> tuple[int, Epilogue]:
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
    """dq → shuffle → q, where neither changes a code."""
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


@pattern(Stage.PRODUCT, aten.conv2d.default, aten.conv2d.padding)
def conv2d(
    chain: Chain,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> None:
    require(value(weight).dim() == 4, "qops has two-dimensional convolutions only")
    require(value(x).dim() == 4, "its input has no batch dimension; add one")
    operands = chain.codes(x, "input"), chain.codes(weight, "weight", channel_axis=-4), bias
    stride, dilation = height_and_width(stride, "stride"), height_and_width(dilation, "dilation")
    if not isinstance(padding, str):
        padding = height_and_width(padding, "padding")
    kernel = [int(size) for size in value(weight).shape[2:]]
    geometry = stride, four_sides(padding, kernel, dilation), dilation, constant(groups, "groups")

    shuffle, epilogue = 1, absorb_epilogue(chain, NO_EPILOGUE, scales_residual=True)
    # The op adds its residual after the shuffle, so one from before it keeps them apart.
    can_shuffle = epilogue.residual is None
    if can_shuffle:
        shuffle, epilogue = _absorb_float_shuffle(chain, epilogue)
    if not chain.absorb_quantize().is_float and can_shuffle and shuffle == 1:
        shuffle = _absorb_quantized_shuffle(chain) if epilogue.residual is None else 1
    chain.fuse(CONV2D, *operands, *geometry, shuffle, epilogue)


@pattern(Stage.PRODUCT, aten.convolution.default)
def convolution(chain: Chain, *args: Any) -> None:
    x, weight, bias, stride, padding, dilation, transposed, _, groups = args
    require(not transposed, "qops has no transposed convolution")
    conv2d(chain, x, weight, bias, stride, padding, dilation, groups)
