"""Classifies a model's results as pictures, logits or other, each with its tolerance of noise."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.quantizer import closeness
from qops.quantizer.calibration.harsher import harsher
from qops.quantizer.watching import Visit, tensors_in

_THUMBNAIL = 16
_LIKENESS = 0.8  # The correlation from which a result counts as a picture of an input.
_OVERSHOOT = 2  # A picture whose peak is so many times the usual one has blown up.
# Smaller results keep their mean: subtracting it from a scalar would leave no signal.
_FEWEST_FOR_A_MEAN = 8
_DWARFED = 0.1  # Outliers hide the rest of a result once that has less than this share of variance.
_FEWEST_WORDS = 8000  # A 3-D result with rows this long is taken for a language model's logits.


def _bulk(values: Tensor) -> tuple[Tensor, Tensor]:
    """The range of `values` without the highest and the lowest 1%."""
    values = values.flatten()
    low, high = (values.kthvalue(1 + int(share * len(values))).values for share in (0.01, 0.99))
    return low, high


def _psnr(pairs: closeness.Pairs) -> float:
    """The PSNR in dB. The peak is the range of the float results, less any extreme highlights."""
    values = torch.cat([truth.flatten().cpu().float() for truth, _ in pairs])
    noise = sum(float(closeness.total_energies(*pair)[1]) for pair in pairs)
    # A few highlights must not make the noise in the rest look small.
    low, high = _bulk(values)
    peak = min(values.max() - values.min(), _OVERSHOOT * (high - low) or math.inf)
    return closeness.decibels(float(peak) ** 2 * len(values), noise)


def _beside_outliers(pairs: closeness.Pairs) -> float:
    """The SQNR of the bulk of the values if a few others hold nearly all the energy, else inf."""
    truth, found = (torch.cat([p[i].flatten().cpu().double() for p in pairs]) for i in (0, 1))
    if not (is_counted := truth.abs() < closeness.MASKED).any():
        return math.inf
    low, high = _bulk(counted := truth[is_counted])
    bulk = truth[is_inside := (low <= truth) & (truth <= high)]
    if low == high or bulk.var() > _DWARFED * counted.var():
        return math.inf
    return closeness.sqnr([(bulk - bulk.mean(), found[is_inside] - bulk.mean())])


def _around_the_mean(pairs: closeness.Pairs) -> float:
    """The SQNR around the mean, since an offset that all values share is not signal."""
    if min(truth.numel() for truth, _ in pairs) < _FEWEST_FOR_A_MEAN:
        return closeness.sqnr(pairs)
    means = [truth[truth.abs() < closeness.MASKED].float().mean() for truth, _ in pairs]
    centred = [(a - mean, b - mean) for (a, b), mean in zip(pairs, means, strict=True)]
    return min(closeness.sqnr(centred), _beside_outliers(pairs))


def _among_words(pairs: closeness.Pairs) -> float:
    """The SQNR of logits around each token's mean, which a softmax ignores."""
    return closeness.sqnr([(a - a.mean(-1, True), b - b.mean(-1, True)) for a, b in pairs])


@dataclass(frozen=True)
class Kind:
    """A kind of result, and how accurate it must be.

    Attributes:
        score: Measures such a result against the float model's, in dB.
        floor: A score below this starts a repair.
        goal: The score that the repair then aims for.
        headroom: The factor by which the repair stretches each layer's input range.
    """

    score: Callable[[closeness.Pairs], float]
    floor: float
    goal: float
    headroom: float = 1


# With noise at 49 dB, a picture with a PSNR of 33 dB against the ground truth loses about 0.1 dB.
PICTURE = Kind(_psnr, 49, 49)
WORDS = Kind(_among_words, 24, 24)
# A net this sensitive to rounding also amplifies what is unusual in new inputs, so it gets
# headroom.
OTHER = Kind(_around_the_mean, closeness.FAR_OFF, 25, headroom=4)


