"""Grid sampling. Each output loads its one or four input pixels, and relies on the cache."""

import triton
import triton.language as tl
from torch import Tensor

from qops.spec.values import Epilogue, QTensor
from qops.triton.codes import Input, Output, input_of, load_values, output_of, per_channel
from qops.triton.epilogue import EpilogueArgs, epilogue_args_of, finish
from qops.triton.images import Image, locate, tile_image
from qops.triton.packed import nearest_integers
from qops.triton.tuning import launch_tuned
from qops.triton.views import View, address, program, view_of


@triton.jit
def _position(
    coordinate: tl.tensor, size: tl.tensor, padding_mode: tl.constexpr, align_corners: tl.constexpr
) -> tl.tensor:
    """Turns a coordinate from -1 to 1 into pixels, and brings it inside as the padding says."""
    last = tl.cast(size - 1, tl.float32)
    low: tl.constexpr = 0.0 if align_corners else -0.5
    span = last - 2 * low
    position = tl.fma(coordinate + 1.0, span * 0.5, low)
    if padding_mode == "reflection":
        distance = tl.abs(position - low)
        rest = tl.fma(tl.floor(distance / (2 * span)), -2 * span, distance)
        position = tl.minimum(rest, 2 * span - rest) + low
    if padding_mode != "zeros":
        position = tl.minimum(tl.where(position > 0, position, 0.0), last)  # NaN becomes 0.
    return position


@triton.jit
def _tap(whole: tl.tensor, size: tl.tensor) -> tl.tuple:
    """An integral float position as an index, and whether it is inside the image. NaN is not."""
    is_inside = (whole >= 0) & (whole < size)
    return tl.where(is_inside, whole, 0.0).to(tl.int32), is_inside


@triton.jit
def _read(
    x: Input, n: tl.tensor, c: tl.tensor, row: tl.tuple, column: tl.tuple, mask: tl.tensor
) -> tl.tensor:
    """The real value at a `row` and a `column` from `_tap`, or 0 outside the image."""
    return tl.where(row[1] & column[1], load_values(x, (n, c, row[0], column[0]), mask), 0.0)


@triton.jit
def _grid_sample_kernel(
    x: Input,
    grid: View,
    out: Output,
    epilogue_args: EpilogueArgs,
    image: Image,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    blends: tl.constexpr,
    padding_mode: tl.constexpr,
    align_corners: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Samples `x` [batch, C, height, width] at `grid` [batch, H', W', 2] into [batch, C, H', W'].

    The sampling is bilinear if `blends`, and otherwise nearest.
    """
    n, c, y, column, mask, exists = locate(program(x.view, out.view), image, tile)
    across = tl.load(address(grid, (n, y, column, 0)), n < batch, other=0.0)
    down = tl.load(address(grid, (n, y, column, 1)), n < batch, other=0.0)
    across = _position(across, width, padding_mode, align_corners)
    down = _position(down, height, padding_mode, align_corners)
    if blends:
        top, left = tl.floor(down), tl.floor(across)
        values = tl.full(mask.shape, 0.0, tl.float32)
        for i in tl.static_range(2):
            for j in tl.static_range(2):
                weight = (1.0 - tl.abs(down - top - i)) * (1.0 - tl.abs(across - left - j))
                pixel = _read(x, n, c, _tap(top + i, height), _tap(left + j, width), mask)
                values = tl.fma(pixel, weight, values)
    else:
        row = _tap(nearest_integers(down), height)
        values = _read(x, n, c, row, _tap(nearest_integers(across), width), mask)
    slope = per_channel(epilogue_args.slope, c, exists)
    finish(values, slope, epilogue_args, out, (n, c, y, column), mask)


def grid_sample(
    x: QTensor,
    grid: Tensor,
    mode: str,
    padding_mode: str,
    align_corners: bool,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    image, tile, extent = tile_image(out.data, 2048, 64)
    batch, _, height, width = x.data.shape
    operands = input_of(x), view_of(grid), output_of(out), epilogue_args_of(epilogue), image
    sampling = mode == "bilinear", padding_mode, align_corners
    launch_tuned(
        _grid_sample_kernel, extent, tile, out.data, *operands, batch, height, width, *sampling
    )
