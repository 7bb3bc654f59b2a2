"""Groups of ATen ops that the quantizer treats alike."""

import operator
from typing import Any

import torch

from qops.ops import cat, conv, gemm, norm, pointwise, upsample
from qops.quantizer import internals
from qops.spec import activations

aten = torch.ops.aten
_decomposed = torch.ops.quantized_decomposed

_SPANS = ("tensor", "channel", "token")
QUANTIZE_OPS: Any = tuple(getattr(_decomposed, f"quantize_per_{span}") for span in _SPANS)
DEQUANTIZE_OPS: Any = tuple(getattr(_decomposed, f"dequantize_per_{span}") for span in _SPANS)

CONVS, TRANSPOSED = conv.CONVOLUTIONS.packets, conv.TRANSPOSED.packets
PRODUCTS = gemm.PRODUCTS.packets
LAYERS = (*CONVS, *TRANSPOSED, *gemm.LINEAR.packets, *gemm.ADDMM.packets, *PRODUCTS)
ROW_NORMS = norm.ROW_NORMS.packets
NORMS = (*ROW_NORMS, *norm.GROUP_NORMS.packets)
NEAREST, BILINEAR = upsample.NEAREST.packets, upsample.BILINEAR.packets
CATS = cat.CATS.packets
CASTS = (aten.to, internals.TO_COPY, aten.type_as)
ACTIVATIONS = pointwise.ACTIVATION_OPS.packets
# A kernel can multiply the result of these by a factor for each channel.
SCALABLE = tuple(getattr(aten, name) for name in activations.aten_names(activations.SCALABLE))
VIEWS = (
    *(aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze),
    *(aten.permute, aten.transpose, aten.t, aten.mT, aten.expand, aten.contiguous, aten.clone),
    *(aten.slice, aten.select, aten.narrow, aten.chunk, aten.split, aten.split_with_sizes),
    *(aten.unbind, aten.view_as, aten.expand_as, operator.getitem),
)

# How many dimensions follow the channels, in what each of these layers reads and writes.
TRAILING = {aten.linear: 0, aten.conv1d: 1, aten.conv2d: 2, aten.conv3d: 3}
