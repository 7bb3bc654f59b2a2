"""Records the structs of an op's kernel calls, so that a repeat only writes addresses into them.

This relies on an op touching tensor data through `library.call` alone.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from qops.native import library
from qops.native.weight_cache import cache_for
from qops.ops.kernels import Repeat

_WORD = ctypes.sizeof(ctypes.c_void_p)


class _Call(NamedTuple):
    kernel: str
    words: "array[int]"
    addresses: list[tuple[int, int, int]]  # Word, tensor, and bytes past the tensor's start.
    caches: list[tuple[int, int]]  # Word, and the weight whose cache it holds.


@functools.cache
def _pointer_fields(struct: Any) -> list[tuple[str, int]]:
    """The name and the byte offset of each pointer in a struct type, however deeply nested."""

    def walk(name: str, kind: Any, offset: int) -> Iterator[tuple[str, int]]:
        if kind is ctypes.c_void_p:
            yield name, offset
        elif issubclass(kind, ctypes.Array):
            for i in range(kind._length_):
                yield from walk(name, kind._type_, offset + i * ctypes.sizeof(kind._type_))
        elif issubclass(kind, ctypes.Structure):
            for field, member, *_ in kind._fields_:
                yield from walk(field, member, offset + getattr(kind, field).offset)

    return list(walk("", struct, 0))


def _holds(tensor: Tensor, address: int) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps) * tensor.element_size()
    return tensor.numel() > 0 and 0 <= address - tensor.data_ptr() <= last


def _locate(kernel: str, struct: ctypes.Structure, tensors: Sequence[Tensor]) -> _Call | None:
    """None if a pointer leads into a temporary, or into two arguments that overlap."""
    call = _Call(kernel, array("Q", bytes(struct)), [], [])
    for name, offset in _pointer_fields(type(struct)):
        word, pointer = offset // _WORD, call.words[offset // _WORD]
        if not pointer:
            continue
        if name == "cache":
            owners = [i for i, tensor in enumerate(tensors) if cache_for(tensor) == pointer]
            call.caches.extend((word, i) for i in owners)
        else:
            owners = [i for i, tensor in enumerate(tensors) if _holds(tensor, pointer)]
            call.addresses.extend((word, i, pointer - tensors[i].data_ptr()) for i in owners)
        if len(owners) != 1:
            return None
    return call


def record(run: Callable[[], Tensor], tensors: Sequence[Tensor]) -> tuple[Tensor, Repeat | None]:
    with library.recording() as made:
        first = run()
    located = [_locate(kernel, struct, [*tensors, first]) for kernel, struct in made]
    calls = [call for call in located if call is not None]
    layout = tuple(first.shape), first.stride(), first.dtype

    def repeat(tensors: list[Tensor]) -> Tensor:
        result = _empty_strided_cpu(*layout)
        tensors.append(result)
        for kernel, recorded, addresses, caches in calls:
            words = recorded[:]  # Other threads may be repeating the same call.
            for word, i, offset in addresses:
                words[word] = tensors[i].data_ptr() + offset
            for word, i in caches:
                words[word] = cache_for(tensors[i])
            library.call_at(kernel, words.buffer_info()[0])
        return result

    return first, repeat if calls and len(calls) == len(made) else None
