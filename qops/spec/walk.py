"""The plan of a walk: several layers and the arithmetic between them as one launch on the GPU.

A walk takes each pixel through a list of steps, and keeps the values between them in registers.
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
# The terms that one tensor-core instruction sums.
DEPTH = 32


@dataclass(frozen=True)
class Block:
    """`count` channels from `first` on, in a tile that is `width` columns wide."""

    first: int
    count: int
    width: int


@dataclass(frozen=True)
class Frame:
    """How a value's channels lie in tiles.

    With a `shuffle` r, channel (c, i, j) stands for the element (c, y·r + i, x·r + j). The columns
    run in that order too, or as (i, j, c) if `colours_last`, which suits a channels-last image.
    """

    blocks: tuple[Block, ...]
    shuffle: int = 1
    colours_last: bool = False

    @staticmethod
    def of(channels: int, shuffle: int = 1) -> "Frame":
        counts = [(first, min(DEPTH, channels - first)) for first in range(0, channels, DEPTH)]
        return Frame(tuple(Block(*each, whole_words(each[1], 16)) for each in counts), shuffle)

    @staticmethod
    def joined(frames: Sequence["Frame"]) -> "Frame":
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
    """A convolution of `inputs` channels, which lie in memory unless there is a `source` frame.

    `padding` is that of the bottom and the right. `zero_points` is the slot of the weights', from
    which `middle` must be taken, or -1 if they need none.
    """

    window: Window
    padding: tuple[int, int]
    inputs: int
    source: Frame | None
    zero_points: int
    middle: int

    @property
    def pitch(self) -> int:
        return whole_words(self.inputs, RUN)

    @property
    def chunks(self) -> int:
        """The tensor cores' steps for one row of the window."""
        if self.source is not None:
            return len(self.source.blocks)
        return -(-self.window.size[1] * self.pitch // DEPTH)


@dataclass(frozen=True)
class Step:
    """`op` on the values of the earlier steps `reads`, and on the tensor or the number in `slot`.

    number, vector: The same for every pixel. Each element of a vector serves `size` channels.
    load, store: An image with `size` channels, of which those beyond the frame's are padding.
    filters: The tiles of packed weights, for a `product` that reads them.
    product: The integer sums as floats. It reads its filters, and its codes or their zero point.
    cast, saturate: To the dtype `name`, as PyTorch casts, or to the nearest code.
    centre: Codes less their zero point. activation: `name`, with two numbers or a slope.
    table, lookup: 128 numbers that hold two entries each, and the entries of the dtype `name`.
    fma, add, sub, mul, div, round, cat: As they are named.
    """

    op: str
    frame: Frame
    reads: tuple[int, ...] = ()
    slot: int = -1
    name: str = ""
    size: int = 1
    product: Product | None = None


@dataclass(frozen=True)
class Result:
    dtype: str
    channels_last: bool


@dataclass(frozen=True)
class Plan:
    """The first `fixed` steps do not depend on the pixel. The step `measure` gives their number.

    The results take the slots behind the tensors. Unless it `is_prepared`, the slots of filters and
    of the vectors named "sums" hold a layer's own weight.
    """

    steps: tuple[Step, ...]
    fixed: int
    measure: int
    results: tuple[Result, ...]
    is_prepared: bool = True

    def dump(self) -> str:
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
        Step(op, _frame(*frame), tuple(reads), slot, name, size, product and _product(*product))
        for op, frame, reads, slot, name, size, product in steps
    )
    return Plan(tuple(made), fixed, measure, tuple(Result(*each) for each in results), is_prepared)
