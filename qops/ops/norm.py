"""Layer, RMS, group and instance norm."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import argument, aten
from qops.ops.checks import check_epilogue, check_gained, check_operand, check_vector
from qops.ops.layout import expand_epilogue, format_of, map_residual, new_result
from qops.ops.schema import EPILOGUE, GAINED, OPTIONAL_OPERAND, WINDOWS, Kind, Op, plain
from qops.spec.kernels import Norm
from qops.spec.limits import MAX_WINDOW
from qops.spec.values import NO_EPILOGUE, Epilogue, QParams, QTensor
from qops.spec.windows import Windows, check_windows


class Kernels(Protocol):
    def layer_norm(
        self,
        norm: Norm,
        rms: bool,
        windows: Sequence[int] | None,
        x: QTensor,
        addend: QTensor | None,
        epilogue: Epilogue,
        out: QTensor,
    ) -> None:
        """Normalizes `x + addend` [B, M, C] over C. `x` may be float or `Gained`.

        `windows` reorders the rows of the result: see `qops.spec.windows`.
        """

    def group_norm(
        self,
        norm: Norm,
        groups: int,
        x: QTensor,
        addend: QTensor | None,
        epilogue: Epilogue,
        out: QTensor,
    ) -> None:
        """Normalizes `x + addend` [N, C, S] by groups of channels. `x` may be float or `Gained`."""


def layer_norm(
    x: QTensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    rms: bool = False,
    addend: QTensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    out: QParams,
) -> Tensor:
    """Applies layer norm or RMS norm over the last dimension.

    Args:
        x: Codes or floats [..., C].
        weight: float32 [C], which multiplies the normalized values.
        bias: float32 [C], which is added to them.
        eps: Added to the variance.
        rms: Whether to compute an RMS norm, which does not subtract the mean.
        addend: A tensor of the shape of `x`, which is added to it before the norm.
        epilogue: What to apply before the result is quantized. Its channels are the last dimension.
        out: The quantization of the result.
    """
    return LAYER_NORM(x, addend, Norm(weight, bias, None, eps), rms, None, epilogue, out, None)


def group_norm(
    x: QTensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    addend: QTensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Applies group norm, which is instance norm if each channel has its own group.

    Args:
        x: Codes or floats [N, C, ...].
        groups: The number of groups, which must divide C.
        weight: float32 [C], which multiplies the normalized values.
        bias: float32 [C], which is added to them.
        eps: Added to the variance.
        addend: A tensor of the shape of `x`, which is added to it before the norm.
        epilogue: What to apply before the result is quantized.
        out: The quantization of the result.
        memory_format: The layout of the result, by default that of `x`.
    """
    norm = Norm(weight, bias, None, eps)
    return GROUP_NORM(x, addend, norm, groups, epilogue, out, memory_format)


def _check(x: QTensor, addend: QTensor | None, norm: Norm, epilogue: Epilogue, dim: int) -> None:
    device, shape = x.data.device, x.data.shape
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"x of shape {list(shape)} has no dimension for the channels")
    check_gained("x", x, device, shape[dim])
    if addend is not None:
        check_operand("addend", addend, device)
        if addend.data.shape != shape:
            raise ValueError(f"addend must have x's shape, got {list(addend.data.shape)}")
    for name in ("weight", "bias", "gains"):
        if (vector := getattr(norm, name)) is not None:
            check_vector(name, vector, (torch.float32,), device, shape[dim], broadcasts=False)
    if not 0 <= norm.eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {norm.eps}")
    check_epilogue(epilogue, device, shape, shape[dim])


def _allocate_rows(
    x: QTensor,
    addend: QTensor | None,
    norm: Norm,
    rms: bool,
    windows: Windows,
    epilogue: Epilogue,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    _check(x, addend, norm, epilogue, -1)
    check_windows(windows, math.prod(x.data.shape[:-1]))
    if memory_format not in (None, torch.contiguous_format):
        raise ValueError(f"memory_format must be contiguous, got {memory_format}")
    return new_result(x.data, x.data.shape, out, torch.contiguous_format)


def _allocate_groups(
    x: QTensor,
    addend: QTensor | None,
    norm: Norm,
    groups: int,
    epilogue: Epilogue,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    _check(x, addend, norm, epilogue, 1)
    if not 0 < groups <= MAX_WINDOW or x.data.shape[1] % groups:
        raise ValueError(f"groups must divide the {x.data.shape[1]} channels, got {groups}")
    return new_result(x.data, x.data.shape, out, memory_format or format_of(x.data))


def _reshaped(
    shape: tuple[int, ...], x: QTensor, addend: QTensor | None, epilogue: Epilogue, out: QTensor
) -> tuple[QTensor, QTensor | None, Epilogue, QTensor]:
    return (
        x.with_data(x.data.reshape(shape)),
        addend and addend.with_data(addend.data.reshape(shape)),
        map_residual(epilogue, lambda residual: residual.reshape(shape)),
        out.with_data(out.data.view(shape)),
    )


def _compute_rows(
    kernels: Kernels,
    x: QTensor,
    addend: QTensor | None,
    norm: Norm,
    rms: bool,
    windows: Windows,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    *leading, channels = shape = x.data.shape
    rows = leading[0] if len(leading) > 1 else 1, -1, channels
    epilogue = expand_epilogue(epilogue, shape, channels)
    kernels.layer_norm(norm, rms, windows, *_reshaped(rows, x, addend, epilogue, out))


def _compute_groups(
    kernels: Kernels,
    x: QTensor,
    addend: QTensor | None,
    norm: Norm,
    groups: int,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    shape = x.data.shape
    epilogue = expand_epilogue(epilogue, shape, shape[1])
    kernels.group_norm(norm, groups, *_reshaped((*shape[:2], -1), x, addend, epilogue, out))


_NORM = Kind(
    ("Tensor? weight", "Tensor? bias", "Tensor? gains", "float eps"),
    lambda norm: (norm.weight, norm.bias, norm.gains, norm.eps),
    Norm,
)
_SHARED = {"x": GAINED, "addend": OPTIONAL_OPERAND, "norm": _NORM}

LAYER_NORM = Op(
    "layer_norm",
    {**_SHARED, "rms": plain("bool"), "windows": WINDOWS, "epilogue": EPILOGUE},
    _allocate_rows,
    _compute_rows,
)
GROUP_NORM = Op(
    "group_norm",
    {**_SHARED, "groups": plain("int"), "epilogue": EPILOGUE},
    _allocate_groups,
    _compute_groups,
)


def _norm_obstacle(node: Node) -> str | None:
    if node.target is not aten.instance_norm.default:
        return None
    has_history = node.args[3] is not None or not argument(node, 5)
    return "it has running statistics" if has_history else None


ROW_NORMS = LAYER_NORM.replaces("layer_norm rms_norm", role="row norm")
GROUP_NORMS = GROUP_NORM.replaces(
    "group_norm instance_norm", role="group norm", obstacle=_norm_obstacle
)
