"""An LSTM with int8 weights. It is a single op, so that no tracer unrolls it to a fixed length."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qops.ops.checks import check_bytes, check_reduction, check_vector
from qops.ops.providers import triton_kernels
from qops.ops.schema import call_checked, register
from qops.spec.gpus import has_kernels
from qops.spec.kernels import Direction
from qops.spec.values import QParams, QTensor

Tensors = Sequence[Tensor]


class Kernels(Protocol):
    def lstm_layer(self, x: Tensor, directions: Sequence[Direction]) -> None:
        """Runs one or two directions over the floats `x` [T, B, I]. The second goes backwards.

        Before a weight multiplies a row of the input or the state, the row is quantized to
        `round(row * (127 / largest))`, where `largest` is its largest magnitude but at least 2⁻¹⁰⁰.
        A row that holds NaN or inf gives NaN.
        """


def lstm(
    x: Tensor,
    state: tuple[Tensor, Tensor],
    weights: Sequence[QTensor],
    biases: Tensors = (),
    *,
    bidirectional: bool = False,
    batch_first: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Runs an LSTM with int8 weights over a float sequence, as `nn.LSTM` does.

    Each row of the input and of the hidden state is quantized to int8, by its own largest
    magnitude, before it is multiplied.

    Args:
        x: float32 [T, B, I], or [B, T, I] if `batch_first`.
        state: The initial (h, c), in float32 and with the shapes that `nn.LSTM` takes.
        weights: For each layer and direction in turn: w_ih, w_hh and, if h is narrower than c, the
            projection w_hr. Their scales must be tensors, and their zero points tensors or 0.
        biases: For each layer and direction in turn b_ih and b_hh, or empty for no biases.
        bidirectional: Whether each layer also runs backwards.
        batch_first: Whether `x` and the output have the batch as their first dimension.

    Returns:
        `output, (h, c)` in float32, with the shapes that `nn.LSTM` gives.
    """
    arguments = pack(x, state, weights, biases, bidirectional, batch_first)
    output, h, c = call_checked(LSTM, _shape_function, arguments)
    return output, (h, c)


def pack(
    x: Tensor, state: Tensors, weights: Sequence[QTensor], biases: Tensors, *flags: bool
) -> tuple[Any, ...]:
    """Flattens the arguments of `lstm` to those of its schema. FX nodes may replace tensors."""
    if len(state) != 2:
        raise ValueError(f"state must be the pair (h, c), got {len(state)} items")
    zero_points = []
    for i, weight in enumerate(weights):
        if not isinstance(weight, QTensor) or isinstance(weight.qparams.scale, int | float):
            raise TypeError(f"weights[{i}] must be a QTensor whose scale is a tensor")
        zero_point = weight.qparams.zero_point
        is_number = isinstance(zero_point, int | float)
        if is_number and zero_point:
            raise TypeError(f"weights[{i}]'s zero point must be a tensor or 0")
        zero_points.append(None if is_number else zero_point)
    codes, scales = [each.data for each in weights], [each.qparams.scale for each in weights]
    return x, *state, codes, scales, zero_points, list(biases), *flags


def _operands(
    weights: Tensors, scales: Tensors, zero_points: Sequence[Tensor | None]
) -> list[QTensor]:
    if not len(weights) == len(scales) == len(zero_points):
        raise ValueError(f"scales and zero_points must have {len(weights)} items, as weights has")
    return [
        QTensor(data, QParams(scale, 0 if zero_point is None else zero_point, data.dtype))
        for data, scale, zero_point in zip(weights, scales, zero_points, strict=True)
    ]


