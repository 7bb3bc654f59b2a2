"""Chooses ranges and gains, by the error that they give on held-out calibration samples."""

import math
from collections import deque
from itertools import product
from typing import Any

import torch
from torch import Tensor

_MOST_SAMPLES = 256
_FEWEST_SAMPLES = 4  # Fewer say too little about how a channel's range varies between inputs.
# A range is unsettled if the samples' sorted peaks lie further apart than this ratio on average.
_WIDEST_GAP = 2.5
# Gains treat each channel as this much wider than it was seen to be.
_MARGIN = 1.25
_LARGEST_GAIN = 64
# The exponents that are tried. 1 equalizes the channels fully, and less does so in part.
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
# No range is narrowed: on trained nets, clipping costs far more than its energy suggests.
_WIDENINGS = (1.0, 1.2, 1.5, 2.0, 3.0)
_OUTLIERS = 4  # The clipping error counts only this many of each channel's largest peaks.
# Gains make codes larger, which slows the CPU kernels that accumulate in 16 bits. So they must
# remove at least this share of the noise in the model's results.
_WORTHWHILE = 0.003
_INAUDIBLE = 1e-5  # They must also remove at least this share of the results' energy.


class Channels:
    """The per-channel minima and maxima that calibration has seen of one value.

    Attributes:
        trailing: How many dimensions follow the channel axis, or None to treat all as one channel.
        ends: The minima and maxima over all samples as [2, channel], or None before the first. They
            always include zero.
        sizes: How many values each of the latest samples has in a channel.
        sensitivities: The results of `sensitivity.measure` for this value, one per probe.
    """

    def __init__(self, trailing: int | None) -> None:
        self.trailing = trailing
        self.count = 0
        self.ends: Any = None
        self._samples = torch.empty(0)
        self.sizes = deque[int](maxlen=_MOST_SAMPLES)
        self.sensitivities: list[Tensor] = []

    def add(self, value: Tensor) -> Tensor:
        """Records a batch. Returns its ends as [sample, 2, channel], with any NaN passed on."""
        if self.trailing is None:
            value = value.reshape(len(value) if value.ndim > 1 else 1, 1, -1)
        else:
            value = value[None] if value.ndim == self.trailing + 1 else value
            value = value.movedim(-1 - self.trailing, 1)[..., None].flatten(2)
        found = torch.stack([value.amin(2).clamp_max_(0), value.amax(2).clamp_min_(0)], 1)
        if self.ends is None:
            # Allocate one block, since many small tensors would fragment the heap.
            self.ends, self._samples = (
                _ends(found),
                found.new_empty(_MOST_SAMPLES, *found.shape[1:]),
            )
        self.ends.copy_(_ends(torch.cat([self.ends[None], found])))
        for sample in found[-_MOST_SAMPLES:]:
            self._samples[self.count % _MOST_SAMPLES] = sample
            self.count += 1
        self.sizes.extend([value.shape[2]] * len(found))
        return found

    @property
    def samples(self) -> Tensor:
        """The lowest and the highest values of each of the latest samples."""
        return self._samples[: self.count]

    def is_unsettled(self) -> bool:
        """Whether the samples' peaks lie so far apart that the next may well be far above all."""
        if len(self.samples) < _FEWEST_SAMPLES:
            return False
        peaks = self.samples.abs().flatten(1).amax(1)
        logs = peaks[peaks > 0].log()
        gaps = len(self.samples) - 1
        return len(logs) > 1 and float(logs.max() - logs.min()) > gaps * math.log(_WIDEST_GAP)


def _ends(samples: Tensor) -> Tensor:
    return torch.stack([samples[:, 0].amin(0), samples[:, 1].amax(0)])


