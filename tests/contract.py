"""The numerics contract: eager PyTorch's unfused graph, and how close an op must come to it."""

from dataclasses import replace

import torch
import torch.ao.quantization.fx._decomposed  # Registers quantized_decomposed without torchao.
import torch.nn.functional as F

from qops import routes

_decomposed = torch.ops.quantized_decomposed

MAX_STEPS = 0.6
MAX_WIDE_STEPS = 4  # Of a 16-bit code.
# A float result has no step. This share of the largest value is about 1/40 of an 8-bit one.
FLOAT_TOLERANCE = 1e-4

ACTIVATIONS = {
    "none": lambda x, epilogue: x,
    "relu": lambda x, epilogue: F.relu(x),
    "hardtanh": lambda x, epilogue: F.hardtanh(x, epilogue.alpha, epilogue.beta),
    "leaky_relu": lambda x, epilogue: F.leaky_relu(x, epilogue.alpha),
    "prelu": lambda x, epilogue: torch.where(x > 0, x, x * epilogue.slope),
    "sigmoid": lambda x, epilogue: F.sigmoid(x),
    "hardsigmoid": lambda x, epilogue: F.hardsigmoid(x),
    "hardswish": lambda x, epilogue: F.hardswish(x),
    "silu": lambda x, epilogue: F.silu(x),
    "gelu": lambda x, epilogue: F.gelu(x),
    "gelu_tanh": lambda x, epilogue: F.gelu(x, approximate="tanh"),
    "tanh": lambda x, epilogue: F.tanh(x),
}


def dequantize(x, axis=0):
    """The float32 values of a QTensor, whose parameters may be per channel along `axis`."""
    data, q = x.data, x.qparams
    if q.is_float:
        return data
    scale = torch.as_tensor(q.scale, dtype=torch.float64, device=data.device)
    zero_point = torch.as_tensor(q.zero_point, dtype=torch.int64, device=data.device)
    limits = *q.bounds, q.dtype
    if scale.numel() == zero_point.numel() == 1:
        return _decomposed.dequantize_per_tensor(data, float(scale), int(zero_point), *limits)
    vectors = torch.broadcast_tensors(scale, zero_point)
    return _decomposed.dequantize_per_channel(data, *vectors, axis % data.dim(), *limits)


def quantize(values, out):
    if out.is_float:
        return values
    affine = float(out.scale), int(out.zero_point)
    return _decomposed.quantize_per_tensor(values, *affine, *out.bounds, out.dtype)


def apply_epilogue(values, epilogue, channel_dim=1):
    values = values * epilogue.gain
    if epilogue.residual is not None:
        values = values + dequantize(epilogue.residual)
    if epilogue.slope is not None:
        shape = [-1 if dim == channel_dim % values.dim() else 1 for dim in range(values.dim())]
        epilogue = replace(epilogue, slope=epilogue.slope.reshape(shape))
    return activate(values, epilogue)


def activate(values, epilogue):
    """The slope must broadcast to `values`."""
    values = ACTIVATIONS[epilogue.activation](values, epilogue)
    scales = epilogue.slope is not None and epilogue.activation != "prelu"
    return values * epilogue.slope if scales else values


def _strides(tensor):
    """The strides that are ever stepped along."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]


def same_strides(result, expected):
    return _strides(result) == _strides(expected)


def assert_same_layout(result, expected, memory_format=None):
    """Eager's shape, dtype, device and strides, or the strides that `memory_format` asks for."""
    assert result.shape == expected.shape
    assert result.dtype == expected.dtype
    assert result.device == expected.device
    if memory_format is not None:
        expected = torch.empty_like(expected, memory_format=memory_format)
    assert _strides(result) == _strides(expected)


def assert_exact(result, values, out, memory_format=None):
    """For ops that move data: `result` is eager's quantization of the float `values`."""
    expected = quantize(values, out)
    assert_same_layout(result, expected, memory_format)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def assert_within_step(result, values, out, memory_format=None):
    """For ops that compute: each code is within 0.6 of the unrounded, clamped `values`."""
    assert_same_layout(result, quantize(values, out), memory_format)
    if out.is_float:
        largest = float(values.abs().max()) if values.numel() else 0.0
        expected, tolerance = values.double(), FLOAT_TOLERANCE * max(largest, 1.0)
    else:
        unrounded = values.double() / float(out.scale) + int(out.zero_point)
        expected = unrounded.clamp(*out.bounds)
        tolerance = MAX_WIDE_STEPS if out.dtype == torch.int16 else MAX_STEPS
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=tolerance)


def unfused(model, *args, **kwargs):
    """The reference for a quantized model: its eager q, dq and float ops."""
    with routes.unfused():
        return model(*args, **kwargs)
