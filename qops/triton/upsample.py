"""Nearest and bilinear resizing."""

import triton
import triton.language as tl
from torch import Tensor

from qops.spec.kernels import Resampling
from qops.spec.values import Epilogue, QTensor
from qops.triton.bands import (
    Bands,
    has_channel,
    has_channel_runs,
    load_row,
    locate_band,
    store_row,
    tile_bands,
)
from qops.triton.bicubic import bicubic
from qops.triton.codes import (
    Input,
    Output,
    dequantize,
    input_of,
    keeps_codes,
    output_of,
    per_channel,
    quantize,
    requantize,
    scalar,
    unrounding,
)
from qops.triton.enlarge import enlarge
from qops.triton.epilogue import EpilogueArgs, apply_epilogue, epilogue_args_of, finish, round_blend
from qops.triton.images import Image, is_channels_last, locate, tile_image
from qops.triton.packed import lift, lifted
from qops.triton.tuning import launch_tuned
from qops.triton.views import address, offsets, program, with_unit


@triton.jit
def source_of(index: tl.tensor, step: tl.tensor, size: tl.tensor, rule: tl.constexpr) -> tl.tuple:
    """The input pixel that the output `index` reads, and the weight of the pixel after it.

    `rule` is a mode of `Resampling`, or "corners" for bilinear with `align_corners`.
    """
    position = index.to(tl.float32)
    if rule == "nearest-exact" or rule == "bilinear":
        position += 0.5
    position *= tl.cast(step, tl.float32)
    if rule == "bilinear":
        position = tl.maximum(position - 0.5, 0.0)
    pixel = tl.minimum(position.to(index.dtype), size - 1)
    return pixel, tl.minimum(position - pixel.to(tl.float32), 1.0)


