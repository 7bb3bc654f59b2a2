"""Augments calibration images with what they may lack: the hard edges of text, and colour."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.quantizer.internals import pytree
from qops.quantizer.watching import Visit

_EDGES = 0.15  # The share of the pixels that become lines.
_GREY = 0.998  # An image counts as grey if its channels' correlations are all above this.


def _softened(image: Tensor) -> Tensor:
    """Blurs `image` slightly, since some trained nets blow up on perfectly sharp lines."""
    taps = image.new_tensor([1, 6, 1]) / 8
    planes = F.pad(image.flatten(0, 1)[:, None], [1] * 4, "replicate")
    return F.conv2d(planes, (taps[:, None] * taps)[None, None]).view_as(image)


def _drawings(image: Tensor) -> list[Tensor]:
    """Three line drawings of `image` in 0..1: black on white, white on black, colours on white."""
    detail = image - F.avg_pool2d(F.pad(image, [2] * 4, "replicate"), 5, 1)
    grey = detail.mean(1, keepdim=True)
    count = max(int(_EDGES * grey[0].numel()), 1)
    lines = grey <= grey.flatten(1).kthvalue(count).values.view(-1, 1, 1, 1)
    colours = image > image.mean(1, keepdim=True)
    found = (~lines, lines, ~lines | colours)
    return [_softened(each.expand_as(image).to(image.dtype)) for each in found]


def _is_image(leaf: Any) -> bool:
    is_batch = isinstance(leaf, Tensor) and leaf.ndim == 4 and leaf.is_floating_point()
    return is_batch and leaf.shape[1] <= 4 < min(leaf.shape[2:])


def _copies(visits: list[Visit], change: Callable[[list[Tensor]], list[Tensor]]) -> list[Visit]:
    """Copies of `visits` in which `change` has replaced the images of one argument at a time.

    `change` gets that argument from all visits, and may return an empty list to make no copies.
    """
    flat = [(visit.path, *pytree.tree_flatten(visit.call)) for visit in visits]
    alike, found = [each for each in flat if each[2] == flat[0][2]], []
    for position in range(len(flat[0][1]) if flat else 0):
        images = [leaves[position] for _, leaves, _ in alike]
        if all(map(_is_image, images)):
            changed = change([each.float() for each in images])
            for (path, leaves, form), new in zip(alike, changed, strict=False):
                given = [*leaves[:position], new.to(images[0].dtype), *leaves[position + 1 :]]
                found.append(Visit(path, pytree.tree_unflatten(given, form)))
    return found


def harsher(visits: list[Visit]) -> list[Visit]:
    """Copies of `visits` with line drawings in place of the images, over the same value range."""

    def draw(images: list[Tensor]) -> list[Tensor]:
        low, high = torch.cat([each.flatten() for each in images]).aminmax()
        return [low + (high - low) * _drawings(each)[i % 3] for i, each in enumerate(images)]

    return _copies(visits, draw)


def _is_grey(images: Tensor) -> bool:
    """Whether all images are grey. Correlation shows that even after per-channel normalization."""
    return images.shape[1] == 3 and all(
        float(each.flatten(1).corrcoef().min()) > _GREY for each in images
    )


def coloured(visits: list[Visit]) -> list[Visit]:
    """Tinted copies of `visits` if all their images are nearly grey, and otherwise none.

    Gains that were fitted to grey images alone would clip any colour.
    """

    def tint(image: Tensor) -> Tensor:
        return torch.stack([image[:, 0].flip(-1), image[:, 1], image[:, 2].flip(-2)], 1)

    return _copies(visits, lambda given: [*map(tint, given)] if all(map(_is_grey, given)) else [])
