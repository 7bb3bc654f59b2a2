"""Padding, cropping and rolling."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import argument, aten, example, per_axis, shape_of
from qops.ops.checks import check_operand
from qops.ops.layout import format_of, new_result
from qops.ops.schema import OPERAND, Op, plain
from qops.spec.choices import check_choice, choices
from qops.spec.limits import MAX_PADDED
from qops.spec.values import QParams, QTensor

PAD_MODES = choices("pad_mode", ("constant", "reflect", "replicate", "circular"))


class Kernels(Protocol):
    def pad(self, x: QTensor, starts: Sequence[int], mode: str, value: float, out: QTensor) -> None:
        """Pads the last four of five dimensions. `x` may be float.

        `starts` gives the index in `out` at which `x` begins, and is negative for a crop.
        """


def pad(
    x: QTensor,
    amounts: Sequence[int],
    mode: str = "constant",
    value: float = 0.0,
    *,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Pads or crops up to the last four dimensions of a tensor, as `F.pad` does.

    Args:
        x: Codes or floats.
        amounts: A (before, after) pair for each dimension, starting with the last. A negative
            amount crops, after any padding, so the circular amounts `(n, -n)` roll by n.
        mode: "constant", "reflect", "replicate" or "circular".
        value: The real value, not the code, that "constant" fills with.
        out: The quantization of the result.
        memory_format: The layout of the result, by default channels-last if `x` is.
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
    check_choice("mode", mode, PAD_MODES)
    if len(amounts) % 2 or len(amounts) > 2 * min(len(shape), MAX_PADDED):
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


def _pad_obstacle(node: Node) -> str | None:
    amounts = argument(node, 1)
    if len(amounts) > 2 * MAX_PADDED:
        return f"it pads more than {MAX_PADDED} dimensions"
    wraps = node.target is aten.pad.default and argument(node, 2) != "constant"
    return "it both crops and pads" if wraps and min(map(example, amounts), default=0) < 0 else None


def roll_obstacle(node: Node) -> str | None:
    rank, dims = len(shape_of(node)), per_axis(argument(node, 2), 1)
    if not dims or not rank or any(dim % rank < rank - MAX_PADDED for dim in dims):
        return f"it must name dimensions among the last {MAX_PADDED}"
    is_fixed = all(isinstance(each, int) for each in per_axis(argument(node, 1), 1))
    return None if is_fixed else "its shift is computed at run time; pass a constant"


PADS = PAD.replaces("pad constant_pad_nd", role="padding", obstacle=_pad_obstacle)
ROLL = PAD.replaces("roll", role="view", obstacle=roll_obstacle)
