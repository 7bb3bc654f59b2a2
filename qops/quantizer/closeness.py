"""Measures how far a model's results are from the float model's, mostly as SQNR in dB."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

FAR_OFF = 15.0  # A result whose SQNR in dB is below this is reported as a fault.
# The same limit for a single channel of a result.
CHANNEL_FAR_OFF = 6.0
MASKED = 1e30  # A score that is this far from zero has been masked.
_FEWEST_VALUES = 16  # A channel with fewer values may be near zero by chance, so it is not judged.
# Among more channels than this, as in a feature map, one in twenty may be noisy.
_FEW_CHANNELS = 128
# The share of an integer result's values that must equal the float model's.
_AGREEMENT = 0.8
# A uint8 result also passes if its SQNR reaches this.
_CLOSE_PIXELS = 25.0  # In dB.


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def results(value: Any, name: str = "output") -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in a model's result, with the expression that reaches it."""
    if torch.is_tensor(value):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from results(item, f"{name}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from results(item, f"{name}[{index}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from results(getattr(value, field.name), f"{name}.{field.name}")


def energies(truth: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The squares of `truth` and of the error, stacked. Masked scores, such as -inf, count as 0."""
    truth, value = truth.cpu().double(), value.cpu().double()
    counted = truth.abs() < MASKED
    error = (truth - value).nan_to_num(math.inf, math.inf, math.inf)
    return torch.stack([truth, error]).where(counted, 0).square()


def total_energies(truth: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The two sums of `energies`, taken in blocks that stay in the cache."""
    blocks = (each.cpu().flatten().split(2**16) for each in torch.broadcast_tensors(truth, value))
    return torch.stack([energies(*pair).sum(1) for pair in zip(*blocks, strict=True)]).sum(0)


def _ranked(truth: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Sorts two lists of detections and cuts them to one length, since noise changes both."""
    count = min(len(truth), len(value))
    return truth[:count].sort(0).values, value[:count].sort(0).values


Pairs = list[tuple[torch.Tensor, torch.Tensor]]


def sqnr(pairs: Pairs) -> float:
    totals = (total_energies(*pair) for pair in pairs)
    return decibels(*sum(totals, torch.zeros(2, device="cpu")).tolist())


def _faint_channels(pairs: Pairs, least: float) -> str | None:
    """Describes the channels whose SQNR is below `least`, or returns None if too few are."""
    first = pairs[0][0]
    # Channels are axis 1 of an image. Other results, such as a grid of anchors, may have them last.
    axes = [1] if first.ndim == 4 else [first.ndim - 1, 1][: max(first.ndim - 1, 0)]
    for axis in axes:
        count = first.shape[axis]
        alike = [energies(*pair) for pair in pairs if pair[0].shape[axis : axis + 1] == (count,)]
        values = torch.cat([each.movedim(axis + 1, 1).flatten(2) for each in alike], 2)
        signal, noise = values.sum(2)
        ratios = (10 * (signal / noise).log10()).where(signal > 0, math.inf)
        bad = (ratios < least).nonzero().flatten().tolist()
        if values.shape[2] >= _FEWEST_VALUES and len(bad) > count // 20 * (count > _FEW_CHANNELS):
            shown = ", ".join(map(str, bad[:5])) + (
                f" and {len(bad) - 5} more" if len(bad) > 5 else ""
            )
            return f"channel {shown} of dimension {axis}, down to {ratios.min():.1f} dB"
    return None


def paired(expected: list[Any], found: list[Any]) -> dict[str, Pairs]:
    """Pairs each of the float model's result tensors with the other model's, by name and batch."""
    pairs: dict[str, Pairs] = {}
    ranked = is_ranked(expected[0])
    for truth, value in zip(expected, found, strict=True):
        values = dict(results(value))
        for name, a in results(truth):
            b = values.get(name, a.new_empty(0))
            if ranked and a.ndim in (1, 2) and a.shape[1:] == b.shape[1:] and len(b) * 2 >= len(a):
                a, b = _ranked(a, b)
            if a.numel() and not a.is_complex():
                pairs.setdefault(name, []).append((a, b))
    return pairs


def energies_by_name(expected: Iterable[Any], found: Iterable[Any]) -> dict[str, list[float]]:
    """The signal and noise energy of each float result, summed over the batches."""
    totals: dict[str, Any] = {}
    for truth, value in zip(expected, found, strict=True):
        for name, ((a, b),) in paired([truth], [value]).items():
            if a.is_floating_point() and a.shape == b.shape:
                totals[name] = totals.get(name, 0) + total_energies(a, b)
    return {name: total.tolist() for name, total in totals.items()}


def float_energies(expected: Iterable[Any], found: Iterable[Any]) -> list[float]:
    """The signal and noise energy, summed over all float results and batches."""
    totals = energies_by_name(expected, found).values()
    return [sum(total[i] for total in totals) for i in range(2)]


def is_ranked(result: Any) -> bool:
    """Whether a result holds detections, which we recognize by a "scores" key."""
    return any(name.endswith("['scores']") for name, _ in results(result))


def faults(
    expected: list[Any], found: list[Any], whole: float = FAR_OFF, channel: float = CHANNEL_FAR_OFF
) -> list[str]:
    """A sentence for each result that is below these SQNRs, as a whole or in a channel."""
    ranked, sentences = is_ranked(expected[0]), []
    for name, pairs in paired(expected, found).items():
        if unlike := [(a.shape, b.shape) for a, b in pairs if a.shape != b.shape]:
            if not ranked or pairs[0][0].ndim < 3:
                sentences.append(f"{name} has shape {[*unlike[0][1]]}, not {[*unlike[0][0]]}")
        elif not pairs[0][0].is_floating_point():
            same = torch.cat([(a.cpu() == b.cpu()).flatten() for a, b in pairs]).double().mean()
            # Unlike labels, pixels that are a level or two off are still right.
            are_close_pixels = pairs[0][0].dtype == torch.uint8 and sqnr(pairs) >= _CLOSE_PIXELS
            if same < _AGREEMENT and not (ranked or are_close_pixels):
                sentences.append(
                    f"{name} agrees with the float model's in {same:.0%} of its values"
                )
        elif ranked and pairs[0][0].ndim > 2:
            continue  # Masks and keypoints follow the order of the boxes, which may differ.
        elif (ratio := sqnr(pairs)) < whole:
            sentences.append(f"{name} is far from the float model's, at {ratio:.1f} dB")
        elif channels := _faint_channels(pairs, channel):
            sentences.append(f"{name} is far from the float model's in {channels}")
    return sentences
