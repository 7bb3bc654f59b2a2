"""Expresses 1-D and 3-D ops through the kernels, which take 2-D images ("planes") only."""

from dataclasses import replace
from typing import Any

from inductor_patterns.chain import Chain
from inductor_patterns.declining import constant, require
from inductor_patterns.targets import aten
from qops.graphs.nodes import per_axis, value
from qops.ops.cat import CAT
from qops.ops.pad import PAD
from qops.spec.values import Epilogue, QTensor


def along_axes(argument: Any, rank: int, name: str) -> list[int]:
    """A constant argument, such as a stride, as a list with one entry for each spatial axis."""
    return per_axis(constant(argument, name), rank)


def to_planes(chain: Chain, data: Any) -> Any:
    """Reshapes [N, C, L] to [N, C, 1, L], and [N, C, D, H, W] to [N·D, C, H, W]."""
    if (rank := value(data).dim()) == 5:
        return chain.add(aten.flatten.using_ints, chain.add(aten.transpose.int, data, 1, 2), 0, 1)
    return chain.add(aten.unsqueeze.default, data, 2) if rank == 3 else data


def from_planes(chain: Chain, planes: Any, like: Any) -> Any:
    """The inverse of `to_planes`, which restores the rank and the batch size of `like`."""
    if (rank := value(like).dim()) == 5:
        split = chain.add(aten.unflatten.int, planes, 0, [chain.size(like, 0), -1])
        return chain.add(aten.transpose.int, split, 1, 2)
    return chain.add(aten.squeeze.dim, planes, 2) if rank == 3 else planes


def residual_in_planes(chain: Chain, epilogue: Epilogue) -> Epilogue:
    """Applies `to_planes` to the residual, which must have the result's full shape."""
    if (residual := epilogue.residual) is None:
        return epilogue
    return replace(epilogue, residual=residual.with_data(to_planes(chain, residual.data)))


def along_depth(chain: Chain, planes: Any, like: Any) -> tuple[Any, list[Any]]:
    """Reshapes [N·D, C, H, W] to [N, C, D, H·W], for a second 2-D pass along the depth.

    Also returns [H, W], to unflatten the result of that pass.
    """
    sides = [chain.size(planes, dim) for dim in (2, 3)]
    return chain.add(aten.flatten.using_ints, from_planes(chain, planes, like), 3, 4), sides


def depth_taps(
    chain: Chain, x: QTensor, size: int, stride: int, padding: list[int], gap: int
) -> list[Any]:
    """For each tap of a window along the depth, the slice of `x` that it reads: [N, D', H, W, C].

    `gap` is the window's dilation.
    """
    require(isinstance(x.qparams.scale, float), "its input's scale is a tensor")
    data = chain.add(aten.permute.default, x.data, [0, 2, 3, 4, 1])
    if any(padding):
        amounts = [0] * 6 + padding
        data = chain.step(PAD, x.with_data(data), amounts, "constant", 0.0, out=x.qparams)
    ends = [(tap + 1 - size) * gap or None for tap in range(size)]
    return [chain.add(aten.slice.Tensor, data, 1, i * gap, e, stride) for i, e in enumerate(ends)]


def stacked(chain: Chain, x: QTensor, taps: list[Any], dim: int) -> Any:
    """Concatenates `taps`, which are slices of the codes of `x`, along `dim`."""
    if len(taps) == 1:
        return taps[0]
    return chain.step(CAT, list(map(x.with_data, taps)), [None] * len(taps), dim, out=x.qparams)