def _thumbnails(image: Tensor, is_clamped: bool) -> Tensor | None:
    """The zero-mean [pixels, channels] of small copies of `image`, or None if it is no image."""
    if image.ndim < 3 or not image.numel() or image.is_complex():
        return None
    image = image.movedim(-1, -3) if image.shape[-1] <= 4 < image.shape[-3] else image
    if image.shape[-3] > 4 or min(image.shape[-2:]) < 4:
        return None
    planes = image.cpu().float().reshape(-1, *image.shape[-3:])
    planes = planes.clamp(*_bulk(planes)) if is_clamped else planes
    small = F.adaptive_avg_pool2d(planes, _THUMBNAIL).flatten(2)
    return (small - small.mean(2, keepdim=True)).transpose(1, 2).flatten(0, 1)


def _follows(results: list[Tensor | None], inputs: list[Tensor | None]) -> bool:
    """Whether the brightness of a result's thumbnails is some mix of an input's channels."""
    pairs = zip(results, inputs, strict=False)
    alike = [(y, x) for y, x in pairs if y is not None and x is not None and len(y) == len(x)]
    if len({x.shape[1] for _, x in alike}) != 1:
        return False
    grey = torch.cat([y.mean(1, keepdim=True) for y, _ in alike]).nan_to_num(0, 0, 0)
    colours = torch.cat([x for _, x in alike]).nan_to_num(0, 0, 0)
    mixed = colours @ (colours.pinverse(1e-4) @ grey)
    return bool(mixed.norm() > _LIKENESS * grey.norm())


def _pictures(results: dict[str, list[Tensor]], inputs: list[Any]) -> set[str]:
    """The results that are pictures of an input, as an upscaler's, a denoiser's or a filter's is.

    Clamping to the bulk of the values keeps one highlight from deciding, but would blank a page
    with little ink, so both ways are tried.
    """
    found = set[str]()
    for is_clamped in (False, True):
        if found == results.keys():
            break
        sources = [[_thumbnails(x, is_clamped) for x in each] for each in inputs]
        for name in results.keys() - found:
            small = [_thumbnails(y, is_clamped) for y in results[name]]
            found |= {name for each in sources if _follows(small, each)}
    return found


class Judge:
    """Scores a model's results for `visits` against the float model's, which `run` gives."""

    def __init__(self, visits: list[Visit], run: Callable[[list[Visit]], list[Any]]) -> None:
        self.visits, self.run, self.kinds = visits, run, dict[str, Kind]()
        self.expected = expected = run(visits)
        inputs = list(zip(*(tensors_in(visit.call) for visit in visits), strict=False))
        paired = closeness.paired(expected, expected)
        by_name = {name: [truth for truth, _ in pairs] for name, pairs in paired.items()}
        pictures = _pictures(by_name, inputs)
        for name, results in by_name.items():
            if name in pictures:
                self.kinds[name] = PICTURE
            elif results[0].is_floating_point() and not closeness.is_ranked(expected[0]):
                are_words = results[0].ndim == 3 and results[0].shape[-1] >= _FEWEST_WORDS
                self.kinds[name] = WORDS if are_words else OTHER

    def harsher_visits(self) -> list[Visit]:
        """Line drawings to calibrate on, if the model returns pictures.

        Drawings on which the float model itself blows up are left out.
        """
        if not (pictures := [name for name, kind in self.kinds.items() if kind is PICTURE]):
            return []

        def peak(result: Any) -> float:
            found = (each for name, each in closeness.results(result) if name in pictures)
            return max(float(each.float().abs().max()) for each in found)

        visits, highest = harsher(self.visits), _OVERSHOOT * max(map(peak, self.expected))
        return [v for v, y in zip(visits, self.run(visits), strict=True) if peak(y) <= highest]

    def scores(self, found: list[Any]) -> Iterator[tuple[str, Kind, float]]:
        """Each result that can be judged, with its kind and its score in dB."""
        for name, pairs in closeness.paired(self.expected, found).items():
            if name in self.kinds and all(a.shape == b.shape for a, b in pairs):
                yield name, self.kinds[name], self.kinds[name].score(pairs)
