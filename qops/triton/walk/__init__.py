"""Launches a walk: see `qops.spec.walk`."""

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

_ON_TENSORS = ("vector", "filters", "load", "store", "product")


def _in_runs(x: Tensor) -> Tensor:
    """`x`, or else a copy that is channels-last and padded as the filters are."""
    steps = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]
    fits = x.shape[1] % RUN == 0 and x.stride(1) == 1 and x.data_ptr() % 16 == 0
    return x if fits and sum(step % RUN for step in steps) == 1 else pack_image(x, 1, RUN)


def _prepared(steps: dict[int, Step], tensors: Sequence[Tensor]) -> list[Tensor]:
    """With packed filters and sums in place of each weight, for which that takes one launch."""
    made, prepared = dict[Any, Any](), list(tensors)
    for slot, step in steps.items():
        if step.op == "filters" or step.name == "sums":
            weight = tensors[slot]
            if (key := id(weight)) not in made:
                made[key] = prepare_filters(weight, True, True, RUN)
            prepared[slot] = made[key][step.name == "sums"]
    return prepared


def _view(step: Step, tensor: Tensor, pixels: Pixels) -> View:
    if step.op == "filters":
        return view_of(tensor.contiguous(), fixed=True)
    if step.op == "vector":
        length = step.frame.channels // step.size
        return view_of(tensor.reshape(-1).expand(length), (None, 0, None, None), fixed=True)
    if step.op == "product":
        return with_pitch(view_of(_in_runs(tensor)))
    r = step.frame.shuffle
    image = tensor.expand(pixels[0], step.size, pixels[1] * r, pixels[2] * r)
    return with_pitch(view_of(image)) if image.stride(1) == 1 else view_of(image)


def walk(plan: Plan, tensors: Sequence[Tensor], numbers: Sequence[float], pixels: Pixels) -> None:
    steps = {step.slot: step for step in plan.steps if step.op in _ON_TENSORS and step.slot >= 0}
    if not plan.is_prepared:
        tensors = _prepared(steps, tensors)
    views = tuple(_view(steps[slot], tensor, pixels) for slot, tensor in enumerate(tensors))
    sources = tuple(size for slot in sorted(steps) for size in _source(steps[slot], tensors[slot]))
    device, length = tensors[0].device, pixels[0] * pixels[2]
    tile = tiles.walking(devices.describe(device), plan)
    given = views, tuple(map(float, numbers)), sources, _unremarkable(pixels)
    wide = any(view.wide.value for view in views)
    room = at_once(walk_kernel, tile, device, *given, 1, wide, plan)
    band = tiles.rows_of_walk(tile, room, length, pixels[1])
    programs = tile.programs(length, 1) * -(-pixels[1] // band)
    launch(walk_kernel, programs, tile, device, *given, band, wide, plan)


def _unremarkable(sizes: Sequence[int]) -> tuple[int, ...]:
    """Twice each, plus 1. Triton would compile anew for a 1 or a multiple of 16 in a tuple."""
    return tuple(2 * size + 1 for size in sizes)


def _source(step: Step, tensor: Tensor) -> Sequence[int]:
    """The height and the width of a product's input. Triton passes no argument for a 1."""
    return _unremarkable(tensor.shape[2:]) if step.op == "product" else (1, 1)
