"""What both convolution kernels share: a layer's description, its padding and its stores."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qops.spec.kernels import Window
from qops.triton.codes import Input, Output, scalar
from qops.triton.epilogue import EpilogueArgs, finish_sums
from qops.triton.launch import scratch
from qops.triton.views import unravel

_PADDING_SLOTS = tl.constexpr(1024)


class Sizes(NamedTuple):
    """The run-time sizes of a convolution.

    `source` is the input's height and width, and `target` the result's before any pixel shuffle.
    `terms` is the length of each sum. It is known at compile time, but as a constant it would make
    the compiler unroll the main loop and spill registers.
    """

    batch: int
    terms: int
    source: tuple[int, int]
    target: tuple[int, int]


@dataclass(frozen=True)
class Layer:
    """The compile-time constants of a convolution.

    Attributes:
        inputs: The input channels of one group.
        pitch: `inputs`, padded to a multiple of 4.
        outputs: The output channels of one group.
        r: The factor of the pixel shuffle. Channel (c, i, j) of pixel (y, x) is stored at (c, y·r +
            i, x·r + j).
        channels_last: Whether the result is channels-last.
        weight_middle: What packing subtracted from the weight's codes to make them signed.
        weight_is_centred: Whether the weight's zero point is known to equal `weight_middle`.
    """

    window: Window
    groups: int
    inputs: int
    pitch: int
    outputs: int
    r: int
    channels_last: bool
    weight_middle: int
    weight_is_centred: bool

    @property
    def products(self) -> int:
        """The number of products in one sum, without the channels that are only padding."""
        return self.window.size[0] * self.window.size[1] * self.inputs

    @property
    def order(self) -> str:
        """How the kernel makes the stores of a pixel shuffle contiguous.

        "channels" loads the filters in the order (i, j, c), which costs nothing. "rows" interleaves
        the finished tile. "scattered" reorders nothing, and stores each result where it belongs.
        """
        if self.channels_last:
            return "channels" if self.r > 1 and self.outputs % self.r**2 == 0 else "scattered"
        return "rows" if self.r in (2, 4, 8) and self.outputs % self.r == 0 else "scattered"


def padding_slots(x: Tensor) -> Tensor:
    """The scratch memory for `write_padding`."""
    return scratch(x, [_PADDING_SLOTS.value * 16], x.dtype)


@triton.jit
def write_padding(x: Input, slots: tl.tensor) -> tl.tensor:
    """Writes 16 copies of `x`'s zero point to scratch memory, and returns their address.

    Taps outside the image load from there, since an asynchronous copy to shared memory can fill
    masked elements only with 0. Each program writes a slot itself, so none waits for another.
    Programs that share a slot write the same bytes.
    """
    own = slots + tl.program_id(0) % _PADDING_SLOTS * 16
    tl.store(own + tl.arange(0, 16), scalar(x.zero_point).to(tl.int32).to(slots.dtype.element_ty))
    tl.debug_barrier()
    return own


@triton.jit
def channel_of(group: tl.tensor, column: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    """The output channel, before any shuffle, that `column` of a group computes."""
    if layer.order == "channels":
        planes: tl.constexpr = layer.outputs // (layer.r * layer.r)
        column = column % planes * (layer.r * layer.r) + column // planes
    return group * layer.outputs + column


@triton.jit
def pixel_order(count: tl.constexpr, layer: tl.constexpr) -> tl.tensor:
    """The row indices of the tile that `store_results` stores for `count` consecutive pixels."""
    return tl.arange(0, count * (layer.r if layer.order == "rows" else 1))[:, None]


@triton.jit
def locate_results(
    first_pixel: tl.tensor,
    within: tl.tensor,
    walk: tl.tuple,
    group: tl.tensor,
    first_column: tl.tensor,
    sizes: Sizes,
    layer: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """The n, c, y, x and mask of a tile of results, in the layout that `store_results` stores.

    Pixels are numbered row by row through images whose (height, width) is `walk`. `within` holds
    each row's offset from `first_pixel`, as `pixel_order` gives it.
    """
    r: tl.constexpr = layer.r
    spread: tl.constexpr = r if layer.order == "rows" else 1
    pixel = first_pixel * spread + within
    n, y, across = unravel(pixel, walk[0], walk[1] * spread)
    column = first_column // spread + tl.arange(0, tile.columns // spread)[None, :]
    mask = (n < sizes.batch) & (across < sizes.target[1] * spread)
    mask &= column < layer.outputs // spread
    if layer.order == "rows":
        c_i = group * (layer.outputs // r) + column
        c, y = c_i // r, y * r + c_i % r
    elif r == 1:
        c = group * layer.outputs + column
    else:
        if layer.order == "channels":
            # Undoing `channel_of` would hide from the compiler that these channels form runs.
            planes: tl.constexpr = layer.outputs // (r * r)
            c, phase = group * planes + column % planes, column // planes
        else:
            channel = group * layer.outputs + column
            c, phase = channel // (r * r), channel % (r * r)
        y, across = y * r + phase // r, across * r + phase % r
    return n, c, y, across, mask


@triton.jit
def _interleave_rows(block: tl.tensor, r: tl.constexpr) -> tl.tensor:
    """[pixel, (c, i, j)] to [(pixel, j), (c, i)]."""
    rows: tl.constexpr = block.shape[0]
    columns: tl.constexpr = block.shape[1] // r
    return block.reshape(rows, columns, r).permute(0, 2, 1).reshape(rows * r, columns)


@triton.jit
def store_results(
    sums: tl.tensor,
    factors: tl.tuple,
    epilogue_args: EpilogueArgs,
    out: Output,
    places: tl.tuple,
    down: tl.tensor,
    layer: tl.constexpr,
) -> None:
    """Applies the epilogue to `sums` [pixel, column], and stores them through the pixel shuffle.

    They go to the `places` from `locate_results`, moved down by `down` unshuffled rows.
    """
    n, c, y, across, mask = places
    index = (n, c, y + down * layer.r, across)
    if layer.order == "rows":
        moved: tl.tuple = ()
        for i in tl.static_range(len(factors)):
            factor = factors[i]
            if factor.type.is_block():
                factor = _interleave_rows(tl.broadcast_to(factor, sums.shape), layer.r)
            moved += (factor,)
        finish_sums(_interleave_rows(sums, layer.r), moved, epilogue_args, out, index, mask)
    else:
        finish_sums(sums, factors, epilogue_args, out, index, mask)
