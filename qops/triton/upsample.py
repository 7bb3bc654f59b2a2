"""Nearest and bilinear resizing."""

import triton
import triton.language as tl
from torch import Tensor

from qops.ops.kernels import Resampling
from qops.ops.values import Epilogue, QTensor
from qops.triton.codes import (
    Input,
    Output,
    centred,
    dequantize,
    input_of,
    keeps_codes,
    output_of,
    per_channel,
    requantize,
    scalar,
)
from qops.triton.epilogue import Tail, finish, tail_of
from qops.triton.images import Image, is_channels_last, locate, tile_image
from qops.triton.tuning import launch_tuned
from qops.triton.views import address, load, offsets, program, with_unit


@triton.jit
def _source(index: tl.tensor, step: tl.tensor, size: tl.tensor, rule: tl.constexpr) -> tl.tuple:
    """The pixel that `index` reads, and the weight of the next one. See `Resampling`."""
    position = index.to(tl.float32)
    if rule == "nearest-exact" or rule == "bilinear":
        position += 0.5
    position *= tl.cast(step, tl.float32)
    if rule == "bilinear":
        position = tl.maximum(position - 0.5, 0.0)
    pixel = tl.minimum(position.to(index.dtype), size - 1)
    return pixel, tl.minimum(position - pixel.to(tl.float32), 1.0)


@triton.jit
def _nearest_kernel(
    x: Input,
    out: Output,
    tail: Tail,
    image: Image,
    narrow: Image,
    height: tl.tensor,
    width: tl.tensor,
    steps: tl.tuple,
    rule: tl.constexpr,
    doublings: tl.constexpr,
    only_moves: tl.constexpr,
    keep: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """With `doublings`, whole rows of `narrow`, the image before widening, are interleaved."""
    number = program(x.view, out.view)
    if doublings > 0:
        n, c, y, column, mask, _ = locate(number, narrow, tile, 1 << doublings)
        codes = tl.load(address(x.view, (n, c, y // (1 << doublings), column)), mask)
    else:
        n, c, y, column, mask, _ = locate(number, image, tile)
        y, _ = _source(y, steps[0], height, rule)
        column, _ = _source(column, steps[1], width, rule)
        codes = load(address(x.view, (n, c, y, column)), mask, None, not image.channels_last)
    n, c, y, column, mask, has_channel = locate(number, image, tile)
    result = requantize(codes, x, out, keep) if only_moves else codes
    for _ in tl.static_range(doublings):
        result = tl.interleave(result, result)
    if only_moves:
        tl.store(out.view.data + offsets(out.view, n, c, y, column), result, mask)
    else:
        slope = per_channel(tail.slope, c, has_channel)
        finish(dequantize(result, x), slope, tail, out, (n, c, y, column), mask)


@triton.jit
def _bilinear_kernel(
    x: Input,
    out: Output,
    tail: Tail,
    image: Image,
    height: tl.tensor,
    width: tl.tensor,
    steps: tl.tuple,
    rule: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    n, c, y, column, mask, has_channel = locate(program(x.view, out.view), image, tile)
    top, down = _source(y, steps[0], height, rule)
    left, across = _source(column, steps[1], width, rule)
    scale, zero_point = scalar(x.scale), scalar(x.zero_point)
    rows, row_weights = (top, tl.minimum(top + 1, height - 1)), ((1 - down) * scale, down * scale)
    columns, column_weights = (left, tl.minimum(left + 1, width - 1)), (1 - across, across)
    values = tl.full(mask.shape, 0, tl.float32)
    for i in tl.static_range(2):
        for j in tl.static_range(2):
            places = address(x.view, (n, c, rows[i], columns[j]))
            codes = load(places, mask, None, not image.channels_last)
            values = tl.fma(centred(codes, zero_point), row_weights[i] * column_weights[j], values)
    finish(values, per_channel(tail.slope, c, has_channel), tail, out, (n, c, y, column), mask)


def _doublings(x: Tensor, steps: tuple[float, float], out: Tensor) -> int:
    """log2 of the factor, where nearest resizing repeats the pixels of planes 2, 4 or 8 times."""
    doublings = {(0.5, 0.5): 1, (0.25, 0.25): 2, (0.125, 0.125): 3}.get(steps, 0)
    # Past 2**23, float32 positions stop being exact.
    repeats = all(x.shape[axis] << doublings == out.shape[axis] < 2**23 for axis in (2, 3))
    return doublings if repeats and not is_channels_last(out) else 0


def upsample(x: QTensor, resampling: Resampling, epilogue: Epilogue, out: QTensor) -> None:
    operands = input_of(x), output_of(out), tail_of(epilogue)
    (height, width), steps = x.data.shape[2:], resampling.steps
    if resampling.mode == "bilinear":
        image, tile, extent = tile_image(out.data, 2048, 256)
        rule = "corners" if resampling.align_corners else "bilinear"
        sizes = image, height, width, steps
        launch_tuned(_bilinear_kernel, extent, tile, out.data, *operands, *sizes, rule)
        return
    doublings = _doublings(x.data, steps, out.data)
    image, tile, extent = tile_image(out.data, 8192 if doublings else 4096, 256)
    narrow = image._replace(pixels=image.pixels >> doublings, width=with_unit(width))
    flags = resampling.mode, doublings, epilogue.is_identity, keeps_codes(x, out)
    launch_tuned(
        _nearest_kernel,
        extent,
        tile,
        out.data,
        *operands,
        *(image, narrow if doublings else None, height, width, steps),
        *flags,
    )
