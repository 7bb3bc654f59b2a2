"""GPTQ (Frantar and others): rounds each weight up or down to minimize its layer's output error.

Weights are rounded one input at a time. Their errors are passed on to the weights of the
remaining inputs, according to how the inputs correlate on the calibration data.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import argument

# Layers with more inputs per output skip GPTQ, whose time and memory grow with the square.
LONGEST_SUM = 1536
# How many rows (patches or tokens) are taken from each sample. A layer with few inputs needs fewer.
_PIXELS, _FEWEST_PIXELS = 64, 8
_MOST_ROWS = 2**12
_FEWEST_ROWS = 32
_DAMPING = 0.01
# Extra damping, in proportion to the number of inputs per row seen.
_DISTRUST = 0.3
_BLOCK = 32  # Errors are passed on to this many inputs at once, in one matrix product.


def _round_in_turn(exact: Tensor, passed: Tensor, largest: int) -> Tensor:
    """Rounds `exact`, a weight [group, input, output] in units of its scales, input by input.

    `passed[g, i, j]` is the share of input j's error that goes to input i. The inner loop uses
    NumPy, whose small calls are several times as fast as PyTorch's.
    """
    errors = torch.zeros_like(exact)
    for first in range(0, exact.shape[1], _BLOCK):
        block = slice(first, first + _BLOCK)
        values = exact[:, block].numpy()
        wanted = (exact[:, block] + passed[:, block, :first] @ errors[:, :first]).numpy()
        low, high = (way(values).clip(-largest, largest) for way in (np.floor, np.ceil))
        own, weights = errors[:, block].numpy(), passed[:, block, block].numpy()
        for i in range(values.shape[1]):
            codes = np.rint(wanted[:, i] + (weights[:, i : i + 1, :i] @ own[:, :i])[:, 0])
            own[:, i] = values[:, i] - np.minimum(np.maximum(codes, low[:, i]), high[:, i])
    return (exact - errors).round()


class Moments:
    """Accumulates GPTQ's Hessian for one layer: XᵀX of sampled inputs, as [group, input, input]."""

    def __init__(self, layer: Node, shape: torch.Size) -> None:
        self.layer, self.shape, self.depth = layer, shape, shape[1:].numel()
        self.sums: Any = 0
        self.rows, self.waiting, self.is_full = 0, list[Tensor](), False
        self.random = torch.Generator().manual_seed(0)
        self.windows: tuple[Any, Tensor] | None = None

    def _pick(self, count: int, among: int) -> Tensor:
        if among > 16 * count:  # Shuffling them all would take longer than the layer.
            return torch.randint(among, (count,), generator=self.random, device="cpu")
        return torch.randperm(among, generator=self.random, device="cpu")[:count]

    def _windows(self, sizes: torch.Size) -> Tensor:
        """For randomly chosen windows, the flat pixel index under each tap, or -1 for padding."""
        rank, padding, dilation = len(sizes), argument(self.layer, 4), argument(self.layer, 5)
        gaps = list(dilation) * (rank // len(dilation))
        spans = [(n - 1) * gap + 1 for n, gap in zip(self.shape[2:], gaps, strict=True)]
        if isinstance(padding, str):
            padding = [span // 2 * (padding == "same") for span in spans]
        sides = [side for side in list(padding)[::-1] * (rank // len(padding)) for _ in range(2)]
        places = F.pad(torch.arange(sizes.numel(), device="cpu").view(sizes), sides, value=-1)
        for axis, (span, gap) in enumerate(zip(spans, gaps, strict=True)):
            places = places.unfold(axis, span, 1)[..., ::gap]
        at = self._pick(64 * _PIXELS, places.shape[:rank].numel())
        return places[torch.unravel_index(at, places.shape[:rank])].flatten(1)

    def _patches(self, x: Tensor) -> Tensor:
        """Random im2col patches of `x`, or tokens for a linear layer, as [sample, input, row]."""
        count = min(max(self.depth, _FEWEST_PIXELS), _PIXELS)
        if not (rank := len(self.shape) - 2):
            samples, x = len(x) if x.ndim > 1 else 1, x.reshape(-1, x.shape[-1])
            return x[self._pick(count * samples, len(x))].T[None]
        if self.windows is None or self.windows[0] != x.shape[-rank:]:
            self.windows = x.shape[-rank:], self._windows(x.shape[-rank:])
        taps = self.windows[1][self._pick(count, len(self.windows[1]))].T.to(x.device)
        x = x.reshape(-1, x.shape[-1 - rank], x.shape[-rank:].numel())
        found = x.gather(2, taps.clamp_min(0).reshape(-1).expand(*x.shape[:2], -1))
        found = found.unflatten(2, taps.shape)
        return (found.mul_(taps >= 0) if len(taps) > 1 else found).flatten(1, 2)

    def add(self, x: Tensor) -> None:
        if not self.is_full and x.numel():
            patches = self._patches(x)
            self.waiting += patches.unflatten(1, (-1, self.depth))
            self.rows += len(patches) * patches.shape[2]
            self.is_full = self.rows >= min(_MOST_ROWS, _PIXELS * max(self.depth, _FEWEST_PIXELS))
            # Gather rows first, since a product of a few would spend its time writing the result.
            if len(self.waiting) * patches.shape[2] >= 512:
                self._sum()

    def _sum(self) -> None:
        if self.waiting:
            columns, self.waiting = torch.cat(self.waiting, 2), []
            self.sums = (columns @ columns.mT).add_(self.sums)

    def fitted(self, exact: Tensor, largest: int, gains: Tensor | None) -> Tensor | None:
        """The codes for `exact`, a weight in units of its scales, or None if GPTQ cannot run.

        It cannot with too few rows or an unusable Hessian. `gains` are those that will multiply the
        layer's input.
        """
        self._sum()
        if self.rows < _FEWEST_ROWS or not self.sums.isfinite().all():
            return None
        sums, depth = self.sums.to("cpu", copy=True), self.depth
        if gains is not None:
            taps = gains.cpu().repeat_interleave(self.shape[2:].numel()).view(len(sums), -1, 1)
            sums.mul_(taps).mul_(taps.mT)
        power = sums.diagonal(0, 1, 2)
        # Damp more if there are few rows per input, or chance correlations would be fitted.
        power += (_DAMPING + _DISTRUST * depth / self.rows) * power + _DAMPING * power.mean(1, True)
        power += power == 0
        order = power.mean(0).argsort()
        # The strongest inputs are rounded first. In the opposite order, one Cholesky factorization
        # gives the shares in which errors are passed on, with no inverse.
        factor, failed = torch.linalg.cholesky_ex(sums[:, order][:, :, order])
        if failed.any():
            return None
        factor, order = factor.flip(1, 2), order.flip(0)
        passed = (factor / factor.diagonal(0, 1, 2)[:, None]).mT.contiguous()
        rows = exact.cpu().reshape(len(sums), -1, depth)
        codes = _round_in_turn(rows.mT[:, order], passed, largest)
        return codes[:, order.argsort()].mT.reshape(exact.shape).to(exact.device)
