"""dq or float → interpolate → epilogue → optional q"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from inductor_patterns.chain import Chain
from inductor_patterns.epilogue import absorb_epilogue
from inductor_patterns.internals import statically_known_true
from inductor_patterns.nodes import arguments, constant, require, value
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import RESIZES, aten, is_fused
from qops.ops.upsample import UPSAMPLE
from qops.ops.values import NO_EPILOGUE, QTensor, Resize


def _resize_of(node: Node) -> Resize:
    mode = RESIZES[node.target]
    _, size, *rest = arguments(node)
    align_corners = rest.pop(0) if mode == "bilinear" else False
    if len(rest) == 2:
        # This overload's scales steer the sampling without deciding the size.
        require(rest == [None, None], "it has both a size and scales; use interpolate")
    factors = constant(rest[0], "scale factor")
    return Resize(mode, size and (size[0], size[1]), factors and tuple(factors), align_corners)


def _layout_picks_pixels(node: Node, resize: Resize) -> bool:
    """Eager's CPU kernels disagree where a fractional factor happens to keep or double a size."""
    before, after = value(arguments(node)[0]), value(node)
    if resize.mode != "nearest" or resize.scale_factors is None or before.device.type != "cpu":
        return False
    axes = zip(resize.scale_factors, before.shape[2:], after.shape[2:], strict=True)
    return any(
        ratio < factor < ratio + 1 and not statically_known_true(target != ratio * source)
        for factor, source, target in axes
        for ratio in (1, 2)
    )


def resized_operand(chain: Chain, node: Node) -> tuple[QTensor, Resize]:
    """The input and the parameters of the interpolation `node`."""
    source, resize = arguments(node)[0], _resize_of(node)
    x = chain.operand(source, "input")
    if _layout_picks_pixels(node, resize):
        channels_last = value(source).is_contiguous(memory_format=torch.channels_last)
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        x = replace(x, data=chain.add(aten.clone.default, x.data, memory_format=memory_format))
    return x, resize


@pattern(Stage.MOVEMENT, *RESIZES)
def upsample(chain: Chain, source: Any, *_: Any) -> None:
    x, resize = resized_operand(chain, chain.core)
    epilogue = absorb_epilogue(chain, NO_EPILOGUE)
    out = chain.absorb_quantize()
    operands = [operand.qparams for operand in (x, epilogue.residual) if operand is not None]
    require(
        not all(qparams.is_float for qparams in (*operands, out))
        or any(is_fused(neighbour) for neighbour in (source, *chain.last.users)),
        "neither its input nor its result is quantized",
    )
    chain.fuse(UPSAMPLE, x, resize, epilogue)
