"""What follows every op: `activation(gain * value + residual)`, quantized and stored."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from qops.spec.values import Epilogue, QTensor
from qops.triton.codes import (
    Input,
    Output,
    PerChannel,
    Weight,
    centred,
    clamp,
    gains_of,
    input_of,
    load_values,
    per_channel,
    per_channel_of,
    quantize,
    quantize_roughly,
    round_codes,
    scalar,
    unrounding,
)
from qops.triton.packed import sigmoid
from qops.triton.views import IN_ORDER, Axes, address, constant


class EpilogueArgs(NamedTuple):
    """An `Epilogue` as a kernel argument.

    `gain` is None in place of 1. A leaky ReLU's `alpha` is passed as `slope` too, so that it shares
    the code of PReLU.
    """

    gain: float | None
    residual: Input | None
    residual_gains: PerChannel
    slope: PerChannel
    alpha: float
    beta: float
    activation: tl.constexpr
    scales: tl.constexpr  # Whether the slope multiplies the result.


def epilogue_args_of(epilogue: Epilogue, axes: Axes = IN_ORDER) -> EpilogueArgs:
    residual = None if epilogue.residual is None else input_of(epilogue.residual, axes)
    return EpilogueArgs(
        None if epilogue.gain == 1 else float(epilogue.gain),
        residual,
        gains_of(epilogue.residual),
        per_channel_of(epilogue.alpha if epilogue.slope is None else epilogue.slope),
        float(epilogue.alpha),
        float(epilogue.beta),
        constant(epilogue.activation),
        constant(epilogue.slope is not None and epilogue.activation != "prelu"),
    )


def fold_clamp(epilogue: Epilogue, out: QTensor) -> tuple[Epilogue, QTensor]:
    """Replaces a relu or a hardtanh by tighter bounds on the result's codes, where it can.

    The codes are the same, since quantization is monotonic.
    """
    q = out.qparams
    ends = {"relu": (0.0, np.inf), "hardtanh": (epilogue.alpha, epilogue.beta)}
    is_known = not (isinstance(q.scale, Tensor) or isinstance(q.zero_point, Tensor))
    only_clamps = epilogue.activation in ends and epilogue.slope is None
    if q.dtype.is_floating_point or not is_known or not only_clamps:
        return epilogue, out
    codes = np.rint(np.divide(ends[epilogue.activation], q.scale)) + q.zero_point
    low, high = map(int, codes.clip(*q.bounds))
    narrower = replace(q, qmin=low, qmax=high)
    return replace(epilogue, activation="none"), QTensor(out.data, narrower)


@triton.jit
def activate(
    x: tl.tensor, name: tl.constexpr, alpha: tl.tensor, beta: tl.tensor, slope: tl.tensor
) -> tl.tensor:
    if name == "relu":
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif name == "hardtanh":
        x = clamp(x, alpha, beta)
    elif name == "leaky_relu" or name == "prelu":
        x = tl.where(x > 0, x, x * slope)
    elif name == "sigmoid":
        x = sigmoid(x)
    elif name == "hardsigmoid":
        x = clamp(x + 3.0, 0.0, 6.0) * (1 / 6)
    elif name == "hardswish":
        x = x * (clamp(x + 3.0, 0.0, 6.0) * (1 / 6))
    elif name == "silu":
        x = x * sigmoid(x)
    elif name == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif name == "gelu_tanh":
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif name == "tanh":
        # Near zero, `2 * sigmoid(2x) - 1` loses its precision, so a Taylor series is used there.
        series = x * (1.0 + x * x * (x * x * (2 / 15) - 1 / 3))
        x = tl.where(tl.abs(x) < 0.125, series, 2.0 * sigmoid(2.0 * x) - 1.0)
    else:
        tl.static_assert(name == "none", "this activation has no Triton code")
    return x


@triton.jit
def _activate(x: tl.tensor, epilogue_args: EpilogueArgs, slope: tl.tensor) -> tl.tensor:
    x = activate(x, epilogue_args.activation, epilogue_args.alpha, epilogue_args.beta, slope)
    if epilogue_args.scales:
        x = x * slope
    return x


@triton.jit
def apply_epilogue(
    values: tl.tensor,
    slope: tl.tensor,
    epilogue_args: EpilogueArgs,
    index: tl.tuple,
    mask: tl.tensor,
) -> tl.tensor:
    """Applies the epilogue to `values`. `index` holds their four coordinates, for the residual."""
    if epilogue_args.gain is not None:
        values = values * tl.cast(epilogue_args.gain, tl.float32)
    if epilogue_args.residual is not None:
        values = values + load_values(epilogue_args.residual, index, mask)
    return _activate(values, epilogue_args, slope)


@triton.jit
def finish(
    values: tl.tensor,
    slope: tl.tensor,
    epilogue_args: EpilogueArgs,
    out: Output,
    index: tl.tuple,
    mask: tl.tensor,
) -> None:
    """Applies the epilogue to `values`, quantizes them and stores them at `index`."""
    result = quantize(apply_epilogue(values, slope, epilogue_args, index, mask), out, True)
    tl.store(address(out.view, index), result, mask)


@triton.jit
def round_blend(
    values: tl.tensor,
    slope: tl.tensor,
    epilogue_args: EpilogueArgs,
    out: Output,
    index: tl.tuple,
    mask: tl.tensor,
    folds: tl.constexpr,
) -> tl.tensor:
    """Applies the epilogue to interpolated `values`, and quantizes them.

    With `folds` there is no epilogue and the values are already in the result's scale, so they are
    only rounded.
    """
    if folds:
        result = round_codes(values, out)
    else:
        result = quantize_roughly(apply_epilogue(values, slope, epilogue_args, index, mask), out)
    return result


@triton.constexpr_function
def _folding(activation: str, adds: bool, result: tl.pointer_type) -> str:
    """Classifies an epilogue by whether the result's scale can be folded into the channel's scale.

    It can with no activation ("nothing"), and with a leaky ReLU or PReLU that has no residual
    ("bend"), since those commute with a positive scale. It cannot for any "other".
    """
    if result.element_ty.is_floating():
        return "other"
    if activation in ("leaky_relu", "prelu") and not adds:
        return "bend"
    return "nothing" if activation == "none" else "other"


@triton.jit
def channel_factors(
    x: Input,
    weight: Weight,
    epilogue_args: EpilogueArgs,
    out: Output,
    channel: tl.tensor,
    mask: tl.tensor,
) -> tl.tuple:
    """Each channel's scale, bias, slope and residual gain, as `finish_sums` takes them.

    The epilogue's gain is folded into the scale and the bias. So is the result's quantization, as
    far as `_folding` allows.
    """
    between: tl.constexpr = _folding(
        epilogue_args.activation, epilogue_args.residual is not None, out.view.data.dtype
    )
    scale = scalar(x.scale) * per_channel(weight.scale, channel, mask)
    bias, slope = (
        per_channel(weight.bias, channel, mask),
        per_channel(epilogue_args.slope, channel, mask),
    )
    if epilogue_args.gain is not None:
        scale, bias = scale * scalar(epilogue_args.gain), bias * scalar(epilogue_args.gain)
    inverse, zero_point = unrounding(out)
    if between == "nothing":
        scale, bias = scale * inverse, tl.fma(bias, inverse, zero_point)
    elif between == "bend":
        scale, bias, slope = scale * inverse, bias * inverse, slope - 1
    return scale, bias, slope, per_channel(epilogue_args.residual_gains, channel, mask)


@triton.jit
def finish_sums(
    sums: tl.tensor,
    factors: tl.tuple,
    epilogue_args: EpilogueArgs,
    out: Output,
    index: tl.tuple,
    mask: tl.tensor,
) -> None:
    """Scales the `sums` of a GEMM or a convolution, applies the epilogue, quantizes and stores."""
    between: tl.constexpr = _folding(
        epilogue_args.activation, epilogue_args.residual is not None, out.view.data.dtype
    )
    values = tl.fma(sums.to(tl.float32), factors[0], factors[1])
    inverse, zero_point = unrounding(out)
    if between == "nothing":
        if epilogue_args.residual is not None:
            codes = tl.load(address(epilogue_args.residual.view, index), mask)
            steps = centred(codes, scalar(epilogue_args.residual.zero_point), True)
            values = tl.fma(
                steps, scalar(epilogue_args.residual.scale) * inverse * factors[3], values
            )
        result = round_codes(values, out)
    elif between == "bend":
        # A leaky ReLU is `v + min(v, 0) * (slope - 1)`, and `factors[2]` holds `slope - 1`.
        result = round_codes(tl.fma(tl.minimum(values, 0.0), factors[2], values) + zero_point, out)
    else:
        if epilogue_args.residual is not None:
            values = tl.fma(load_values(epilogue_args.residual, index, mask), factors[3], values)
        result = quantize_roughly(_activate(values, epilogue_args, factors[2]), out)
    tl.store(address(out.view, index), result, mask)
