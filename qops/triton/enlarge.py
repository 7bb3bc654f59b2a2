"""Bilinear upsampling of NCHW codes by 2, 4 or 8, where every weight is a compile-time constant."""

import math

import triton
import triton.language as tl

from qops.triton import tiles
from qops.triton.codes import Input, Output, per_channel, scalar, unrounding
from qops.triton.columns import columns_of, from_columns
from qops.triton.epilogue import EpilogueArgs, round_blend
from qops.triton.packed import lift, lifted
from qops.triton.tiles import Extent
from qops.triton.tuning import launch_tuned
from qops.triton.views import address, corner, program, unravel


@triton.jit
def _widen_row(
    x: Input,
    place: tl.tuple,
    width: tl.tensor,
    affine: tl.tuple,
    factor: tl.constexpr,
    run: tl.constexpr,
) -> tl.tensor:
    """Loads `run` pixels from each `place` on, and interpolates them to `factor` times as many.

    The result is `(code - zero_point) * affine[0] + affine[1]`.
    """
    n, c, y, first = place
    zero = lift(scalar(x.zero_point), x.view.data.dtype.element_ty)
    own = tl.load(address(x.view, (n, c, y, first + tl.arange(0, run)[None, :])))
    before = tl.load(address(x.view, (n, c, y, tl.maximum(first - 1, 0))))
    after = tl.load(address(x.view, (n, c, y, tl.minimum(first + run, width - 1))))
    pixels: tl.tuple = ()
    for part in tl.static_range(3):
        steps = lifted((before, own, after)[part], part == 1 and run >= 4) - zero
        pixels += columns_of(tl.fma(steps, affine[0], affine[1]))
    blends: tl.tuple = ()
    for i in tl.static_range(factor // 2, run * factor + factor // 2):
        left, right = pixels[i // factor], pixels[i // factor + 1]
        blends += (tl.fma(right - left, (i % factor + 0.5) / factor, left),)
    return from_columns(blends)


@triton.jit
def _enlarging_kernel(
    x: Input,
    out: Output,
    epilogue_args: EpilogueArgs,
    batch: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    runs: tl.tensor,
    run: tl.constexpr,
    factor: tl.constexpr,
    folds: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Upsamples `x` [batch, channels, height, runs·run] by `factor` in both directions.

    A thread takes `run` input pixels down a band of rows. For each input row, it fills the gap
    above it: the `factor` output rows between it and the row before. One more gap lies below the
    last row. With `folds`, input rows are converted to the result's scale as they are loaded, so
    that only rounding is left to do for each output.
    """
    number = program(x.view, out.view)
    top, first = corner(number, tl.cast(batch, number.dtype) * channels * runs, tile)
    n, c, across = unravel(first + tl.arange(0, tile.columns)[:, None], channels, runs)
    exists, across = n < batch, across * run
    # Runs past the end fall in the last image, so that loading them needs no mask.
    n = tl.minimum(n, batch - 1)
    column = across * factor + tl.arange(0, run * factor)[None, :]
    slope, affine = per_channel(epilogue_args.slope, c, exists), (scalar(x.scale), 0.0)
    if folds:
        inverse, zero_point = unrounding(out)
        affine = (affine[0] * inverse, zero_point)
    lower = _widen_row(x, (n, c, tl.maximum(top - 1, 0), across), runs * run, affine, factor, run)
    for row in range(top, tl.minimum(top + tile.rows, height + 1)):
        place, upper = (n, c, tl.minimum(row, height - 1), across), lower
        lower = _widen_row(x, place, runs * run, affine, factor, run)
        for i in tl.static_range(factor):
            y = row * factor + (i - factor // 2)
            values = tl.fma(lower - upper, (i + 0.5) / factor - 1, lower)
            mask = exists & (y >= 0) & (y < height * factor)
            result = round_blend(values, slope, epilogue_args, out, (n, c, y, column), mask, folds)
            tl.store(address(out.view, (n, c, y, column)), result, mask)


def enlarge(operands: tuple[Input, Output, EpilogueArgs], factor: int, folds: bool) -> None:
    """Launches the upsampling. The input must hold codes and have an even width."""
    n, channels, height, width = operands[0].view.data.shape
    run = math.gcd(width, 16 // factor)
    extent = Extent(1, height + 1, n * channels * width // run)
    sizes = n, channels, height, width // run, run, factor, folds
    tile = tiles.enlarging(extent.rows, extent.columns)
    launch_tuned(_enlarging_kernel, extent, tile, operands[1].view.data, *operands, *sizes)
