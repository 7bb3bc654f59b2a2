"""Records an op's launches, so that a repeat only puts its own addresses among their arguments.

This relies on an op touching tensor data through `launch` alone. A record holds no tensor.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qops.ops.kernels import AUTOTUNE, Repeat
from qops.triton.launch import INTERPRETED, Launch, launch, recording

# Triton compiles for whether each address is a multiple of this, and so do the launchers choose.
_ALIGNMENT = 16

# Makes a kernel argument from a call's pointers.
_Fill = Callable[[Sequence[Any]], Any]


class _Pointer(NamedTuple):
    """A view that a kernel was given, which began `offset` bytes past the start of `owner`."""

    owner: int
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def view(self, tensors: Sequence[Tensor]) -> Tensor:
        owner = tensors[self.owner]
        start = int(owner.storage_offset()) + self.offset // owner.element_size()
        return owner.as_strided(self.shape, self.strides, start)


class _UnknownTensorError(Exception):
    """A kernel was given a copy, or memory that two arguments share."""


def _pointer(view: Tensor, tensors: Sequence[Tensor]) -> _Pointer:
    memory = view.untyped_storage().data_ptr()
    owners = [i for i, each in enumerate(tensors) if each.untyped_storage().data_ptr() == memory]
    if len(owners) != 1 or tensors[owners[0]].dtype != view.dtype:
        raise _UnknownTensorError
    offset = view.data_ptr() - tensors[owners[0]].data_ptr()
    return _Pointer(owners[0], offset, view.shape, view.stride())


def _filler(argument: Any, tensors: Sequence[Tensor], pointers: list[_Pointer]) -> _Fill | None:
    """None if `argument` holds no tensor. Each that it does hold is added to `pointers`."""
    if isinstance(argument, Tensor):
        pointers.append(_pointer(argument, tensors))
        return itemgetter(len(pointers) - 1)
    if not isinstance(argument, tuple):
        return None
    fills = [_filler(field, tensors, pointers) for field in argument]
    slots = [(i, fill) for i, fill in enumerate(fills) if fill]
    fixed = [None if fill else field for field, fill in zip(argument, fills, strict=True)]
    kind = type(argument)

    def fill_tuple(given: Sequence[Any]) -> Any:
        fields = fixed.copy()  # Other threads may be repeating the same call.
        for i, fill in slots:
            fields[i] = fill(given)
        return tuple.__new__(kind, fields)

    return fill_tuple if slots else None


def _starter(made: Launch) -> Callable[..., None]:
    """Takes the arguments and the tile. A compiled kernel asks for the current stream each time."""
    if not INTERPRETED:
        return made.compiled[made.programs, 1, 1]
    start = functools.partial(launch, made.kernel, made.programs, made.tile, -1)
    return lambda *arguments: start(*arguments[:-1])


def record(run: Callable[[], Tensor], tensors: Sequence[Tensor]) -> tuple[Tensor, Repeat | None]:
    with recording() as made:
        first = run()
    fresh = [*made.scratch, first]
    owners = [*tensors, *fresh]
    pointers: list[_Pointer] = []
    try:
        fills = [_filler((*each.arguments, each.tile), owners, pointers) for each in made.launches]
    except _UnknownTensorError:
        return first, None
    steps = [
        (_starter(each), fill) for each, fill in zip(made.launches, fills, strict=True) if fill
    ]
    layouts = [(each.shape, each.stride(), each.dtype) for each in fresh]
    alignments = [each.data_ptr() % _ALIGNMENT for each in owners]
    places = [(each.owner, each.offset) for each in pointers]
    device, index, was_tuned = first.device, first.get_device(), AUTOTUNE.get()

    def repeat(tensors: list[Tensor]) -> Tensor | None:
        # Scratch is new for each call, since calls on other streams may overlap.
        owners = tensors + [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in layouts
        ]
        starts = [each.data_ptr() for each in owners]
        if [start % _ALIGNMENT for start in starts] != alignments or AUTOTUNE.get() > was_tuned:
            return None
        given: Sequence[Any]
        if INTERPRETED:
            given = [each.view(owners) for each in pointers]
        else:
            given = [starts[owner] + offset for owner, offset in places]
        with torch.cuda.device(index):
            for start, fill in steps:
                start(*fill(given))
        return owners[-1]

    return first, repeat if steps else None
