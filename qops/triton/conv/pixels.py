"""What both convolution kernels know of a layer: where windows lie, and where results go."""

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
    """Of the input, and of the result before its shuffle.

    The `terms` of a sum are known, but given a constant the compiler unrolls its loop and spills.
    """

    batch: int
    terms: int
    source: tuple[int, int]
    target: tuple[int, int]


@dataclass(frozen=True)
class Layer:
    """What is compiled in. `inputs` and `outputs` are a group's, and `pitch` has room for `inputs`.

    Channel (c, i, j) lands at (c, y·r + i, x·r + j). `weight_middle` is what packing took off the
    weights' codes, and `weight_is_centred` says that it was their zero point.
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
        """Of one sum, without the channels that fill the pitch."""
        return self.window.size[0] * self.window.size[1] * self.inputs

    @property
    def order(self) -> str:
        """How shuffled results come to lie side by side.

        "channels" takes the filters in the order (i, j, c), which costs nothing. "rows"
        interleaves the finished tile. "scattered" stores each result by itself.
        """
        if self.channels_last:
            return "channels" if self.r > 1 and self.outputs % self.r**2 == 0 else "scattered"
        return "rows" if self.r in (2, 4, 8) and self.outputs % self.r == 0 else "scattered"


def padding_slots(x: Tensor) -> Tensor:
    return scratch(x, [_PADDING_SLOTS.value * 16], x.dtype)


@triton.jit
def write_padding(x: Input, slots: tl.tensor) -> tl.tensor:
    """The address of 16 zero points, since a copy to shared memory can fill gaps only with 0.

    Each program writes its own, so none waits for another. Those that share a slot write the same.
    """
    own = slots + tl.program_id(0) % _PADDING_SLOTS * 16
    tl.store(own + tl.arange(0, 16), scalar(x.zero_point).to(tl.int32).to(slots.dtype.element_ty))
    tl.debug_barrier()
    return own


@triton.jit
def channel_of(group: tl.tensor, column: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    """The filter that a tile's `column` multiplies by."""
    if layer.order == "channels":
        planes: tl.constexpr = layer.outputs // (layer.r * layer.r)
        column = column % planes * (layer.r * layer.r) + column // planes
    return group * layer.outputs + column


@triton.jit
def pixel_order(count: tl.constexpr, layer: tl.constexpr) -> tl.tensor:
    """Numbers the rows that `store_results` makes of `count` pixels in a row."""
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
    """The n, c, y, x and mask of the results of some pixels, as `store_results` lays them out.

    Pixels are numbered along images of the height and width `walk`. See `pixel_order` for `within`.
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
    """Finishes [pixel, column] into the `places` of `locate_results`, but `down` rows lower."""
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
