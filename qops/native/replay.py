"""Repeats an op's kernel calls without the Python that led to them.

An op's checks and views depend on its arguments' shapes, strides, dtypes and numbers alone, and
cost far more than a small kernel. So the first call is recorded, and later calls that look the
same only put their own addresses into the recorded structs. This relies on an op touching tensor
data through `library.call` alone.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.autograd import profiler

from qops.native import library
from qops.native.weight_cache import cache_for

_MAX_PLANS = 4096
_WORD = ctypes.sizeof(ctypes.c_void_p)


@dataclass(frozen=True)
class _Call:
    kernel: str
    words: "array[int]"
    addresses: list[tuple[int, int, int]]  # Word, tensor, and bytes past the tensor's start.
    caches: list[tuple[int, int]]  # Word, and the weight whose cache it holds.


@dataclass(frozen=True)
class _Plan:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    calls: list[_Call]


_plans: dict[tuple[Any, ...], _Plan] = {}


def forget() -> None:
    _plans.clear()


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


def _record(kernel: str, struct: ctypes.Structure, tensors: Sequence[Tensor]) -> _Call | None:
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


def _run_and_record(run: Callable[[], Tensor], key: Any, tensors: list[Tensor]) -> Tensor:
    with library.recording() as made:
        result = run()
    calls = [_record(kernel, struct, [*tensors, result]) for kernel, struct in made]
    if calls and all(calls):
        if len(_plans) >= _MAX_PLANS:
            forget()
        _plans[key] = _Plan(
            tuple(result.shape), result.stride(), result.dtype, [*filter(None, calls)]
        )
    return result


def replayed(
    name: str, types: Sequence[str], run: Callable[..., Tensor], *, shortcut: bool = False
) -> Callable[..., Tensor]:
    """`run`, for an op whose arguments have the schema types `types`.

    With `shortcut`, `run` is the op itself, which records its own plans and shows in profiles.
    """
    tensor_lists = [i for i, kind in enumerate(types) if kind.startswith("Tensor") and "[" in kind]
    single_tensors = [i for i, kind in enumerate(types) if kind in ("Tensor", "Tensor?")]
    lists = [i for i, kind in enumerate(types) if "[" in kind and i not in tensor_lists]
    scalars = itemgetter(*set(range(len(types))) - {*tensor_lists, *single_tensors, *lists})
    singles = itemgetter(*single_tensors)

    def call(*arguments: Any) -> Tensor:
        parts, tensors, given = [name, scalars(arguments)], [], singles(arguments)
        for i in lists:
            parts.append(None if arguments[i] is None else tuple(arguments[i]))
        for i in tensor_lists:
            parts.append(len(arguments[i]))
            given += tuple(arguments[i])
        for tensor in given:
            if tensor is None:
                parts.append(None)
            else:
                parts += tensor.shape, tensor.stride(), tensor.dtype
                tensors.append(tensor)
        key = tuple(parts)
        plan = _plans.get(key)
        if shortcut and (plan is None or profiler._is_profiler_enabled):
            return run(*arguments)
        if plan is None:
            return _run_and_record(functools.partial(run, *arguments), key, tensors)

        result = _empty_strided_cpu(plan.shape, plan.strides, plan.dtype)
        tensors.append(result)
        for recorded in plan.calls:
            words = recorded.words[:]  # Other threads may be replaying the same plan.
            for word, i, offset in recorded.addresses:
                words[word] = tensors[i].data_ptr() + offset
            for word, i in recorded.caches:
                words[word] = cache_for(tensors[i])
            library.call_at(recorded.kernel, words.buffer_info()[0])
        return result

    return call