@triton.jit
def _doubling_kernel(
    x: Input,
    out: Output,
    epilogue_args: EpilogueArgs,
    image: Image,
    narrow: Image,
    doublings: tl.constexpr,
    only_moves: tl.constexpr,
    keep: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Nearest upsampling of NCHW by `2**doublings`, by interleaving loaded rows with themselves.

    `image` describes `out`. `narrow` describes an image of the output's height and the input's
    width. `only_moves` says that there is no epilogue.
    """
    number = program(x.view, out.view)
    n, c, y, column, mask, _ = locate(number, narrow, tile, 1 << doublings)
    codes = tl.load(address(x.view, (n, c, y // (1 << doublings), column)), mask)
    n, c, y, column, mask, exists = locate(number, image, tile)
    result = requantize(codes, x, out, keep) if only_moves else codes
    for _ in tl.static_range(doublings):
        result = tl.interleave(result, result)
    if only_moves:
        tl.store(out.view.data + offsets(out.view, n, c, y, column), result, mask)
    else:
        slope = per_channel(epilogue_args.slope, c, exists)
        finish(dequantize(result, x), slope, epilogue_args, out, (n, c, y, column), mask)


@triton.jit
def _nearest_kernel(
    x: Input,
    out: Output,
    epilogue_args: EpilogueArgs,
    bands: Bands,
    height: tl.tensor,
    width: tl.tensor,
    steps: tl.tuple,
    rule: tl.constexpr,
    only_moves: tl.constexpr,
    keep: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Nearest resizing of `x` [N, C, height, width] to any size, in bands of output rows.

    Each input row is gathered once, and stored to every output row of the band that repeats it.
    """
    y, stop, n, c, column, mask, places = locate_band(
        program(x.view, out.view), out.view, bands, tile
    )
    sources = offsets(x.view, n, c, 0, source_of(column, steps[1], width, rule)[0])
    slope = per_channel(epilogue_args.slope, c, has_channel(c, bands))
    wanted = source_of(y, steps[0], height, rule)[0]
    while y < stop:
        row = wanted
        codes = load_row(address(x.view, (0, 0, row, 0)), sources, mask, bands)
        widened = requantize(codes, x, out, keep) if only_moves else dequantize(codes, x)
        while (y < stop) & (wanted == row):
            result = widened
            if not only_moves:
                values = apply_epilogue(widened, slope, epilogue_args, (n, c, y, column), mask)
                result = quantize(values, out, True)
            store_row(out.view, y, places, result, mask)
            y += 1
            wanted = source_of(y, steps[0], height, rule)[0]


@triton.jit
def mix(a: tl.tensor, b: tl.tensor, weight: tl.tensor, finite: tl.constexpr) -> tl.tensor:
    """Interpolates from `a` to `b`. The faster form is for `finite` values: it turns inf to NaN."""
    return tl.fma(b - a, weight, a) if finite else tl.fma(a, 1 - weight, b * weight)


@triton.jit
def _bilinear_kernel(
    x: Input,
    out: Output,
    epilogue_args: EpilogueArgs,
    bands: Bands,
    height: tl.tensor,
    width: tl.tensor,
    steps: tl.tuple,
    gap: tl.tensor,
    rule: tl.constexpr,
    folds: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Bilinear resizing of `x` [N, C, height, width] to any size, in bands of output rows.

    Each input row is interpolated horizontally once, and each output row is then interpolated
    between two of those. `gap` is the distance to a pixel's right neighbour: 1, or 0 if the width
    is 1. With `folds`, input rows are converted to the result's scale, so that only rounding is
    left to do for each output.
    """
    y, stop, n, c, column, mask, places = locate_band(
        program(x.view, out.view), out.view, bands, tile
    )
    left, across = source_of(column, steps[1], width, rule)
    finite: tl.constexpr = x.view.data.dtype.element_ty.is_int()
    if finite:
        # The last column is read as the right pixel of a pair, with a weight of 1. So the right
        # pixel is always `gap` after the left one, and both loads share their offsets.
        across = tl.where(left + gap < width, across, 1.0)
        left = tl.minimum(left, width - 1 - gap)
    lefts = offsets(x.view, n, c, 0, left)
    rights = offsets(x.view, n, c, 0, tl.minimum(left + 1, width - 1))
    scale, zero_point, affine = scalar(x.scale), scalar(x.zero_point), unrounding(out)
    slope = per_channel(epilogue_args.slope, c, has_channel(c, bands))
    top, down = source_of(y, steps[0], height, rule)
    row, lower = top, tl.full(mask.shape, 0, tl.float32)
    while y < stop:
        start, upper = address(x.view, (0, 0, tl.minimum(row, height - 1), 0)), lower
        a = load_row(start, lefts, mask, bands)
        if finite:
            b = load_row(start + offsets(x.view, 0, 0, 0, gap), lefts, mask, bands)
            a, b = lifted(a, bands.in_runs), lifted(b, bands.in_runs)
            lower = tl.fma(b - a, across, a - lift(zero_point, x.view.data.dtype.element_ty))
        else:
            b = load_row(start, rights, mask, bands)
            lower = mix(a.to(tl.float32), b.to(tl.float32), across, False)
        lower = tl.fma(lower, scale * affine[0], affine[1]) if folds else lower * scale
        while (y < stop) & (top < row):
            values = mix(upper, lower, down, finite)
            result = round_blend(values, slope, epilogue_args, out, (n, c, y, column), mask, folds)
            store_row(out.view, y, places, result, mask)
            y += 1
            top, down = source_of(y, steps[0], height, rule)
        row = tl.maximum(row + 1, top)


def _doublings(x: Tensor, steps: tuple[float, float], out: Tensor) -> int:
    """log2 of the factor if an NCHW result is exactly 2, 4 or 8 times as large, and otherwise 0."""
    doublings = {(0.5, 0.5): 1, (0.25, 0.25): 2, (0.125, 0.125): 3}.get(steps, 0)
    # Past 2**23, float32 positions stop being exact.
    repeats = all(x.shape[axis] << doublings == out.shape[axis] < 2**23 for axis in (2, 3))
    return doublings if repeats and not is_channels_last(out) else 0


def upsample(x: QTensor, resampling: Resampling, epilogue: Epilogue, out: QTensor) -> None:
    if resampling.mode == "bicubic":
        return bicubic(x, resampling, epilogue, out)
    operands = input_of(x), output_of(out), epilogue_args_of(epilogue)
    (height, width), steps = x.data.shape[2:], resampling.steps
    moving = epilogue.is_identity, keeps_codes(x, out)
    folds = epilogue.is_identity and not out.qparams.is_float
    doublings, blends = _doublings(x.data, steps, out.data), resampling.mode == "bilinear"
    if doublings and blends and not (resampling.align_corners or x.qparams.is_float or width % 2):
        enlarge(operands, 1 << doublings, folds)
        return
    if doublings and not blends:
        image, tile, extent = tile_image(out.data, 8192, 256)
        images = image, image._replace(pixels=image.pixels >> doublings, width=with_unit(width))
        launch_tuned(
            _doubling_kernel, extent, tile, out.data, *operands, *images, doublings, *moving
        )
        return
    bands, tile, extent = tile_bands(out.data, has_channel_runs(x.data, out.data))
    arguments = *operands, bands, height, width, steps
    if blends:
        rule = "corners" if resampling.align_corners else "bilinear"
        flags = int(width > 1), rule, folds
        launch_tuned(_bilinear_kernel, extent, tile, out.data, *arguments, *flags)
    else:
        launch_tuned(_nearest_kernel, extent, tile, out.data, *arguments, resampling.mode, *moving)
