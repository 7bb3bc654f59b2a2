"""Padding, cropping and rolling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qops.ops.checks import check_operand
from qops.ops.kernels import Kernels
from qops.ops.layout import format_of, new_result
from qops.ops.schema import OPERAND, Op, plain
from qops.ops.values import QParams, QTensor

PAD_MODES = ("constant", "reflect", "replicate", "circular")
MOST_PADDED = 4  # Dimensions.


def pad(
    x: QTensor,
    amounts: Sequence[int],
    mode: str = "constant",
    value: float = 0.0,
    *,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """`F.pad` of up to the last four dimensions. A negative amount crops, after any padding.

    So the circular amounts `(n, -n)` roll a dimension by n.
    """
    return PAD(x, amounts, mode, value, out, memory_format)


def _allocate(
    x: QTensor,
    amounts: Sequence[int],
    mode: str,
    value: float,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    check_operand("x", x, x.data.device)
    shape = list(x.data.shape)
    if mode not in PAD_MODES:
        raise ValueError(f"mode must be one of {PAD_MODES}, got {mode!r}")
    if len(amounts) % 2 or len(amounts) > 2 * min(len(shape), MOST_PADDED):
        raise ValueError(f"amounts must hold a pair for each of up to 4 dimensions, got {amounts}")
    for back in range(len(amounts) // 2):
        size, (before, after) = shape[-1 - back], amounts[2 * back : 2 * back + 2]
        most = {"reflect": size - 1, "circular": size}.get(mode, 2**30)
        fits = all(-size <= each <= most for each in (before, after))
        if not fits or size + before + after < 0 or (mode != "constant" and size == 0):
            raise ValueError(f"amounts {list(amounts)} do not fit x of shape {list(x.data.shape)}")
        shape[-1 - back] = size + before + after
    return new_result(x.data, shape, out, memory_format or format_of(x.data))


def _compute(
    kernels: Kernels, x: QTensor, amounts: Sequence[int], mode: str, value: float, out: QTensor
) -> None:
    def five(tensor: Tensor) -> Tensor:
        return tensor[(None,) * (5 - tensor.dim())].flatten(0, -5)

    starts = [0] * (4 - len(amounts) // 2) + list(amounts[::2])[::-1]
    kernels.pad(x.with_data(five(x.data)), starts, mode, value, out.with_data(five(out.data)))


PAD = Op(
    "pad",
    {"x": OPERAND, "amounts": plain("SymInt[]"), "mode": plain("str"), "value": plain("float")},
    _allocate,
    _compute,
)
