"""What follows every op: `activation(gain * value + residual)`, quantized and stored."""

from typing import NamedTuple

import triton
import triton.language as tl

from qops.ops.values import Epilogue
from qops.triton.codes import (
    Input,
    Output,
    PerChannel,
    clamp,
    input_of,
    load_values,
    per_channel_of,
    quantize,
)
from qops.triton.views import IN_ORDER, Axes, address, constant


class Tail(NamedTuple):
    """An `Epilogue` as a kernel argument. A leaky ReLU's `alpha` is its `slope`."""

    gain: float | None
    residual: Input | None
    slope: PerChannel
    alpha: float
    beta: float
    activation: tl.constexpr


def tail_of(epilogue: Epilogue, axes: Axes = IN_ORDER) -> Tail:
    return Tail(
        None if epilogue.gain == 1 else float(epilogue.gain),
        None if epilogue.residual is None else input_of(epilogue.residual, axes),
        per_channel_of(epilogue.alpha if epilogue.slope is None else epilogue.slope),
        float(epilogue.alpha),
        float(epilogue.beta),
        constant(epilogue.activation),
    )


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _activate(x: tl.tensor, tail: Tail, slope: tl.tensor) -> tl.tensor:
    if tail.activation == "relu":
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif tail.activation == "hardtanh":
        x = clamp(x, tail.alpha, tail.beta)
    elif tail.activation == "leaky_relu" or tail.activation == "prelu":
        x = tl.where(x > 0, x, x * slope)
    elif tail.activation == "sigmoid":
        x = _sigmoid(x)
    elif tail.activation == "hardsigmoid":
        x = clamp(x + 3.0, 0.0, 6.0) * (1 / 6)
    elif tail.activation == "hardswish":
        x = x * (clamp(x + 3.0, 0.0, 6.0) * (1 / 6))
    elif tail.activation == "silu":
        x = x * _sigmoid(x)
    elif tail.activation == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif tail.activation == "gelu_tanh":
        x = x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif tail.activation == "tanh":
        # Near zero the difference cancels, and the series does not.
        series = x * (1.0 + x * x * (x * x * (2 / 15) - 1 / 3))
        x = tl.where(tl.abs(x) < 0.125, series, 2.0 * _sigmoid(2.0 * x) - 1.0)
    else:
        tl.static_assert(tail.activation == "none", "this activation has no Triton code")
    return x


@triton.jit
def apply_tail(
    values: tl.tensor, slope: tl.tensor, tail: Tail, index: tl.tuple, mask: tl.tensor
) -> tl.tensor:
    """The epilogue of the `values` at `index`, which is four tensors that broadcast."""
    if tail.gain is not None:
        values = values * tl.cast(tail.gain, tl.float32)
    if tail.residual is not None:
        values = values + load_values(tail.residual, index, mask)
    return _activate(values, tail, slope)


@triton.jit
def finish(
    values: tl.tensor, slope: tl.tensor, tail: Tail, out: Output, index: tl.tuple, mask: tl.tensor
) -> None:
    """Stores the epilogue of `values` at `index`."""
    result = quantize(apply_tail(values, slope, tail, index, mask), out, True)
    tl.store(address(out.view, index), result, mask)