def _candidates(ends: Tensor) -> Tensor:
    """The gains to try, as [candidate, channel]. The first candidate is all ones.

    `ends` is [value, 2, channel], for the values that must share their gains. A gain is a negative
    power of the share of the tensor's range that its channel fills, measured by width or by the
    farther end. With several values, the share is the largest among them, or that of any one.
    """
    widths, reaches = ends[:, 1] - ends[:, 0], ends.abs()
    by_width = (widths / widths.amax(1, keepdim=True)).nan_to_num(0)
    by_end = (reaches / reaches.amax(2, keepdim=True)).nan_to_num(0).amax(1)
    bases = [each.amax(0) for each in (by_width, by_end)] + (
        [*by_width, *by_end] if len(ends) > 1 else []
    )
    # A channel that was always zero has an unknown range, so its gain stays 1.
    bases = [torch.where(each > 0, _MARGIN * each, 1) for each in bases]
    found = [shares.pow(-strength) for shares, strength in product(bases, _STRENGTHS)]
    return torch.stack([torch.ones_like(found[0]), *found]).clamp(1, _LARGEST_GAIN)


def _noise(ends: Tensor, gains: Tensor, held_out: Tensor, size: float) -> Tensor:
    """The mean squared error of rounding and clipping, as [candidate, widening, channel].

    The range comes from `ends`, and is judged on the ends of the `held_out` samples, which have
    `size` values in a channel.
    """
    widenings = gains.new_tensor(_WIDENINGS)[:, None]
    reaches = (ends.abs()[:, None] * gains).amax(2)[:, :, None, None] * widenings / gains[:, None]
    rounding = (reaches.sum(0) / 255).square() / 12
    rounding = rounding.minimum(held_out.square().amax(1).mean(0) / 3)
    farthest = held_out.abs().topk(min(_OUTLIERS, len(held_out)), 0).values[:, :, None, None]
    beyond = (farthest - reaches).clamp_min_(0).square_().sum((0, 1))
    return rounding + beyond * (1 / (size * len(held_out)))


class Choice:
    """The best gains and range widenings for a group of values that share their gains.

    Observed ranges overfit, so those of one half of the samples are judged on the other.

    Attributes:
        best: The index of the chosen gains among the `_candidates`. 0 means no gains.
        widenings: For each value and each candidate, the best factor to stretch its range by.
        noise: The noise that the best candidate leaves in the model's results.
        saving: How much less that is than without gains.
    """

    def __init__(self, values: list[Channels]) -> None:
        self.values, self.widenings = values, [[1.0]] * len(values)
        self.best, self.noise, self.saving = 0, 0.0, 0.0
        if any(len(each.samples) < _FEWEST_SAMPLES for each in values):
            return
        samples = torch.nn.utils.rnn.pad_sequence([v.samples for v in values], True)
        unit = samples.abs().amax().clamp_min(1e-30)  # So that no square overflows.
        samples, is_measured = samples / unit, all(each.sensitivities for each in values)
        errors: Any = [0] * len(values)
        for half in (0, 1):
            ends = torch.stack([_ends(each[half::2]) for each in samples])
            gains = _candidates(ends) if is_measured else torch.ones_like(ends[0, :1])
            for i, each in enumerate(values):
                size = sum(each.sizes) / len(each.sizes)
                noise = _noise(ends[i], gains, samples[i, 1 - half :: 2], size).double()
                weight = torch.stack(each.sensitivities).mean(0) if is_measured else 1
                errors[i] += (noise * weight).sum(2) * unit.double().square() / 2
        least, picks = torch.stack(errors).min(2)
        self.widenings = [[_WIDENINGS[i] for i in each] for each in picks.tolist()]
        if is_measured:
            totals = least.sum(0)
            self.best, self.noise = int(totals.argmin()), float(totals.min())
            self.saving = float(totals[0]) - self.noise

    def gains(self) -> Tensor | None:
        if not self.best:
            return None
        return _candidates(torch.stack([each.ends for each in self.values]))[self.best]


def choose(groups: list[list[Channels]], inaudible: float = _INAUDIBLE) -> list[Choice]:
    """Makes a `Choice` for each group. Gains that save too little noise are dropped."""
    choices = list(map(Choice, groups))
    least = max(_WORTHWHILE * sum(each.noise for each in choices), inaudible)
    for each in choices:
        each.best *= each.saving > least
    return choices
