"""Replays an op's Triton launches, skipping the Python that prepared them.

An op's checks and views depend only on its arguments' shapes, strides, dtypes and numbers, and cost
far more than a small kernel. So the first call is recorded, and later calls that match it run the
recording on their own tensors.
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

# A plan is a guard and the recording that it protects. The guard compares the tensors' types,
# devices, dtypes, shapes and strides, and the thread's dispatch state.
_Plan = tuple[Callable[..., bool], Repeat]
_plans: dict[Hashable, list[_Plan]] = {}
_plan_count = 0
_is_recording = ContextVar("qops_is_recording", default=False)


class Kernels(Protocol):
    def record(
        self, run: Callable[[], Any], tensors: Sequence[Tensor]
    ) -> tuple[Any, Repeat | None]:
        """Calls `run`, an op on `tensors`. Returns its result, and a `Repeat` if possible."""


def forget() -> None:
    """Discards every recording."""
    global _plan_count
    _plans.clear()
    _plan_count = 0


RETUNE_LISTENERS.append(forget)


def _guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """A function that tells whether other tensors have the metadata of `tensors`."""
    if len(set(map(id, tensors))) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    # `TensorGuards` rejects a call that passes the same tensor twice, so each gets its own guard.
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
    """Whether the profiler or a torch function mode must see the op. No guard detects these."""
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
    """Compiles a function that lists the tensors of any call structured like `arguments`."""
    places = []
    for i, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            places.append(f"given[{i}]")
        elif isinstance(argument, list | tuple):
            places += [f"given[{i}][{j}]" for j, t in enumerate(argument) if isinstance(t, Tensor)]
    return eval(f"lambda given: [{', '.join(places)}]")


def _getter(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Like `itemgetter(*places)`, but returns a tuple even for fewer than two places."""
    return itemgetter(*places) if len(places) > 1 else lambda given: (*(given[i] for i in places),)


class Replay:
    """Wraps calls of one op, whose schema has the argument `types`, to record and replay them.

    There is a wrapper for each kind of caller: `kernel` for the dispatcher, `shortcut` for the
    public function, and `site` for Inductor's generated code.
    """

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
        """Wraps `run` as the kernel that the dispatcher calls."""

        def call(*arguments: Any) -> Tensor:
            # If an outer wrapper is recording, a replay here would hide the launches from it.
            return run(*arguments) if _is_recording.get() else self._call(run, arguments)

        return call

    def shortcut(self, op: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `op` so that repeated calls bypass the dispatcher.

        A profiler, a mode, a tracer or a tensor subclass still sees the op dispatched.
        """
        return lambda *arguments: op(*arguments) if is_watched() else self._call(op, arguments)

    def site(
        self, op: Callable[..., Any], name: str, symbolic: tuple[int, ...] | None = None
    ) -> Callable[..., Any]:
        """Wraps `op` for one call site in compiled code.

        `name` is a hash of all that is static about the call. With static shapes only the tensors'
        addresses vary, so no guard is needed. With dynamic shapes the tensors are guarded, and
        `symbolic` holds the positions of the other arguments that vary.
        """
        key = f"{self._name} {name}"
        # Built on the first call, since a call site always has its tensors in the same places.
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
        """Splits a call into its non-tensor values, the types of all its items, and its tensors.

        The tensors from lists come before the single ones.
        """
        values, given = self._scalars(arguments), self._singles(arguments)
        for i in self._lists:
            values += (None,) if arguments[i] is None else (len(arguments[i]), *arguments[i])
        for i in self.tensor_lists:
            given = (*arguments[i], *given)
        # The types belong in a cache key, since 2.0 equals 2 but is not a valid int argument. They
        # also show which optional tensors are None.
        return values, tuple(map(type, values + given)), [t for t in given if t is not None]

    def _call(self, run: Callable[..., Any], arguments: tuple[Any, ...]) -> Tensor:
        try:
            values, types, tensors = self.split(arguments)
            key = self._name, id(run), values, types, tensors[0].shape
            plans = _plans.get(key, ())
        except (TypeError, AttributeError, IndexError):  # The op itself reports bad arguments.
            return run(*arguments)
        return _repeat(plans, tensors, run, arguments, key, values)
