"""Precomputes the filter sums and packed filters that the GPU otherwise derives on every call."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.ops.schema import OPERAND, Kind, Op
from qops.spec.values import Prepared, whole_words


def sum_codes(weight: Tensor) -> Tensor:
    """The sum of each output channel's codes, which corrects for the input's zero point."""
    return weight.flatten(1).sum(1, dtype=torch.int32)


def pack_filters(weight: Tensor, word: int = 4) -> Tensor:
    """[O, C, kH, kW] as int8 [O, kH, kW, C], with C zero-padded to a multiple of `word`."""
    if weight.dtype == torch.uint8:
        weight = (weight.short() - 128).to(torch.int8)
    missing = whole_words(weight.shape[1], word) - weight.shape[1]
    return F.pad(weight.permute(0, 2, 3, 1), (0, missing)).contiguous()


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
