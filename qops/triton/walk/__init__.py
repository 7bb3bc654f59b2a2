"""Launches a walk, which is several layers fused into one kernel: see `qops.spec.walk`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from qops.spec.walk import RUN, Plan, Step
from qops.triton import devices, tiles
from qops.triton.launch import at_once, launch
from qops.triton.repack import pack_image, prepare_filters
from qops.triton.views import View, view_of, with_pitch
from qops.triton.walk.kernel import walk_kernel

Pixels = tuple[int, int, int]

_ON_TENSORS = ("vector", "filters", "load", "store", "product", "resize")


def _in_runs(x: Tensor) -> Tensor:
    """`x` as aligned channels-last with its channels padded to `RUN`, copied only if needed."""
    steps = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]
    fits = x.shape[1] % RUN == 0 and x.stride(1) == 1 and x.data_ptr() % 16 == 0
    return x if fits and sum(step % RUN for step in steps) == 1 else pack_image(x, 1, RUN)


def _prepared(steps: dict[int, Step], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Replaces the raw weights in `tensors` by packed filters and sums, in one launch each."""
    made, prepared = dict[Any, Any](), list(tensors)
    for slot, step in steps.items():
        if step.op == "filters" or step.name == "sums":
            weight = tensors[slot]
            if (key := id(weight)) not in made:
                made[key] = prepare_filters(weight, True, True, RUN)
            prepared[slot] = made[key][step.name == "sums"]
    return prepared


def _view(step: Step, tensor: Tensor, pixels: Pixels) -> View:
    """The view through which `step` reads or writes `tensor`."""
    if step.op == "filters":
        return view_of(tensor.contiguous(), fixed=True)
    if step.op == "vector":
        length = step.frame.channels // step.size
        return view_of(tensor.reshape(-1).expand(length), (None, 0, None, None), fixed=True)
    if step.op == "product":
        return with_pitch(view_of(_in_runs(tensor)))
    r = step.frame.shuffle
    shape = pixels[0], step.size, pixels[1] * r, pixels[2] * r
    image = tensor if step.op == "resize" else tensor.expand(shape)
    return with_pitch(view_of(image)) if image.stride(1) == 1 else view_of(image)


def walk(plan: Plan, tensors: Sequence[Tensor], numbers: Sequence[float], pixels: Pixels) -> None:
    steps = {step.slot: step for step in plan.steps if step.op in _ON_TENSORS and step.slot >= 0}
    steps |= {step.low_slot: step for step in plan.steps if step.low_slot >= 0}
    if not plan.is_prepared:
        tensors = _prepared(steps, tensors)
    views = tuple(_view(steps[slot], tensor, pixels) for slot, tensor in enumerate(tensors))
    sources = tuple(size for slot in sorted(steps) for size in _source(steps[slot], tensors[slot]))
    device, length = tensors[0].device, pixels[0] * pixels[2]
    tile = tiles.walking(devices.describe(device), plan)
    given = views, tuple(map(float, numbers)), sources, _unspecialized(pixels)
    wide = any(view.wide.value for view in views)
    room = at_once(walk_kernel, tile, device, *given, 1, wide, plan)
    band = tiles.rows_of_walk(tile, room, length, pixels[1])
    programs = tile.programs(length, 1) * -(-pixels[1] // band)
    launch(walk_kernel, programs, tile, device, *given, band, wide, plan)


def _unspecialized(sizes: Sequence[int]) -> tuple[int, ...]:
    """Encodes each size as `2 * size + 1`, which the kernel decodes with a shift.

    Triton specializes on integers in a tuple that are 1 or multiples of 16, and would recompile.
    """
    return tuple(2 * size + 1 for size in sizes)


def _source(step: Step, tensor: Tensor) -> Sequence[int]:
    """The encoded height and width of the input of a product or a resize.

    Other steps get 1s as placeholders, which Triton turns into constants rather than arguments.
    """
    return _unspecialized(tensor.shape[2:]) if step.op in ("product", "resize") else (1, 1)
