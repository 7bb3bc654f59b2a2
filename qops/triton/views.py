"""Tensors as kernel arguments, and the addresses of their elements."""

import functools
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qops.triton.packed import opaque

# Tensors from this size on take 64-bit offsets. It is half of int32's range, so that indices may
# run past the end by a tile or a window.
WIDE_FROM = 2**30

Axes = tuple[int | None, int | None, int | None, int | None]
IN_ORDER: Axes = (0, 1, 2, 3)

# A size as a run-time number times a compile-time constant: see `with_unit`.
Factors = tuple[int, tl.constexpr]

constant = functools.lru_cache(maxsize=4096, typed=True)(tl.constexpr)


class View(NamedTuple):
    """A strided tensor with four axes, of which axis `i` has the stride `steps[i] * units[i]`.

    Triton specializes an integer argument on its divisibility by 16 only. The constant `units`
    reveal smaller powers of two, so that rows of 24 or 40 bytes are still moved 8 bytes at a time.
    `wide` asks for 64-bit offsets.
    """

    data: Any  # A tensor on the host and a pointer in the kernel.
    steps: tuple[int, ...]
    units: tuple[tl.constexpr, ...]
    wide: tl.constexpr


def _hidden_unit(*numbers: int) -> int:
    """The common factor of 4 or 8 in `numbers`, which Triton would not notice, or else 1."""
    unit = math.gcd(16, *numbers)
    return unit if unit in (4, 8) else 1


@functools.lru_cache(maxsize=4096)
def with_unit(size: int) -> Factors:
    """Splits `size` into a number and a constant factor, which kernels multiply together again.

    The compiler then knows that a mask is uniform over that many elements, and can vectorize.
    """
    unit = _hidden_unit(size)
    return size // unit, constant(unit)


@functools.lru_cache(maxsize=4096)
def _layout(sizes: tuple[int, ...], strides: tuple[int, ...], axes: Axes, fixed: bool) -> tuple:
    reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    kept = [0 if axis is None or sizes[axis] == 1 else strides[axis] for axis in axes]
    unit = _hidden_unit(*(stride for stride in kept if stride != 1))
    if max(kept) >= 2**31:
        unit = 1  # Its step could arrive as an int32, in which the product would wrap.
    units = kept if fixed else [1 if stride == 1 else unit for stride in kept]
    steps = [1 if fixed else stride // unit for stride, unit in zip(kept, units, strict=True)]
    wide = max(reach, math.prod(sizes)) >= WIDE_FROM
    return tuple(steps), tuple(map(constant, units)), constant(wide)


def view_of(data: Tensor, axes: Axes = IN_ORDER, fixed: bool = False) -> View:
    """`data` with its dimensions in the order `axes`, where None adds one of size 1.

    A `fixed` view's strides are compiled in, which suits a shape that does not vary.
    """
    return View(data, *_layout(data.shape, data.stride(), axes, fixed))


def with_pitch(view: View) -> View:
    """Makes the last stride a constant, so that neighbouring pixels share an address register."""
    pitch = view.steps[3] * view.units[3].value
    return view._replace(steps=(*view.steps[:3], 1), units=(*view.units[:3], constant(pitch)))


@triton.jit
def offsets(view: View, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """The offsets, in elements, of the index (a, b, c, d)."""
    if view.wide:
        a, b = tl.cast(a, tl.int64), tl.cast(b, tl.int64)
        c, d = tl.cast(c, tl.int64), tl.cast(d, tl.int64)
    steps, units = view.steps, view.units
    return (
        a * (steps[0] * units[0])
        + c * (steps[2] * units[2])
        + d * (steps[3] * units[3])
        + b * (steps[1] * units[1])
    )


@triton.jit
def address(view: View, index: tl.tuple) -> tl.tensor:
    return view.data + offsets(view, index[0], index[1], index[2], index[3])


@triton.jit
def program(first: View, second: View) -> tl.tensor:
    """This program's id, as an int64 if either view needs 64-bit offsets."""
    number = tl.program_id(0)
    if first.wide or second.wide:
        number = number.to(tl.int64)
    return number


@triton.jit
def divide(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    """`divmod` for an index that is not negative. It divides unsigned, which is cheaper."""
    unsigned: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    numerator, denominator = index.to(unsigned), tl.cast(size, unsigned)
    return (numerator // denominator).to(index.dtype), (numerator % denominator).to(index.dtype)


@triton.jit
def unravel(index: tl.tensor, middle: tl.tensor, inner: tl.tensor) -> tl.tuple:
    """The three coordinates of a flat index into [any, middle, inner]."""
    rest, third = divide(index, inner)
    first, second = divide(rest, middle)
    return first, second, third


@triton.jit
def corner(number: tl.tensor, columns: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    """The first row and column of tile `number`, in row-major order over `columns` columns."""
    row, column = divide(number, (columns + (tile.columns - 1)) // tile.columns)
    return row * tile.rows, column * tile.columns


@triton.jit
def load(
    places: tl.tensor, mask: tl.tensor, other: tl.tensor, scattered: tl.constexpr
) -> tl.tensor:
    """A masked load that works around two problems in Triton's code generation.

    Set `scattered` if the addresses are not contiguous. A warp's threads then take neighbours along
    the last axis, where Triton 3.6 would spread them along the first.
    """
    other = tl.cast(other, places.dtype.element_ty)
    if other.dtype.is_int():
        # Triton would sign-extend a constant fill value over the other bytes of each loaded word.
        other = opaque(other)
    if scattered:
        mask = tl.broadcast_to(mask, places.shape).reshape(places.numel)
        data = tl.load(places.reshape(places.numel), mask, other).reshape(places.shape)
    else:
        data = tl.load(places, mask, other)
    return data
