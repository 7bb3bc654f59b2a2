"""dq or float → interpolate → epilogue → optional q"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from inductor_patterns.chain import Chain
from inductor_patterns.declining import Declined, constant, require
from inductor_patterns.epilogue import absorb_activation, absorb_epilogue
from inductor_patterns.planes import along_depth, from_planes, residual_in_planes, to_planes
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import RESIZES, aten, is_fused
from qops.graphs.nodes import arguments, value
from qops.ops.upsample import (
    BILINEAR,
    NEAREST,
    OTHER_BLENDS,
    OTHER_NEAREST,
    UPSAMPLE,
    may_ignore,
    resize_obstacle,
)
from qops.spec.values import BLENDING_MODES, FLOAT, NO_EPILOGUE, QTensor, Resize


def _resize_of(node: Node) -> Resize:
    """The parameters of the interpolation `node`, with an entry for each spatial axis."""
    if obstacle := resize_obstacle(node):
        raise Declined(obstacle)
    mode = RESIZES[node.target]
    _, size, *rest = arguments(node)
    align_corners = rest.pop(0) if mode in BLENDING_MODES else False
    factors = constant(rest[0], "scale factor")
    return Resize(mode, size and tuple(size), factors and tuple(factors), align_corners)


def _rearranged(resize: Resize, axes: tuple[int | None, int | None], kept_size: Any = 1) -> Resize:
    """A 2-D resize made of two `axes` of `resize`. None is an axis that stays at `kept_size`."""

    def pick(given: Any, idle: Any) -> Any:
        return given and tuple(idle if axis is None else given[axis] for axis in axes)

    return replace(
        resize, size=pick(resize.size, kept_size), scale_factors=pick(resize.scale_factors, 1.0)
    )


def _layout_picks_pixels(node: Node, resize: Resize) -> bool:
    """Whether the pixels that eager's nearest resize picks may depend on the input's layout.

    Its CPU kernels disagree where a fractional scale factor happens to keep or double a size.
    """
    before, after = value(arguments(node)[0]), value(node)
    if resize.mode != "nearest" or resize.scale_factors is None or before.device.type != "cpu":
        return False
    return may_ignore(resize.scale_factors, before.shape[2:], after.shape[2:])


def resized_operand(chain: Chain, node: Node) -> tuple[QTensor, Resize]:
    """The input and the parameters of the interpolation `node`."""
    source, resize = arguments(node)[0], _resize_of(node)
    x = chain.operand(source, "input")
    if _layout_picks_pixels(node, resize):
        channels_last = value(source).is_contiguous(memory_format=torch.channels_last)
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        x = replace(x, data=chain.add(aten.clone.default, x.data, memory_format=memory_format))
    return x, resize


@pattern(Stage.MOVEMENT, NEAREST, BILINEAR, OTHER_NEAREST, OTHER_BLENDS)
def upsample(chain: Chain, source: Any, *_: Any) -> None:
    (x, resize), rank = resized_operand(chain, chain.core), value(source).dim() - 2
    if rank == 3:
        epilogue = absorb_activation(chain, NO_EPILOGUE)
    else:
        epilogue = absorb_epilogue(chain, NO_EPILOGUE, broadcasts=rank == 2)
    out = chain.absorb_quantize()
    operands = [operand.qparams for operand in (x, epilogue.residual) if operand is not None]
    require(
        not all(qparams.is_float for qparams in (*operands, out))
        or any(is_fused(neighbour) for neighbour in (source, *chain.last.users)),
        "neither its input nor its result is quantized",
    )
    planes = x.with_data(to_planes(chain, x.data))
    if rank == 1:
        line = _rearranged(resize, (None, 0)), residual_in_planes(chain, epilogue)
        chain.fuse(UPSAMPLE, planes, *line, then=lambda node: from_planes(chain, node, x.data))
    elif rank == 2:
        chain.fuse(UPSAMPLE, x, resize, epilogue)
    else:
        # Resize the height and the width, then the depth. Interpolated values stay float in
        # between.
        between = FLOAT if resize.mode in BLENDING_MODES else x.qparams
        first = chain.step(UPSAMPLE, planes, _rearranged(resize, (1, 2)), NO_EPILOGUE, out=between)
        columns, sides = along_depth(chain, first, x.data)
        down = _rearranged(resize, (0, None), chain.size(columns, 3))

        def unflattened(result: Node) -> Node:
            return chain.add(aten.unflatten.int, result, 3, sides)

        chain.fuse(UPSAMPLE, QTensor(columns, between), down, epilogue, then=unflattened)
