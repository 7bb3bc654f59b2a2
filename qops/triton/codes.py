"""Quantized tensors as kernel arguments, and conversions between their codes and real values.

`quantize`, `dequantize` and `requantize` round exactly as eager does.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qops.spec.values import CODE_RANGES, Gained, QTensor
from qops.triton.packed import lift, lifted, saturate
from qops.triton.views import IN_ORDER, Axes, View, address, constant, view_of

# A number or a tensor on the host, and a number or a pointer in the kernel.
Scalar = Any
# (number, 1) for a value that all channels share, or (tensor, stride) for one value per channel.
PerChannel = tuple[Scalar, int]


# The order of the fields in these kernel arguments matters. After a loop, Triton 3.6 loses the
# constexprs of a nested tuple, unless the outer tuple ends in a constexpr or holds its other fields
# before the nested one.
class Input(NamedTuple):
    """An input tensor, with its per-tensor scale and zero point."""

    scale: Scalar
    zero_point: Scalar
    view: View


class Weight(NamedTuple):
    """A weight, with its scale, zero point and bias, each of which may be per channel."""

    view: View
    scale: PerChannel
    zero_point: PerChannel
    bias: PerChannel


class Output(NamedTuple):
    """A result tensor, with its quantization and the bounds `low..high` of its codes.

    A `scale` that is a number has already been inverted. One that is a tensor has not.
    """

    scale: Scalar
    zero_point: Scalar
    low: float
    high: float
    view: View
    # For `low` and `high`: whether it is tighter than the dtype's limit, so needs its own clamp.
    clamps: tl.constexpr


def _scalar_of(value: float | Tensor) -> Scalar:
    # Triton would compile anew for an integer that is 1 or a multiple of 16.
    return value if isinstance(value, Tensor) else float(value)


def per_channel_of(value: float | Tensor) -> PerChannel:
    if isinstance(value, Tensor):
        return value, value.stride(0) if value.numel() > 1 else 0
    return float(value), 1


def gains_of(x: QTensor | None) -> PerChannel:
    """The per-channel gains of `x`, or 1 if it has none."""
    return per_channel_of(x.gains if isinstance(x, Gained) else 1.0)


def input_of(x: QTensor, axes: Axes = IN_ORDER) -> Input:
    qparams = x.qparams
    return Input(_scalar_of(qparams.scale), _scalar_of(qparams.zero_point), view_of(x.data, axes))


def weight_of(
    weight: QTensor, bias: Tensor | None, axes: Axes = IN_ORDER, fixed: bool = False
) -> Weight:
    vectors = weight.qparams.scale, weight.qparams.zero_point, 0.0 if bias is None else bias
    return Weight(view_of(weight.data, axes, fixed), *map(per_channel_of, vectors))


def output_of(out: QTensor, axes: Axes = IN_ORDER) -> Output:
    scale, (low, high) = out.qparams.scale, out.qparams.bounds
    return Output(
        scale if isinstance(scale, Tensor) else 1 / scale,
        _scalar_of(out.qparams.zero_point),
        float(low),
        float(high),
        view_of(out.data, axes),
        constant(_clamps(out)),
    )


def _clamps(out: QTensor) -> tuple[bool, bool]:
    (low, high), q = out.qparams.bounds, out.qparams
    lowest, highest = CODE_RANGES.get(q.dtype, q.bounds)
    return low > lowest, high < highest


def keeps_codes(x: QTensor, out: QTensor) -> bool:
    """Whether requantizing is known to change nothing, without reading device memory."""
    old, new = x.qparams, out.qparams
    if any(isinstance(v, Tensor) for v in (old.scale, old.zero_point, new.scale, new.zero_point)):
        return False
    same = (old.dtype, old.scale, old.zero_point) == (new.dtype, new.scale, new.zero_point)
    # Under a huge scale, values overflow.
    return bool(same and old.scale < 1e30 and not any(_clamps(out)))


@triton.jit
def scalar(argument: tl.tensor) -> tl.tensor:
    """The float32 value of a `Scalar` argument, which is loaded if it is a pointer."""
    value = argument
    if value.dtype.is_ptr():
        value = tl.load(value)
    return value.to(tl.float32)


@triton.jit
def per_channel(
    argument: tl.tuple, channel: tl.tensor, mask: tl.tensor, dtype: tl.constexpr = tl.float32
) -> tl.tensor:
    """The values of a `PerChannel` argument for `channel`. A shared number stays a scalar."""
    value = argument[0]
    if value.dtype.is_ptr():
        value = tl.load(value + channel.to(tl.int64) * argument[1], mask, other=0)
    return value.to(dtype)


@triton.jit
def centred(codes: tl.tensor, zero_point: tl.tensor, in_words: tl.constexpr = False) -> tl.tensor:
    """`codes - zero_point` as float32. Floats are only converted. See `lifted` for `in_words`."""
    if codes.dtype.is_floating():
        steps = codes.to(tl.float32)
    elif codes.dtype == tl.int16:
        steps = codes.to(tl.float32) - zero_point
    else:
        steps = lifted(codes, in_words) - lift(zero_point, codes.dtype)
    return steps


@triton.jit
def dequantize(codes: tl.tensor, x: Input) -> tl.tensor:
    if codes.dtype.is_floating():
        values = codes.to(tl.float32)
    else:
        values = centred(codes, scalar(x.zero_point)) * scalar(x.scale)
    return values


@triton.jit
def load_values(x: Input, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    return dequantize(tl.load(address(x.view, index), mask), x)


@triton.jit
def _inverse_scale(out: Output) -> tl.tensor:
    inverse = out.scale
    if inverse.dtype.is_ptr():
        inverse = 1.0 / tl.load(inverse).to(tl.float64)
    return tl.cast(inverse, tl.float32)


@triton.jit
def unrounding(out: Output) -> tl.tuple:
    """The inverse scale and the zero point: `round_codes` takes `value * inverse + zero_point`."""
    return _inverse_scale(out), scalar(out.zero_point)


@triton.jit
def round_codes(unrounded: tl.tensor, out: Output) -> tl.tensor:
    """Rounds and clamps values that are already scaled and have the zero point added.

    This is faster than `quantize`. But since the zero point is added before rounding, an odd one
    sends ties the other way than in eager.
    """
    if out.clamps[0]:
        unrounded = tl.maximum(unrounded, scalar(out.low), tl.PropagateNan.ALL)
    if out.clamps[1]:
        unrounded = tl.minimum(unrounded, scalar(out.high), tl.PropagateNan.ALL)
    return saturate(unrounded, out.view.data.dtype.element_ty)


@triton.jit
def quantize_roughly(values: tl.tensor, out: Output) -> tl.tensor:
    """Quantizes with one FMA, for ops that need not round ties as eager does. Floats are kept."""
    if out.view.data.dtype.element_ty.is_floating():
        result = values
    else:
        inverse, zero_point = unrounding(out)
        result = round_codes(tl.fma(values, inverse, zero_point), out)
    return result


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    x = tl.maximum(x, tl.cast(low, tl.float32), tl.PropagateNan.ALL)
    return tl.minimum(x, tl.cast(high, tl.float32), tl.PropagateNan.ALL)


@triton.jit
def quantize(values: tl.tensor, out: Output, may_be_nan: tl.constexpr) -> tl.tensor:
    """Quantizes `values` exactly as eager does, or casts them if `out` holds floats."""
    dtype: tl.constexpr = out.view.data.dtype.element_ty
    if dtype.is_floating():
        result = values.to(dtype)
    else:
        zero_point = scalar(out.zero_point)
        steps = values * _inverse_scale(out)
        clamped = tl.minimum(tl.maximum(steps, out.low - zero_point), out.high - zero_point)
        # Adding 1.5 × 2**23 rounds half to even and leaves the integer in the low bits.
        codes = (clamped + 12582912.0).to(tl.int32, bitcast=True) + zero_point.to(tl.int32)
        if may_be_nan:
            codes = tl.where(steps == steps, codes, 0)
        result = codes.to(dtype)
    return result


@triton.jit
def requantize(codes: tl.tensor, x: Input, out: Output, keep: tl.constexpr) -> tl.tensor:
    """Converts `codes` from `x`'s quantization to `out`'s. `keep` comes from `keeps_codes`."""
    result = codes
    if not keep:
        result = quantize(dequantize(codes, x), out, codes.dtype.is_floating())
    return result
