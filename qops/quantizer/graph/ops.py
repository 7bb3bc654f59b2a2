"""Groups of ATen ops that the quantizer treats alike."""

import operator
from typing import Any

import torch

from qops.quantizer import internals

aten = torch.ops.aten
_decomposed = torch.ops.quantized_decomposed

_SPANS = ("tensor", "channel", "token")
QUANTIZE_OPS: Any = tuple(getattr(_decomposed, f"quantize_per_{span}") for span in _SPANS)
DEQUANTIZE_OPS: Any = tuple(getattr(_decomposed, f"dequantize_per_{span}") for span in _SPANS)

CONVS = (aten.conv1d, aten.conv2d, aten.conv3d)
TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
PRODUCTS = (aten.mm, aten.matmul, aten.bmm)
LAYERS = (*CONVS, *TRANSPOSED, aten.linear, aten.addmm, *PRODUCTS)
ROW_NORMS = (aten.layer_norm, aten.rms_norm)
NORMS = (*ROW_NORMS, aten.group_norm, aten.instance_norm)
NEAREST = (aten.upsample_nearest2d, internals.NEAREST_EXACT)
BILINEAR = (aten.upsample_bilinear2d,)
CATS = (aten.cat, aten.concat, aten.concatenate)
CASTS = (aten.to, internals.TO_COPY, aten.type_as)
ACTIVATIONS = (
    *(aten.relu, aten.relu6, aten.hardtanh, aten.leaky_relu, aten.prelu, aten.gelu),
    *(aten.sigmoid, aten.hardsigmoid, aten.hardswish, aten.silu, aten.tanh),
)
VIEWS = (
    *(aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze),
    *(aten.permute, aten.transpose, aten.t, aten.mT, aten.expand, aten.contiguous, aten.clone),
    *(aten.slice, aten.select, aten.narrow, aten.chunk, aten.split, aten.split_with_sizes),
    *(aten.unbind, aten.view_as, aten.expand_as, operator.getitem),
)

# How many dimensions follow the channels, in what each of these layers reads and writes.
TRAILING = {aten.linear: 0, aten.conv1d: 1, aten.conv2d: 2, aten.conv3d: 3}