def _check_sequence(x: Tensor, h: Tensor, c: Tensor, directions: int) -> None:
    """Checks the state against `x`, which is [T, B, I]."""
    for name, tensor in (("x", x), ("h", h), ("c", c)):
        if tensor.dtype != torch.float32:
            raise TypeError(f"{name} must be float32, got {tensor.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"{name} must be on {x.device}, got {tensor.device}")
        if tensor.shape[2] == 0:
            raise ValueError(f"{name} must have features, got shape {list(tensor.shape)}")
    if h.shape[0] == 0 or h.shape[0] % directions or h.shape[1] != x.shape[1]:
        raise ValueError(
            f"h must have shape [layers × {directions}, {x.shape[1]}, outputs], got {list(h.shape)}"
        )
    if c.shape[:2] != h.shape[:2] or c.shape[2] < h.shape[2]:
        raise ValueError(f"c must have h's shape {list(h.shape)} or be wider, got {list(c.shape)}")


def _weight_shapes(x: Tensor, h: Tensor, c: Tensor, directions: int) -> list[tuple[int, int]]:
    cells, outputs = c.shape[2], h.shape[2]
    shapes = []
    for i in range(h.shape[0]):
        inputs = x.shape[2] if i < directions else directions * outputs
        shapes += [(4 * cells, inputs), (4 * cells, outputs)]
        if outputs != cells:
            shapes.append((outputs, cells))
    return shapes


def _allocate(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: list[QTensor],
    biases: Tensors,
    directions: int,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor in (("x", x), ("h", h), ("c", c)):
        if tensor.dim() != 3:
            raise ValueError(f"{name} must have 3 dimensions, got shape {list(tensor.shape)}")
    x = _time_major(x, batch_first)
    _check_sequence(x, h, c, directions)
    shapes = _weight_shapes(x, h, c, directions)
    if len(weights) != len(shapes):
        raise ValueError(f"weights must hold {len(shapes)} matrices, got {len(weights)}")
    for i, (weight, shape) in enumerate(zip(weights, shapes, strict=True)):
        name, data = f"weights[{i}]", weight.data
        if data.dtype != torch.int8:
            raise TypeError(f"{name} must be int8, got {data.dtype}")
        if data.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(data.shape)}")
        check_bytes(name, weight, x.device, shape[0])
        check_reduction(name, shape[1])
    if len(biases) not in (0, 2 * h.shape[0]):
        raise ValueError(f"biases must hold {2 * h.shape[0]} vectors or none, got {len(biases)}")
    for i, bias in enumerate(biases):
        check_vector(
            f"biases[{i}]", bias, (torch.float32,), x.device, shapes[0][0], broadcasts=False
        )
    # Eager's output is time-major in memory even with `batch_first`.
    output = x.new_empty(x.shape[0], x.shape[1], directions * h.shape[2])
    return _time_major(output, batch_first), h.new_empty(h.shape), c.new_empty(c.shape)


def _time_major(sequence: Tensor, batch_first: bool) -> Tensor:
    return sequence.transpose(0, 1) if batch_first else sequence


def _shape_function(x: Tensor, h: Tensor, c: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *lists, biases, bidirectional, batch_first = rest
    return _allocate(x, h, c, _operands(*lists), biases, 1 + bidirectional, batch_first)


@torch.no_grad()
def _run(x: Tensor, h0: Tensor, c0: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    # Stock PyTorch has no op to fall back on, so a device without kernels computes on the CPU.
    if not has_kernels(x.device):
        results = LSTM(*tree_map_only(Tensor, Tensor.cpu, (x, h0, c0, *rest)))
        return tree_map_only(Tensor, lambda each: each.to(x.device), results)
    *lists, biases, bidirectional, batch_first = rest
    weights, directions = _operands(*lists), 1 + bidirectional
    output, h, c = _allocate(x, h0, c0, weights, biases, directions, batch_first)
    h.copy_(h0)
    c.copy_(c0)
    if not output.numel():
        return output, h, c
    x, last = _time_major(x, batch_first), _time_major(output, batch_first)
    (count, _, outputs), next_weight, next_bias = h.shape, iter(weights), iter(biases)
    for first in range(0, count, directions):
        result = last if first + directions == count else torch.empty_like(last)
        layer = [
            Direction(
                next(next_weight),
                next(next_weight),
                None if outputs == c.shape[2] else next(next_weight),
                next(next_bias, None),
                next(next_bias, None),
                h[first + i],
                c[first + i],
                result.narrow(2, i * outputs, outputs),
            )
            for i in range(directions)
        ]
        kernels: Kernels = triton_kernels()
        kernels.lstm_layer(x, layer)
        x = result
    return output, h, c


LSTM = register(
    "lstm(Tensor x, Tensor h, Tensor c, Tensor[] weights, Tensor[] scales, Tensor?[] zero_points,"
    " Tensor[] biases, bool bidirectional, bool batch_first) -> (Tensor, Tensor, Tensor)",
    _shape_function,
    _run,
)
