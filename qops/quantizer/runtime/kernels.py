"""Runs one layer on the int8 kernels, from a float input to a float result.

This is the layer-by-layer route. Each function quantizes its own input, and the values between
layers carry no gains.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qops.graphs.nodes import per_axis
from qops.native import library
from qops.native.blob import Writer, as_tensor
from qops.ops import direct
from qops.ops.conv import CONV2D, conv2d, four_sides
from qops.ops.dynamic import dynamic_gemm
from qops.ops.gemm import GEMM
from qops.ops.pointwise import POINTWISE
from qops.ops.providers import uses_triton
from qops.ops.schema import Op
from qops.quantizer.runtime.stored import Stored
from qops.quantizer.tracing.signature import is_channels_last
from qops.spec.values import FLOAT, NO_EPILOGUE, Epilogue, QParams, QTensor, joined_bytes

_MOST_BLOBS = 16  # How many native programs each layer caches.


def wake(device: torch.device) -> None:
    """Loads the CPU kernels. An op's first call would too, but after a slow check in Python."""
    if not (library.is_serving or uses_triton(device)):
        library.serve()


# Runs an op on the arguments that follow it.
Run = Callable[..., Tensor]


def _now(op: Op, *arguments: Any) -> Tensor:
    return op(*arguments)


def _bytes(x: Tensor, stored: Stored, layout: Any = None, run: Run = _now) -> list[QTensor]:
    """Quantizes `x` as the layer's input, into one tensor of codes or two.

    A 16-bit input is one int16 tensor on the CPU, where its scales allow. Otherwise it is two int8
    ones: the high byte, and its excess over `x`, whose product the caller must subtract.
    """
    factor, found = None if stored.gains is None else QTensor(stored.gains), list[QTensor]()
    roundings = [QParams(byte.scale, byte.zero_point) for byte in stored.bytes]
    if len(roundings) > 1 and not uses_triton(x.device) and (whole := joined_bytes(*roundings)):
        roundings = [whole]
    for out in roundings:
        epilogue = Epilogue(residual=found[0], gain=-1.0) if found else NO_EPILOGUE
        found.append(QTensor(run(POINTWISE, QTensor(x), factor, epilogue, out, layout), out))
    return found


def _of_bytes(layer: Callable[[QTensor, Any], Tensor], codes: list[QTensor], bias: Any) -> Tensor:
    """Runs `layer` on what `_bytes` returned, and subtracts the excess if there is one."""
    result = layer(codes[0], bias)
    return result.sub_(layer(codes[1], None)) if len(codes) > 1 else result


def _blob(tensors: list[Tensor], steps: list[tuple[Op, Any, Tensor]]) -> Tensor:
    """Serializes recorded calls as a native program (a blob) whose inputs are `tensors`.

    Each step is an op, its arguments, and the tensor that it returned.
    """
    writer = Writer()
    values = {id(each): writer.add("input", each.dtype) for each in tensors}
    for op, arguments, result in steps:
        given = [values[id(a)] if isinstance(a, Tensor) else a for a in op.pack(arguments)]
        values[id(result)] = writer.add_op(op.overload, given)
    writer.add("output", values[id(result)], results=0)
    return as_tensor(writer.finish())


def _round_and_multiply(
    op: Op, x: Tensor, stored: Stored, bias: Any, window: tuple[Any, ...], layouts: tuple[Any, Any]
) -> Tensor:
    """Quantizes `x`, and runs the GEMM or convolution `op` on it.

    On the CPU the first call is recorded, and later calls run as one native program, which works
    through a large image in bands of rows.

    Args:
        window: The arguments of `op` that follow the bias, such as a convolution's stride.
        layouts: The memory formats of the quantized input and of the result.
    """
    codes, scales = stored.codes.T if stored.axis else stored.codes, stored.scales
    tensors = [t for t in (x, codes, scales, stored.gains, bias) if t is not None]
    is_native = x.is_cpu and library.is_serving and not direct.must_see_ops()
    if is_native and (blob := stored.blobs.get(key := (window, layouts, bias is None))) is not None:
        with suppress(ValueError):  # On a bad argument, the ops below give a clearer error.
            return direct.CALL(blob, tensors)
    steps: list[tuple[Op, Any, Tensor]] = []

    def run(op: Op, *arguments: Any) -> Tensor:
        steps.append((op, arguments, op(*arguments)))
        return steps[-1][2]

    weight, epilogue = QTensor(codes, QParams(scales)), NO_EPILOGUE
    high, *low = _bytes(x, stored, layouts[0], run)
    for excess in low:
        rest = run(op, excess, weight, None, *window, Epilogue(gain=-1.0), FLOAT, layouts[1])
        epilogue = Epilogue(residual=QTensor(rest))
    result = run(op, high, weight, bias, *window, epilogue, QTensor(x).qparams, layouts[1])
    if is_native and len(stored.blobs) < _MOST_BLOBS and len(set(map(id, tensors))) == len(tensors):
        stored.blobs[key] = _blob(tensors, steps)
    return result


