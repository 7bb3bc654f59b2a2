"""Computes ahead of the GPU's products the filter sums and packed filters that they need."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.ops.providers import triton_kernels
from qops.ops.replay import Replay
from qops.ops.schema import OPERAND, Kind, Op
from qops.spec.values import Prepared, whole_words

# The most weights for one call of `refresh`. A replay takes 128 tensors, and each weight has three.
MOST_REFRESHED = 40


class Kernels(Protocol):
    def refresh_filters(
        self,
        weights: Sequence[Tensor],
        packed: Sequence[Tensor | None],
        sums: Sequence[Tensor | None],
    ) -> None:
        """Writes `pack_filters` and `sum_codes` of each weight, in one launch. None skips one."""


def sum_codes(weight: Tensor) -> Tensor:
    """The sum of each output channel's codes, which corrects for the input's zero point."""
    return weight.flatten(1).sum(1, dtype=torch.int32)


def pack_filters(weight: Tensor, word: int = 4) -> Tensor:
    """[O, C, kH, kW] as int8 [O, kH, kW, C], with C zero-padded to a multiple of `word`."""
    if weight.dtype == torch.uint8:
        weight = (weight.short() - 128).to(torch.int8)
    missing = whole_words(weight.shape[1], word) - weight.shape[1]
    return F.pad(weight.permute(0, 2, 3, 1), (0, missing)).contiguous()


def _fits(weight: Tensor, packed: Tensor | None, sums: Tensor | None) -> bool:
    if weight.dtype not in (torch.int8, torch.uint8) or weight.dim() not in (2, 4):
        return False
    filters, channels, *taps = weight.shape
    if packed is not None and (packed.shape[:3] != (filters, *taps) or packed.shape[3] < channels):
        return False
    targets = [each for each in (packed, sums) if each is not None]
    return all(len(each) == filters and each.device == weight.device for each in targets)


def _refresh(
    weights: Sequence[Tensor], packed: Sequence[Tensor | None], sums: Sequence[Tensor | None]
) -> list[Tensor]:
    if not all(map(_fits, weights, packed, sums)):
        raise ValueError("a weight's codes have changed their shape, their dtype or their device")
    kernels: Kernels = triton_kernels()
    kernels.refresh_filters(weights, packed, sums)
    return []


# `Kernels.refresh_filters`, checked and replayed.
refresh = Replay("refresh", ["Tensor[]", "Tensor?[]", "Tensor?[]"]).kernel(_refresh)


def _unpack(*fields: Tensor) -> Prepared:
    weight = OPERAND.unpack(*fields[:-2])
    return Prepared(weight.data, weight.qparams, sums=fields[-2], packed=fields[-1])


_PREPARED = Kind(
    (*OPERAND.fields, "Tensor {0}_sums", "Tensor? {0}_packed"),
    lambda weight: (*OPERAND.pack(weight), weight.sums, weight.packed),
    _unpack,
)


def taking_prepared(op: Op) -> Op:
    """A private variant of `op` that takes a `Prepared` weight, for compiled code only.

    It does not check that the sums and the packed filters belong to the weight.
    """
    return op.variant(f"_prepared_{op.name}", weight=_PREPARED)
