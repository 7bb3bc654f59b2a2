"""Concatenation, which requantizes and optionally resizes each part straight into the result."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from qops.ops.checks import check_operand
from qops.ops.layout import format_of, new_result
from qops.ops.pointwise import Kernels as PointwiseKernels
from qops.ops.schema import OPERAND, Kind, Op, plain
from qops.ops.upsample import Kernels as UpsampleKernels
from qops.ops.upsample import check_resize, for_both_axes, resampling_of, resized_shape
from qops.spec.values import NO_EPILOGUE, QParams, QTensor, Resize

Resizes = Sequence[Resize | None]


class Kernels(PointwiseKernels, UpsampleKernels, Protocol):
    """A part is copied or resized into its place, so `cat` has no kernel of its own."""


def cat(
    parts: Sequence[QTensor],
    dim: int = 0,
    *,
    resizes: Resizes | None = None,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Concatenates tensors that may differ in quantization, and optionally resizes each first.

    Args:
        parts: Codes or floats. Their scales and zero points must be numbers, not tensors.
        dim: The dimension to join along.
        resizes: For each part, a `Resize` or None. A part that is resized must be [N, C, H, W].
        out: The quantization of the result.
        memory_format: The layout of the result, by default the one that eager would give.
    """
    # These checks cannot wait for the registered op: without a tensor it is never dispatched, and
    # its flattened arguments do not tell a missing size or factor from a zero.
    if not parts:
        raise ValueError("parts must not be empty")
    resizes = [each and for_both_axes(each) for each in resizes or ()]
    for resize in resizes:
        if resize is not None:
            check_resize(resize)
    return CAT(parts, resizes or [None] * len(parts), dim, out, memory_format)


def _pack_parts(parts: Sequence[QTensor]) -> tuple[list[Any], ...]:
    data, scales, zero_points, *tensors = map(list, zip(*map(OPERAND.pack, parts), strict=True))
    if any(value is not None for values in tensors for value in values):
        raise TypeError("scales and zero points must be numbers")
    return data, scales, zero_points


def _unpack_parts(parts: list[Tensor], scales: list[float], zeros: list[int]) -> list[QTensor]:
    if not len(parts) == len(scales) == len(zeros):
        raise ValueError("parts, scales and zero_points must have the same length")
    return [QTensor(t, QParams(scales[i], zeros[i], t.dtype)) for i, t in enumerate(parts)]


def _pack_resizes(resizes: Resizes) -> tuple[list[Any], ...]:
    # A schema has no optional numbers in lists, so "none" and zeros stand for what is absent.
    filled = [resize or Resize("none") for resize in resizes]
    return (
        [resize.mode for resize in filled],
        [size for resize in filled for size in resize.size or (0, 0)],
        [factor for resize in filled for factor in resize.scale_factors or (0.0, 0.0)],
        [resize.align_corners for resize in filled],
    )


def _unpack_resizes(
    modes: list[str], sizes: list[int], factors: list[float], align_corners: list[bool]
) -> Resizes:
    if not 2 * len(modes) == len(sizes) == len(factors) == 2 * len(align_corners):
        raise ValueError("sizes and scale_factors must hold a height and a width for each part")

    def given(values: list[Any], i: int) -> Any:
        return (values[2 * i], values[2 * i + 1]) if values[2 * i] != 0 else None

    return [
        None if mode == "none" else Resize(mode, given(sizes, i), given(factors, i), align)
        for i, (mode, align) in enumerate(zip(modes, align_corners, strict=True))
    ]


def _shapes(parts: Sequence[QTensor], resizes: Resizes) -> list[list[int]]:
    return [
        list(resized_shape(f"parts[{i}]", part.data, resize) if resize else part.data.shape)
        for i, (part, resize) in enumerate(zip(parts, resizes, strict=True))
    ]


def _allocate(
    parts: Sequence[QTensor],
    resizes: Resizes,
    dim: int,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    if len(resizes) != len(parts):
        raise ValueError("resizes must have one entry for each of parts")
    shapes = _shapes(parts, resizes)
    rank = len(shapes[0])
    if not -rank <= dim < rank:
        raise ValueError(f"dim {dim} is out of range for {rank} dimensions")
    dim %= rank
    before, after = shapes[0][:dim], shapes[0][dim + 1 :]
    for i, shape in enumerate(shapes):
        check_operand(f"parts[{i}]", parts[i], parts[0].data.device)
        if len(shape) != rank or shape[:dim] != before or shape[dim + 1 :] != after:
            raise ValueError(f"parts[{i}] of shape {shape} does not fit {shapes[0]} at dim {dim}")
    if memory_format is None:
        formats = {format_of(part.data) for part in parts}
        memory_format = formats.pop() if len(formats) == 1 else torch.contiguous_format
    length = sum(shape[dim] for shape in shapes)
    return new_result(parts[0].data, (*before, length, *after), out, memory_format)


def _compute(
    kernels: Kernels, parts: Sequence[QTensor], resizes: Resizes, dim: int, out: QTensor
) -> None:
    places = out.data.split([shape[dim] for shape in _shapes(parts, resizes)], dim)
    for part, resize, place in zip(parts, resizes, places, strict=True):
        if not place.numel():
            continue
        if resize is None:
            kernels.pointwise(part, None, NO_EPILOGUE, out.with_data(place))
        else:
            resampling = resampling_of(resize, part.data, place)
            kernels.upsample(part, resampling, NO_EPILOGUE, out.with_data(place))


CAT = Op(
    "cat",
    {
        "parts": Kind(
            ("Tensor[] parts", "float[] scales", "int[] zero_points"), _pack_parts, _unpack_parts
        ),
        "resizes": Kind(
            ("str[] modes", "SymInt[] sizes", "float[] scale_factors", "bool[] align_corners"),
            _pack_resizes,
            _unpack_resizes,
        ),
        "dim": plain("int"),
    },
    _allocate,
    _compute,
)
CATS = CAT.replaces("cat concat concatenate", role="if read")
STACK = CAT.replaces("stack", role="glue")
CHANNEL_SHUFFLE = CAT.replaces("channel_shuffle", role="view")
