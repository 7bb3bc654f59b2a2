"""Convolution as an implicit GEMM on tensor cores, unless it is depthwise."""

import triton
import triton.language as tl
from torch import Tensor

from qops.ops.kernels import Window
from qops.ops.values import Epilogue, QTensor
from qops.triton import devices, tiles
from qops.triton.codes import (
    Input,
    Output,
    Weight,
    fills_its_type,
    input_of,
    output_of,
    per_channel,
    scalar,
    weight_of,
)
from qops.triton.depthwise import depthwise
from qops.triton.epilogue import Tail, finish, tail_of
from qops.triton.images import is_channels_last
from qops.triton.launch import scratch
from qops.triton.products import as_rows, is_centred, loads_of, real_values, sum_products
from qops.triton.tiles import Extent
from qops.triton.tuning import launch_tuned
from qops.triton.views import corner, divide, offsets, program, unravel

_PADDING_SLOTS = tl.constexpr(1024)


@triton.jit
def _implicit_gemm_kernel(
    x: Input,
    weight: Weight,
    out: Output,
    tail: Tail,
    slots: tl.tensor,
    pixels: tl.tensor,
    terms: tl.tensor,
    source: tl.tuple,
    target: tl.tuple,
    groups: tl.constexpr,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    window: tl.constexpr,
    r: tl.constexpr,
    order: tl.constexpr,
    x_is_centred: tl.constexpr,
    weight_is_centred: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Rows are pixels and columns one group's `outputs`, stored through a shuffle by `r`.

    Channel (c, i, j) lands at (c, y·r + i, x·r + j). See `_store_order` for `order`.
    """
    number, group = divide(program(x.view, out.view), groups)
    first_pixel, first_column = corner(number, outputs, tile)
    column = first_column + tl.arange(0, tile.columns)
    has_channel = column < outputs
    if order == "channels":
        planes: tl.constexpr = outputs // (r * r)
        c, phase = group * planes + column % planes, column // planes
        channel = c * (r * r) + phase
    else:
        channel = group * outputs + column
        c, phase = channel // (r * r), channel % (r * r)

    padding = scalar(x.zero_point).to(tl.int32).to(x.view.data.dtype.element_ty)
    if tile.x_loads == "words":
        # Each program writes the zero points that it reads as padding, so none waits for another.
        # Those that share a slot write the same bytes.
        own = slots + tl.program_id(0) % _PADDING_SLOTS * 16
        tl.store(own + tl.arange(0, 16), padding)
        tl.debug_barrier()
        padding = own

    pixel = as_rows(first_pixel + tl.arange(0, tile.rows), tile)
    n, y, across = unravel(pixel, target[0], target[1])
    top = y * window.stride[0] - window.padding[0]
    left = across * window.stride[1] - window.padding[1]
    origin = x.view.data + offsets(x.view, n, group * inputs, top, left)
    # Given a constant count, the compiler unrolls the loop, and spills unless it is a stem's.
    count: tl.constexpr = inputs * window.size[0] * window.size[1]
    sums = sum_products(
        x,
        (origin, pixel < pixels, top, left, source[0], source[1], padding),
        weight,
        weight.view.data + offsets(weight.view, channel, 0, 0, 0),
        channel,
        has_channel,
        count if count <= tile.unrolled * tile.depth else terms,
        inputs,
        window,
        x_is_centred,
        weight_is_centred,
        tile,
    )
    pixel = first_pixel + tl.arange(0, tile.rows)[:, None]
    n, y, across = unravel(pixel, target[0], target[1])
    has_pixel, has_channel, channel = pixel < pixels, has_channel[None, :], channel[None, :]
    values = real_values(sums, x, weight, channel, has_channel)
    slope = per_channel(tail.slope, channel, has_channel)

    if r == 1:
        finish(values, slope, tail, out, (n, channel, y, across), has_pixel & has_channel)
    elif order == "rows":
        pixel_j = first_pixel * r + tl.arange(0, tile.rows * r)[:, None]
        n, y, across = unravel(pixel_j, target[0], target[1] * r)
        column = first_column // r + tl.arange(0, tile.columns // r)[None, :]
        c_i = group * (outputs // r) + column
        mask = (pixel_j < tl.cast(pixels, pixel.dtype) * r) & (column < outputs // r)
        if slope.type.is_block():
            slope = _interleave_rows(tl.broadcast_to(slope, values.shape), r)
        index = (n, c_i // r, y * r + c_i % r, across)
        finish(_interleave_rows(values, r), slope, tail, out, index, mask)
    else:
        c, phase = c[None, :], phase[None, :]
        index = (n, c, y * r + phase // r, across * r + phase % r)
        finish(values, slope, tail, out, index, has_pixel & has_channel)


@triton.jit
def _interleave_rows(block: tl.tensor, r: tl.constexpr) -> tl.tensor:
    """[pixel, (c, i, j)] to [(pixel, j), (c, i)]."""
    rows: tl.constexpr = block.shape[0]
    columns: tl.constexpr = block.shape[1] // r
    return block.reshape(rows, columns, r).permute(0, 2, 1).reshape(rows * r, columns)


def _store_order(out: Tensor, outputs: int, r: int) -> str:
    """How shuffled results come to lie side by side.

    "channels" takes the filters in the order (i, j, c), which costs nothing. "rows" interleaves
    the finished tile. "scattered" stores each result by itself.
    """
    if is_channels_last(out):
        return "channels" if r > 1 and outputs % r**2 == 0 else "scattered"
    return "rows" if r in (2, 4, 8) and outputs % r == 0 else "scattered"


def conv2d(
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    shuffle: int,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    image_in, filters = input_of(x), weight_of(weight, bias, fixed=True)
    operands = image_in, filters, output_of(out), tail_of(epilogue)
    source = tuple(x.data.shape[2:])
    outputs, inputs = weight.data.shape[0] // groups, weight.data.shape[1]
    if inputs == 1 and shuffle == 1 and outputs < 16:
        depthwise(operands, outputs, window, fills_its_type(out))
        return
    target = out.data.shape[2] // shuffle, out.data.shape[3] // shuffle
    pixels = out.data.shape[0] * target[0] * target[1]
    terms = inputs * window.size[0] * window.size[1]
    x_loads, weight_loads = loads_of(image_in.view, inputs), loads_of(filters.view, inputs)
    if x_loads == "bytes" and (inputs <= 8 or x.data.stride(1) != 1):
        x_loads = "scattered"
    if weight_loads == "bytes":
        weight_loads = "scattered"
    architecture = devices.architecture(out.data.device)
    tile = tiles.tensor_core(
        architecture, groups, pixels, outputs, inputs, terms, x_loads, weight_loads
    )
    launch_tuned(
        _implicit_gemm_kernel,
        Extent(groups, pixels, outputs, terms),
        tile,
        out.data,
        *operands,
        scratch(x.data, [_PADDING_SLOTS.value * 16], x.data.dtype) if x_loads == "words" else None,
        *(pixels, terms, source, target, groups, inputs, outputs, window),
        *(shuffle, _store_order(out.data, outputs, shuffle), is_centred(x), is_centred(weight)),
    )
