"""Repeats an op's Triton launches without the Python that led to them.

An op's checks and views depend on its arguments' shapes, strides, dtypes and numbers alone, and
cost far more than a small kernel. So the first call is recorded, and later calls that look
the same only give the record their own tensors.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C import DispatchKey, _is_torch_function_mode_enabled
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import profiler

from qops.ops.providers import triton_kernels
from qops.spec.kernels import Repeat
from qops.spec.tuning import RETUNE_LISTENERS

_MAX_PLANS = 4096
_MAX_PLANS_OF_A_KEY = 64  # A call tries them one by one.
_MAX_TENSORS = 128  # Recording compares each pointer with each of them.
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
PLAIN_VALUES = (int, float, bool, str, type(None), torch.dtype, torch.memory_format)
# The dispatcher does nothing for these on the way to an op's kernel.
_IDLE_KEYS = [
    getattr(DispatchKey, name)
    for name in (
        *("BackendSelect", "ADInplaceOrView", "CPU", "CUDA"),
        *("AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"),
    )
]

# Each guard compares the tensors' types, devices, dtypes, shapes and strides, and the thread's
# dispatch state.
_Plan = tuple[Callable[..., bool], Repeat]
_plans: dict[Hashable, list[_Plan]] = {}
_plan_count = 0
_is_recording = ContextVar("qops_is_recording", default=False)


class Kernels(Protocol):
    def record(
        self, run: Callable[[], Any], tensors: Sequence[Tensor]
    ) -> tuple[Any, Repeat | None]:
        """The tensor or list that an op gives for `tensors`, and any way to repeat it."""


def forget() -> None:
    global _plan_count
    _plans.clear()
    _plan_count = 0


RETUNE_LISTENERS.append(forget)


def _guard(tensors: list[Tensor]) -> Callable[..., bool]:
    if len(set(map(id, tensors))) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    # One guard refuses the same tensor twice.
    guards = [_guard([tensor]) for tensor in tensors]
    return lambda *given: all(fits(each) for fits, each in zip(guards, given, strict=True))


def _record(run: Callable[[], Tensor], key: Hashable, tensors: list[Tensor]) -> Tensor:
    global _plan_count
    kernels: Kernels = triton_kernels()
    token = _is_recording.set(True)
    try:
        result, repeat = kernels.record(run, tensors)
    finally:
        _is_recording.reset(token)
    if repeat is not None:
        if _plan_count >= _MAX_PLANS:
            forget()
        _plans[key] = [*_plans.get(key, ())[1 - _MAX_PLANS_OF_A_KEY :], (_guard(tensors), repeat)]
        _plan_count += 1
    return result


def _is_plain(tensors: list[Any], values: tuple[Any, ...]) -> bool:
    """Whether the dispatcher would hand these arguments straight to the kernel."""
    if not all(type(each) in PLAIN_TENSORS for each in tensors):
        return False
    keys = torch._C._dispatch_tls_local_include_set()
    for tensor in tensors:
        keys = keys | torch._C._dispatch_keys(tensor)
    for key in _IDLE_KEYS:
        keys = keys.remove(key)
    is_idle = keys.highestPriorityTypeId() == DispatchKey.Undefined
    return is_idle and all(type(each) in PLAIN_VALUES for each in values)


def is_watched() -> bool:
    """Whether the op must be seen, for a reason that is no part of the dispatch state."""
    return profiler._is_profiler_enabled or _is_torch_function_mode_enabled()


def _repeat(
    plans: Sequence[_Plan],
    tensors: list[Tensor],
    run: Callable[..., Any],
    arguments: tuple[Any, ...],
    key: Hashable,
    values: tuple[Any, ...] = (),
) -> Tensor:
    """Repeats the one of `plans` that fits, or else runs the call and records it under `key`."""
    for fits, repeat in plans:
        if fits(*tensors) and (result := repeat(tensors)) is not None:
            return result
    if _is_recording.get() or len(tensors) > _MAX_TENSORS or not _is_plain(tensors, values):
        return run(*arguments)
    return _record(lambda: run(*arguments), key, tensors)


def _picker(arguments: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], list[Tensor]]:
    """Lists the tensors of calls that hold them where `arguments` does."""
    places = []
    for i, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            places.append(f"given[{i}]")
        elif isinstance(argument, list | tuple):
            places += [f"given[{i}][{j}]" for j, t in enumerate(argument) if isinstance(t, Tensor)]
    return eval(f"lambda given: [{', '.join(places)}]")


def _getter(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """`itemgetter` gives a tuple only for two places or more."""
    return itemgetter(*places) if len(places) > 1 else lambda given: (*(given[i] for i in places),)


class Replay:
    """The ways to call an op whose arguments have the schema types `types`."""

    def __init__(self, name: str, types: Sequence[str]) -> None:
        self._name = name
        self.tensor_lists = [i for i, t in enumerate(types) if t.startswith("Tensor") and "[" in t]
        self.singles = singles = [
            i for i, kind in enumerate(types) if kind in ("Tensor", "Tensor?")
        ]
        lists = [i for i, kind in enumerate(types) if "[" in kind]
        self._lists = [i for i in lists if i not in self.tensor_lists]
        self._singles = _getter(singles)
        self._scalars = _getter([i for i in range(len(types)) if i not in (*singles, *lists)])

    def kernel(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """`run`, for the dispatcher to call."""

        def call(*arguments: Any) -> Tensor:
            # Under a shortcut that is recording, a repeat would leave its record empty.
            return run(*arguments) if _is_recording.get() else self._call(run, arguments)

        return call

    def shortcut(self, op: Callable[..., Any]) -> Callable[..., Any]:
        """`op`, which is still dispatched for a profiler, a mode, a tracer or a tensor subclass."""
        return lambda *arguments: op(*arguments) if is_watched() else self._call(op, arguments)

    def site(
        self, op: Callable[..., Any], name: str, symbolic: tuple[int, ...] | None = None
    ) -> Callable[..., Any]:
        """The shortcut for one line of compiled code, whose `name` stands for all that is fixed.

        That is everything about its tensors but their addresses, so no guard is needed. Under
        dynamic shapes it is less, and the arguments at the places `symbolic` vary too.
        """
        key = f"{self._name} {name}"
        # Compiled for the first call, since which arguments are None never changes.
        tensors_of: Callable[[tuple[Any, ...]], list[Tensor]] | None = None

        def guarded(*arguments: Any) -> Tensor:
            nonlocal tensors_of
            tensors_of = tensors_of or _picker(arguments)
            if is_watched():
                return op(*arguments)
            tensors = tensors_of(arguments)
            own: Hashable = key
            if symbolic is not None:
                own = key, tensors[0].shape, symbolic and repr([arguments[i] for i in symbolic])
            return _repeat(_plans.get(own, ()), tensors, op, arguments, own)

        def fixed(*arguments: Any) -> Tensor:
            plans = _plans.get(key)
            if plans and tensors_of and not profiler._is_profiler_enabled:
                result = plans[0][1](tensors_of(arguments))
                if result is not None:
                    return result
            return guarded(*arguments)

        return fixed if symbolic is None else guarded

    def split(self, arguments: tuple[Any, ...]) -> tuple[Any, Any, list[Tensor]]:
        """A call's numbers, the types of all that it holds, and its tensors with lists first."""
        values, given = self._scalars(arguments), self._singles(arguments)
        for i in self._lists:
            values += (None,) if arguments[i] is None else (len(arguments[i]), *arguments[i])
        for i in self.tensor_lists:
            given = (*arguments[i], *given)
        # The types, since 2.0 equals 2 but is no integer. They tell which are None, too.
        return values, tuple(map(type, values + given)), [t for t in given if t is not None]

    def _call(self, run: Callable[..., Any], arguments: tuple[Any, ...]) -> Tensor:
        try:
            values, types, tensors = self.split(arguments)
            key = self._name, id(run), values, types, tensors[0].shape
            plans = _plans.get(key, ())
        except (TypeError, AttributeError, IndexError):  # The op says what is wrong with them.
            return run(*arguments)
        return _repeat(plans, tensors, run, arguments, key, values)
