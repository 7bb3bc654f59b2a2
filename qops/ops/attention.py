"""Scaled dot-product attention that never stores its scores."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import argument, example, is_known, shape_of
from qops.ops.checks import check_broadcasts, check_codes, check_vector
from qops.ops.layout import new_result
from qops.ops.schema import OPERAND, WINDOWS, Kind, Op, plain
from qops.spec.kernels import Scoring
from qops.spec.limits import MAX_HEAD
from qops.spec.values import QParams, QTensor
from qops.spec.windows import Windows, check_windows


class Kernels(Protocol):
    def attention(
        self,
        query: QTensor,
        key: QTensor,
        value: QTensor,
        scoring: Scoring,
        gains: Tensor | None,
        windows: Sequence[int] | None,
        out: QTensor,
    ) -> None:
        """Writes attention to `out` [B, H, L, E], multiplied by the H·E per-channel `gains`.

        The bias and the mask are [P, H, L, S], where batch b reads entry b mod P. A query whose
        keys are all masked gives zeros. `windows` reorders the rows: see `qops.spec.windows`.
        """


def attention(
    query: QTensor,
    key: QTensor,
    value: QTensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    out: QParams,
) -> Tensor:
    """Computes scaled dot-product attention on quantized queries, keys and values.

    The result is `softmax(query @ key.mT * scale + bias + mask) @ value`, with the shape
    [B, L, H, E]: unlike in PyTorch, the tokens come before the heads.

    Args:
        query: [B, H, L, D], where D is at most 256.
        key: [B, G, S, D], where G divides H, as in grouped-query attention.
        value: [B, G, S, E], where E is at most 256.
        bias: A float32 tensor that broadcasts to [B, H, L, S]. Its batch size may also be any
            divisor of B, and its batches then repeat, as the masks of shifted windows do.
        mask: A second float32 tensor to add, with the same rules as `bias`.
        scale: The factor for the scores, by default `1 / sqrt(D)`.
        is_causal: Whether query i sees only the keys 0 to i.
        out: The quantization of the result.
    """
    if scale is None:
        scale = math.prod(query.data.shape[-1:]) ** -0.5 if query.data.numel() else 1.0
    return ATTENTION(
        query, key, value, Scoring(scale, bias, mask, is_causal), None, None, out, None
    )


def _check_addend(name: str, addend: Tensor, device: torch.device, scores: list[int]) -> None:
    if addend.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, got {addend.dtype}")
    if addend.device != device:
        raise ValueError(f"{name} must be on {device}, got {addend.device}")
    repeats = addend.dim() == 4 and addend.shape[0] > 0 and scores[0] % addend.shape[0] == 0
    check_broadcasts(name, addend, [addend.shape[0] if repeats else scores[0], *scores[1:]])


def _allocate(
    query: QTensor,
    key: QTensor,
    value: QTensor,
    scoring: Scoring,
    gains: Tensor | None,
    windows: Windows,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    device = query.data.device
    for name, operand in {"query": query, "key": key, "value": value}.items():
        check_codes(name, operand, device)
        if operand.data.dim() != 4 or not 0 < operand.data.shape[3] <= MAX_HEAD:
            raise ValueError(
                f"{name} must have 4 dimensions, the last from 1 to {MAX_HEAD}, "
                f"got shape {list(operand.data.shape)}"
            )
    (batch, heads, length, depth), keys = query.data.shape, key.data.shape
    if keys[0] != batch or keys[3] != depth or keys[1] == 0 or heads % keys[1] != 0:
        raise ValueError(f"key of shape {list(keys)} does not fit {list(query.data.shape)}")
    if keys[2] == 0:
        raise ValueError(f"key must hold a token, got shape {list(keys)}")
    if value.data.shape[:3] != keys[:3]:
        raise ValueError(f"value of shape {list(value.data.shape)} does not fit {list(keys)}")
    if not math.isfinite(scoring.scale):
        raise ValueError(f"scale must be finite, got {scoring.scale}")
    for name, addend in {"bias": scoring.bias, "mask": scoring.mask}.items():
        if addend is not None:
            _check_addend(name, addend, device, [batch, heads, length, keys[2]])
    shape = batch, length, heads, value.data.shape[3]
    check_windows(windows, batch * length)
    if gains is not None:
        check_vector("gains", gains, (torch.float32,), device, heads * shape[3], broadcasts=False)
    if memory_format not in (None, torch.contiguous_format):
        raise ValueError(f"memory_format must be contiguous, got {memory_format}")
    return new_result(query.data, shape, out, torch.contiguous_format)


def _compute(
    kernels: Kernels,
    query: QTensor,
    key: QTensor,
    value: QTensor,
    scoring: Scoring,
    gains: Tensor | None,
    windows: Windows,
    out: QTensor,
) -> None:
    def expanded(addend: Tensor | None) -> Tensor | None:
        if addend is None:
            return None
        batch = addend.shape[0] if addend.dim() == 4 else 1
        return addend.expand(batch, *query.data.shape[1:3], key.data.shape[2])

    scoring = replace(scoring, bias=expanded(scoring.bias), mask=expanded(scoring.mask))
    kernels.attention(
        query, key, value, scoring, gains, windows, out.with_data(out.data.transpose(1, 2))
    )


_SCORING = Kind(
    ("float scale", "Tensor? bias", "Tensor? mask", "bool is_causal"),
    lambda scoring: (scoring.scale, scoring.bias, scoring.mask, scoring.is_causal),
    Scoring,
)

ATTENTION = Op(
    "attention",
    {
        **dict.fromkeys(("query", "key", "value"), OPERAND),
        "scoring": _SCORING,
        "gains": plain("Tensor?"),
        "windows": WINDOWS,
    },
    _allocate,
    _compute,
    reads_floats=False,
)


def _attention_obstacle(node: Node) -> str | None:
    query, key, value = map(shape_of, node.args[:3])
    if not (len(query) in (3, 4) and len(query) == len(key) == len(value)):
        return "its inputs must all have 3 dimensions, or all 4"
    if not all(is_known(t[0] == query[0]) for t in (key, value)):
        return "its batches broadcast"
    if len(query) == 4 and not example(query[1]) >= example(key[1]) == example(value[1]):
        return "its heads broadcast"
    if max(example(query[-1]), example(value[-1])) > MAX_HEAD:
        return f"its heads are wider than {MAX_HEAD}"
    return "it applies dropout; call eval()" if argument(node, 4) else None


SCALED_DOT_PRODUCT = ATTENTION.replaces(
    "scaled_dot_product_attention", role="attention", obstacle=_attention_obstacle
)
