"""The plan of a walk: convolutions and the elementwise ops around them, fused into one GPU kernel.

A walk takes each pixel through a list of steps, and keeps the values between them in registers.
`inductor_patterns.walks` writes the plans, and `qops.triton.walk` runs them.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from qops.spec.kernels import Window
from qops.spec.values import whole_words

# A thread stores this many codes at once, so the channels between two walks are padded to it.
RUN = 8
# The number of int8 products that one tensor-core instruction sums for each result.
DEPTH = 32


@dataclass(frozen=True)
class Block:
    """`count` channels, starting at `first`, held in a register tile of `width` columns."""

    first: int
    count: int
    width: int


@dataclass(frozen=True)
class Frame:
    """How the channels of a value are split into register tiles, one for each block.

    With a pixel `shuffle` r, channel (c, i, j) of pixel (y, x) is the element (c, y·r + i, x·r + j)
    of the image. The columns run in the order (c, i, j), or in the order (i, j, c) if
    `colours_last`, which suits a channels-last image.
    """

    blocks: tuple[Block, ...]
    shuffle: int = 1
    colours_last: bool = False

    @staticmethod
    def of(channels: int, shuffle: int = 1) -> "Frame":
        """The default frame: blocks of up to 32 channels, each 16 or 32 columns wide."""
        counts = [(first, min(DEPTH, channels - first)) for first in range(0, channels, DEPTH)]
        return Frame(tuple(Block(*each, whole_words(each[1], 16)) for each in counts), shuffle)

    @staticmethod
    def joined(frames: Sequence["Frame"]) -> "Frame":
        """The frame of a concatenation along the channels, which keeps each part's blocks."""
        starts = [sum(each.channels for each in frames[:i]) for i in range(len(frames))]
        pairs = zip(starts, frames, strict=True)
        return Frame(
            tuple(Block(s + b.first, b.count, b.width) for s, f in pairs for b in f.blocks)
        )

    @property
    def channels(self) -> int:
        return self.blocks[-1].first + self.blocks[-1].count

    @property
    def columns(self) -> int:
        return sum(block.width for block in self.blocks)


@dataclass(frozen=True)
class Product:
    """A convolution within a walk.

    Attributes:
        padding: The padding at the bottom and the right. `window` has that of the top and the left.
        inputs: The number of input channels.
        source: The input's frame if an earlier step computes it, or None if it is read from memory.
        zero_points: The slot of the weight's zero points, or -1 if they can be ignored.
        middle: What packing subtracts from the weight's codes to make them signed: 128 or 0.
    """

    window: Window
    padding: tuple[int, int]
    inputs: int
    source: Frame | None
    zero_points: int
    middle: int

    @property
    def pitch(self) -> int:
        """The number of input channels, padded to a multiple of `RUN`."""
        return whole_words(self.inputs, RUN)

    @property
    def chunks(self) -> int:
        """How many chunks of `DEPTH` products one row of the window is summed in."""
        if self.source is not None:
            return len(self.source.blocks)
        return -(-self.window.size[1] * self.pitch // DEPTH)


@dataclass(frozen=True)
class Step:
    """One operation of a walk.

    `reads` holds the indices of the earlier steps whose values it takes. `slot` is an index into
    the walk's tensors, or for "number" and "table" into its numbers. `op` is one of:

        number: A scalar.
        vector: Per-channel values, of which each serves `size` consecutive channels.
        table: A lookup table of 256 bytes, packed in pairs into 128 numbers.
        filters: Loads the packed weights of `product`.
        load, store: Reads or writes an image of `size` channels. Any beyond the frame's are
            padding.
        resize: Reads an image of `size` channels, and resizes it bilinearly to the walk's size.
            `name` is "corners" with `align_corners`. It reads two scale factors, which are 0 if a
            size was given and which the launch turns into steps, and the image's zero point.
        product: The convolution's integer sums, as floats. It reads its filters, and then either
            its input codes or, if the input is the tensor in `slot`, that input's signed zero
            point. With a `low_slot`, which holds the low byte of a 16-bit input, it also reads that
            byte's zero point and the factor with which its sums are added.
        cast: Converts to the dtype `name` as PyTorch does.
        saturate: Rounds to the nearest code of the dtype `name`.
        centre: Subtracts a zero point from codes.
        activation: Applies the activation `name`, with its alpha and beta or with its slope.
        lookup: Replaces codes by the entries of a table, which have the dtype `name`.
        fma, add, sub, mul, div, round, cat: As their names say.
    """

    op: str
    frame: Frame
    reads: tuple[int, ...] = ()
    slot: int = -1
    name: str = ""
    size: int = 1
    product: Product | None = None
    low_slot: int = -1


@dataclass(frozen=True)
class Result:
    """The dtype and the memory format of the tensor that a "store" step writes."""

    dtype: str
    channels_last: bool


@dataclass(frozen=True)
class Plan:
    """The steps of a walk, and the tensors that it returns.

    Attributes:
        fixed: How many of the first steps do not depend on the pixel, and so run once per program.
        measure: The index of the step whose tensor gives the batch, height and width to walk over.
        results: One for each "store" step. Their slots follow those of the input tensors.
        is_prepared: Whether the slots of "filters" steps, and of vectors named "sums", hold packed
            filters and their sums. Otherwise both hold the raw weight, and each call derives them.
    """

    steps: tuple[Step, ...]
    fixed: int
    measure: int
    results: tuple[Result, ...]
    is_prepared: bool = True

    def dump(self) -> str:
        """The plan as JSON, which is how the op takes it. `parse_plan` reads it back."""
        return json.dumps(astuple(self), separators=(",", ":"))


def _frame(blocks: Any, *rest: Any) -> Frame:
    return Frame(tuple(Block(*each) for each in blocks), *rest)


def _product(window: Any, padding: Any, inputs: int, source: Any, *rest: int) -> Product:
    pairs: Any = map(tuple, window)
    return Product(Window(*pairs), tuple(padding), inputs, source and _frame(*source), *rest)


@functools.lru_cache(maxsize=1024)
def parse_plan(text: str) -> Plan:
    steps, fixed, measure, results, is_prepared = json.loads(text)
    made = (
        Step(
            op, _frame(*frame), tuple(reads), slot, name, size, product and _product(*product), low
        )
        for op, frame, reads, slot, name, size, product, low in steps
    )
    return Plan(tuple(made), fixed, measure, tuple(Result(*each) for each in results), is_prepared)
