"""Reshapes pointwise operands of any rank to the four dimensions that the kernel takes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from qops.spec.values import Epilogue, QTensor
from qops.triton.pointwise import pointwise_4d

_KERNEL_RANK = 4
_MAX_CALLS = 64  # Beyond this many launches, the operands are copied instead.


def _merge_dimensions(tensors: Sequence[Tensor], order: Sequence[int]) -> list[Tensor]:
    """Views of same-shaped tensors with dimensions in `order`, merged where all strides allow."""
    sizes: list[int] = []
    strides: list[list[int]] = []
    for dim in order:
        size, steps = tensors[0].shape[dim], [tensor.stride(dim) for tensor in tensors]
        if size == 1:
            continue
        if sizes and strides[-1] == [step * size for step in steps]:
            size *= sizes.pop()
            strides.pop()
        sizes.append(size)
        strides.append(steps)
    return [t.as_strided(sizes, [steps[i] for steps in strides]) for i, t in enumerate(tensors)]


def _for_few_calls(tensors: list[Tensor]) -> list[Tensor]:
    """Moves the shortest dimensions to the front, since each of their indices costs a launch.

    If there would still be too many launches, it makes the inputs contiguous instead.
    """
    out, *operands = tensors
    *others, last = range(out.dim())
    looped = sorted(others, key=out.size)[: out.dim() - _KERNEL_RANK]
    if math.prod(map(out.size, looped)) > _MAX_CALLS:
        return _merge_dimensions([out, *(t.contiguous() for t in operands)], range(out.dim()))
    order = [*looped, *(dim for dim in others if dim not in looped), last]
    return [t.permute(order) for t in tensors]


def pointwise(
    x: QTensor,
    factor: QTensor | None,
    epilogue: Epilogue,
    out: QTensor,
    table: Sequence[int] | None = None,
) -> None:
    """Broadcasts the operands, merges their dimensions, and loops over any beyond the last four."""
    residual, slope, rank = epilogue.residual, epilogue.slope, out.data.dim()
    tensors = {"out": out.data, "x": x.data}
    if factor is not None:
        tensors["factor"] = factor.data
    if residual is not None:
        tensors["residual"] = residual.data
    if slope is not None:
        tensors["slope"] = slope.reshape([-1] + [1] * (rank - 2) if rank else [])
    order = sorted(range(rank), key=out.data.stride, reverse=True)
    merged = _merge_dimensions([t.expand(out.data.shape) for t in tensors.values()], order)
    if merged[0].dim() > _KERNEL_RANK:
        merged = _for_few_calls(merged)
    new_axes = (None,) * (_KERNEL_RANK - merged[0].dim())
    for index in itertools.product(*map(range, merged[0].shape[:-_KERNEL_RANK])):
        views = {name: t[index + new_axes] for name, t in zip(tensors, merged, strict=True)}
        pointwise_4d(
            x.with_data(views["x"]),
            factor and factor.with_data(views["factor"]),
            replace(
                epilogue,
                residual=residual and residual.with_data(views["residual"]),
                slope=views.get("slope"),
            ),
            out.with_data(views["out"]),
            table,
        )
