"""Bicubic resizing. Each output loads its own 4×4 input pixels, and relies on the cache."""

import triton
import triton.language as tl

from qops.spec.kernels import Resampling
from qops.spec.values import Epilogue, QTensor
from qops.triton.codes import Input, Output, input_of, load_values, output_of, per_channel
from qops.triton.epilogue import EpilogueArgs, epilogue_args_of, finish
from qops.triton.images import Image, locate, tile_image
from qops.triton.tuning import launch_tuned
from qops.triton.views import program


@triton.jit
def _position(index: tl.tensor, step: tl.tensor, centre: tl.constexpr) -> tl.tuple:
    """The input position of the output `index`, as its floor and its fraction."""
    position = (index.to(tl.float32) + centre) * tl.cast(step, tl.float32) - centre
    whole = tl.floor(position)
    return whole.to(index.dtype), position - whole


@triton.jit
def _tap(position: tl.tuple, offset: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The index and the weight of the pixel `offset` from `position`.

    The index is clamped to the image, and the weight is Keys's cubic kernel with a = -0.75.
    """
    t = tl.abs(position[1] - offset)
    near, far = (1.25 * t - 2.25) * t * t + 1.0, ((-0.75 * t + 3.75) * t - 6.0) * t + 3.0
    return tl.minimum(tl.maximum(position[0] + offset, 0), size - 1), tl.where(t <= 1.0, near, far)


@triton.jit
def _bicubic_kernel(
    x: Input,
    out: Output,
    epilogue_args: EpilogueArgs,
    image: Image,
    height: tl.tensor,
    width: tl.tensor,
    steps: tl.tuple,
    centre: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Resizes `x` [N, C, height, width] to `out` [N, C, H', W'], as a weighted sum of 4×4 pixels.

    Output index `i` reads around the position `(i + centre) * step - centre`.
    """
    n, c, y, column, mask, exists = locate(program(x.view, out.view), image, tile)
    down, across = _position(y, steps[0], centre), _position(column, steps[1], centre)
    sums = tl.full(mask.shape, 0.0, tl.float32)
    for i in range(-1, 3):
        row, row_weight = _tap(down, i, height)
        for j in tl.static_range(-1, 3):
            pixel, weight = _tap(across, j, width)
            sums = tl.fma(load_values(x, (n, c, row, pixel), mask), row_weight * weight, sums)
    finish(
        sums,
        per_channel(epilogue_args.slope, c, exists),
        epilogue_args,
        out,
        (n, c, y, column),
        mask,
    )


def bicubic(x: QTensor, resampling: Resampling, epilogue: Epilogue, out: QTensor) -> None:
    image, tile, extent = tile_image(out.data, 2048, 64)
    operands = output_of(out), epilogue_args_of(epilogue), image, *x.data.shape[2:]
    centre = 0.0 if resampling.align_corners else 0.5
    launch_tuned(
        _bicubic_kernel, extent, tile, out.data, input_of(x), *operands, resampling.steps, centre
    )
