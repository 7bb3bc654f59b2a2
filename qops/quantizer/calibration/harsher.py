"""Copies of calibration's pictures with the hard edges of text and line art, which photos lack."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.quantizer.internals import pytree
from qops.quantizer.watching import Visit

_EDGES = 0.15  # The share of the pixels that become lines.


def _softened(image: Tensor) -> Tensor:
    """Some trained nets blow up on lines that no lens or resize has smoothed."""
    taps = image.new_tensor([1, 6, 1]) / 8
    planes = F.pad(image.flatten(0, 1)[:, None], [1] * 4, "replicate")
    return F.conv2d(planes, (taps[:, None] * taps)[None, None]).view_as(image)


def _drawings(image: Tensor) -> list[Tensor]:
    """In 0..1: its outlines on white, the same on black, and its outlines in pure colours."""
    detail = image - F.avg_pool2d(F.pad(image, [2] * 4, "replicate"), 5, 1)
    grey = detail.mean(1, keepdim=True)
    count = max(int(_EDGES * grey[0].numel()), 1)
    lines = grey <= grey.flatten(1).kthvalue(count).values.view(-1, 1, 1, 1)
    colours = image > image.mean(1, keepdim=True)
    found = (~lines, lines, ~lines | colours)
    return [_softened(each.expand_as(image).to(image.dtype)) for each in found]


def harsher(visits: list[Visit]) -> list[Visit]:
    """The visits with drawings in place of each batch of images, between the same extremes."""

    def is_image(leaf: object) -> bool:
        is_batch = isinstance(leaf, Tensor) and leaf.ndim == 4 and leaf.is_floating_point()
        return is_batch and leaf.shape[1] <= 4 < min(leaf.shape[2:])  # type: ignore[attr-defined]

    found = []
    flat = [pytree.tree_flatten(visit.call) for visit in visits]
    for position, first in enumerate(flat[0][0]):
        if not is_image(first):
            continue
        alike = [i for i, (_, form) in enumerate(flat) if form == flat[0][1]]
        low, high = torch.cat([flat[i][0][position].flatten() for i in alike]).aminmax()
        for i in alike:
            leaves = list(flat[i][0])
            drawings = _drawings(leaves[position].float())
            leaves[position] = (low + (high - low) * drawings[i % len(drawings)]).to(first.dtype)
            found.append(Visit(visits[i].path, pytree.tree_unflatten(leaves, flat[i][1])))
    return found