def linear(x: Tensor, stored: Stored, bias: Any) -> Tensor:
    assert stored.input is not None
    if stored.input.span == "calibration":
        return _round_and_multiply(GEMM, x, stored, bias, (), (torch.contiguous_format, None))
    weight = QTensor(stored.codes.T if stored.axis else stored.codes, QParams(stored.scales))
    per_row = stored.input.span == "token"
    return dynamic_gemm(x.float(), weight, bias, per_row=per_row, out=QTensor(x).qparams)


def _along_depth(x: QTensor, size: int, stride: int, sides: Sequence[int], gap: int) -> Tensor:
    """Unfolds the depth axis of [N, C, D, H, W], so that a 2-D convolution can do a 3-D one.

    The result has an image for each output depth, with the filter's depth taps as more channels.
    """
    padded = F.pad(x.data, (0, 0, 0, 0, *sides), value=float(x.qparams.zero_point))
    taps = padded.unfold(2, (size - 1) * gap + 1, stride)[..., ::gap]
    return taps.permute(0, 2, 3, 4, 1, 5).flatten(4).flatten(0, 1).permute(0, 3, 1, 2)


def convolution(
    x: Tensor, stored: Stored, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """A 1-D, 2-D or 3-D convolution of a batched input. All three run on the 2-D kernel."""
    rank, taps = x.dim() - 2, stored.shape[2:]
    stride, dilation = tuple(per_axis(stride, rank)), tuple(per_axis(dilation, rank))
    if padding == "same":
        sides = tuple(four_sides(padding, taps, dilation))
    else:
        sides = tuple(per_axis(0 if padding == "valid" else padding, rank)) * 2
    if rank == 2:
        is_last = is_channels_last(x) or is_channels_last(stored.codes)
        layouts = torch.channels_last, torch.channels_last if is_last else torch.contiguous_format
        geometry = stride, sides, dilation, groups, 1
        return _round_and_multiply(CONV2D, x, stored, bias, geometry, layouts)
    weight = QTensor(stored.codes, QParams(stored.scales))

    def line(codes: QTensor, bias: Any) -> Tensor:
        image, filters = (each.with_data(each.data[:, :, None]) for each in (codes, weight))
        step, ends, gap = [1, *stride], [0, sides[0], 0, sides[1]], [1, *dilation]
        return conv2d(image, filters, bias, step, ends, gap, groups, out=FLOAT)[:, :, 0]

    def volume(codes: QTensor, bias: Any) -> Tensor:
        image = codes.with_data(_along_depth(codes, taps[0], stride[0], sides[::3], dilation[0]))
        filters, ends = weight.with_data(weight.data.flatten(1, 2)), [*sides[1:3], *sides[4:]]
        planes = conv2d(image, filters, bias, stride[1:], ends, dilation[1:], groups, out=FLOAT)
        return planes.unflatten(0, (len(x), -1)).transpose(1, 2)

    return _of_bytes(line if rank == 1 else volume, _bytes(x, stored), bias).contiguous()


def transposed(
    x: Tensor,
    stored: Stored,
    bias: Any,
    stride: Any,
    padding: Any,
    extra: Any,
    groups: int,
    dilation: Any,
) -> Tensor:
    """A transposed convolution of a batched input. `extra` is PyTorch's `output_padding`.

    One 1×1 convolution computes the products of all filter taps, and each tap's products are then
    added at their offset in the result (col2im).
    """
    weight = stored.codes.transpose(0, 1) if stored.axis else stored.codes
    (batch, _, *sizes), (outputs, inputs, *taps) = x.shape, weight.shape
    stride, padding, extra, dilation = (
        per_axis(v, len(sizes)) for v in (stride, padding, extra, dilation)
    )
    filters = weight.flatten(2).transpose(1, 2).reshape(-1, inputs, 1, 1)
    each_tap = QTensor(filters, QParams(stored.scales.repeat_interleave(len(filters) // outputs)))
    codes = _bytes(x.flatten(2)[:, :, None], stored, torch.channels_last)
    layer = partial(conv2d, groups=groups, out=FLOAT, memory_format=torch.contiguous_format)
    parts = _of_bytes(lambda each, _: layer(each, each_tap), codes, None)
    parts = parts.view(batch, outputs, -1, *sizes)
    axes = list(zip(sizes, taps, stride, dilation, extra, strict=True))
    whole = x.new_zeros(
        batch, outputs, *((n - 1) * s + (k - 1) * d + 1 + e for n, k, s, d, e in axes)
    )
    for index, tap in enumerate(product(*map(range, taps))):
        places = (
            slice(t * d, t * d + (n - 1) * s + 1, s)
            for t, (n, _, s, d, _) in zip(tap, axes, strict=True)
        )
        place: Any = (..., *places)
        whole[place] += parts[:, :, index]
    inside: Any = (..., *(slice(p, -p or None) for p in padding))
    result = whole[inside]
    result = result if bias is None else result + bias.view(-1, *[1] * len(sizes))
    layout = torch.channels_last if is_channels_last(x) else torch.contiguous_format
    return result.contiguous(memory_format=layout)
