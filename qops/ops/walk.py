"""The op that runs a walk: several layers fused into one GPU kernel, as `qops.spec.walk` plans.

Only the graph rewrites call this op and the variants that feed it, and no saved program holds them.
"""

import functools
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, Protocol

import torch
from torch import Tensor

from qops.ops.cat import CAT
from qops.ops.conv import CONV2D
from qops.ops.grid_sample import GRID_SAMPLE
from qops.ops.lookup import LOOKUP
from qops.ops.norm import GROUP_NORM
from qops.ops.pad import PAD
from qops.ops.pointwise import POINTWISE
from qops.ops.pool import ADAPTIVE_AVG_POOL2D, ADAPTIVE_MAX_POOL2D, POOL2D
from qops.ops.providers import triton_kernels
from qops.ops.replay import Replay
from qops.ops.schema import register
from qops.ops.shuffle import PIXEL_SHUFFLE, PIXEL_UNSHUFFLE
from qops.ops.upsample import UPSAMPLE, resampling_of
from qops.spec.values import Resize
from qops.spec.walk import RUN, Plan, parse_plan


class Kernels(Protocol):
    def walk(
        self, plan: Plan, tensors: Sequence[Tensor], numbers: Sequence[float], pixels: Sequence[int]
    ) -> None:
        """Runs `plan` over the (N, H, W) `pixels`. The last of `tensors` receive its results."""


def _pixels(plan: Plan, tensors: Sequence[Tensor]) -> tuple[Any, Any, Any]:
    """The batch, the height and the width that the walk covers, before any pixel shuffle."""
    step = plan.steps[plan.measure]
    batch, _, *sizes = tensors[step.slot].shape
    if step.product is None:
        return batch, sizes[0], sizes[1]
    axes = zip(sizes, *astuple(step.product.window), step.product.padding, strict=True)
    height, width = (
        (size + before + after - gap * (taps - 1) - 1) // stride + 1
        for size, taps, stride, before, gap, after in axes
    )
    return batch, height, width


def _allocate(tensors: Sequence[Tensor], numbers: Sequence[float], text: str) -> list[Tensor]:
    plan, results = parse_plan(text), []
    batch, height, width = _pixels(plan, tensors)
    stores = [step for step in plan.steps if step.op == "store"]
    for step, result in zip(stores, plan.results, strict=True):
        r, dtype = step.frame.shuffle, getattr(torch, result.dtype)
        form = torch.channels_last if result.channels_last else torch.contiguous_format
        shape = batch, step.size, height * r, width * r
        results.append(
            torch.empty(shape, dtype=dtype, device=tensors[0].device, memory_format=form)
        )
    return results


def _with_steps(
    plan: Plan, tensors: Sequence[Tensor], numbers: Sequence[float], pixels: Sequence[int]
) -> list[float]:
    """`numbers`, with each resize's scale factors replaced by source pixels per result pixel."""
    found = list(numbers)
    for step in (each for each in plan.steps if each.op == "resize"):
        x, (down, across) = tensors[step.slot], (plan.steps[i].slot for i in step.reads[:2])
        size = pixels[1] * step.frame.shuffle, pixels[2] * step.frame.shuffle
        factors = (numbers[down], numbers[across]) if numbers[down] else None
        resize = Resize("bilinear", None if factors else size, factors, step.name == "corners")
        result = torch.empty(*x.shape[:2], *size, device="meta")
        found[down], found[across] = resampling_of(resize, x, result).steps
    return found


def _run(tensors: Sequence[Tensor], numbers: Sequence[float], text: str) -> list[Tensor]:
    plan, results = parse_plan(text), _allocate(tensors, numbers, text)
    if results[0].numel():
        kernels: Kernels = triton_kernels()
        pixels = _pixels(plan, tensors)
        kernels.walk(
            plan, [*tensors, *results], _with_steps(plan, tensors, numbers, pixels), pixels
        )
    return results


_REPLAY = Replay("_walk", ["Tensor[]", "float[]", "str"])
WALK = register(
    "_walk(Tensor[] tensors, float[] numbers, str plan) -> Tensor[]",
    _allocate,
    _REPLAY.kernel(_run),
    is_native=False,
)
WALK.site = functools.cache(functools.partial(_REPLAY.site, WALK))

# For each op that gives an image, the variant that pads its result's channels as a walk needs them.
FEEDERS = {
    op.overload: op.variant(f"_feeding_{op.name}", word=RUN)
    for op in (
        *(CAT, CONV2D, GRID_SAMPLE, GROUP_NORM, LOOKUP, PAD, POINTWISE, UPSAMPLE),
        *(ADAPTIVE_AVG_POOL2D, ADAPTIVE_MAX_POOL2D, POOL2D, PIXEL_SHUFFLE, PIXEL_UNSHUFFLE),
    )
}
