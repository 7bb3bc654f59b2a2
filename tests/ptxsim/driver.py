"""A Triton driver whose device is the simulator, and whose memory is that of CPU tensors."""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from tests.ptxsim import machine
from tests.ptxsim.costs import Costs
from tests.ptxsim.errors import AlignmentError, BoundsError, SimulationError, UnsupportedError
from tests.ptxsim.memory import GlobalMemory
from tests.ptxsim.parse import Kernel, parse

# The most that one block may take.
_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}
_SCALARS = {
    **{"i1": "i1", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8", "fp32": "f4", "fp64": "f8"},
    **{"u1": "u1", "u8": "u1", "u16": "u2", "u32": "u4", "u64": "u8"},
}
_data_ptr = torch.Tensor.data_ptr
_parse = functools.lru_cache(maxsize=64)(parse)


class Launch(NamedTuple):
    kernel: str
    binary: str  # Triton's hash.
    by_address: bool  # Whether pointers came as integers, as they do in a replay.
    costs: Costs | None


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """From the first element to the end of the last, which may be less than the storage."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = _data_ptr(tensor)
    return start, start + (last + 1) * tensor.element_size() * (tensor.numel() > 0)


def _flatten(kinds: Any, values: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[Any, ...]]:
    for n, (kind, value) in enumerate(zip(kinds, values, strict=True)):
        if isinstance(kind, tuple):
            yield from _flatten(kind, value, (*path, n))
        else:
            yield (*path, n), kind, value


def _parameter(kind: str, value: Any) -> np.ndarray:
    """`value` as Triton's type `kind`. A replay can give a number that the type cannot hold."""
    if kind.startswith("*"):
        return np.array([value], np.uint64)
    if kind not in _SCALARS:
        raise UnsupportedError(f"an argument of type {kind}")
    with np.errstate(over="ignore"):
        held = np.array([value]).astype(_SCALARS[kind])
    if held.dtype.kind != "f" and held.item() != value:
        raise SimulationError(f"the argument {value} is not of type {kind}")
    return held


class _Addresses(threading.local):
    """The latest tensors whose address this thread took. They give a bare address its bounds."""

    def __init__(self) -> None:
        self._tensors = collections.deque[weakref.ref[torch.Tensor]](maxlen=256)

    def note(self, tensor: torch.Tensor) -> int:
        address = _data_ptr(tensor)
        self._tensors.appendleft(weakref.ref(tensor))
        return address

    def span(self, address: int) -> tuple[int, int]:
        for reference in self._tensors:
            if (tensor := reference()) is not None and address in range(*_span(tensor)):
                return _span(tensor)
        raise BoundsError(f"the argument {address:#x} points into no live tensor")


class Driver:
    """`edit` may change each kernel's PTX before it runs, to plant a fault."""

    def __init__(self, architecture: int) -> None:
        if architecture not in _SHARED_KIB:
            raise ValueError(f"architecture must be one of {[*_SHARED_KIB]}, got {architecture}")
        self.architecture, self.utils, self.counts_costs = architecture, self, False
        self.launches: list[Launch] = []
        self.edit: Callable[[str], str] = lambda ptx: ptx
        self.addresses = _Addresses()

    def get_current_device(self) -> str:
        return f"ptxsim sm_{self.architecture}"

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": 1024 * _SHARED_KIB[self.architecture]}

    def load_binary(self, *_: Any) -> tuple[None, int, int, int, int]:
        return None, 0, 0, 0, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        if metadata.num_ctas > 1 or metadata.global_scratch_size:
            raise UnsupportedError(f"{source.name} needs a cluster of blocks or scratch memory")
        ptx = Path(get_cache_manager(metadata.hash).get_file(f"{source.name}.ptx")).read_text()

        def launch(*given: Any) -> None:
            # After the grid come a stream, a function, two records and two hooks.
            self._launch(_parse(self.edit(ptx)), source, metadata, given[:3], given[9:])

        return launch

    def _launch(self, kernel: Kernel, source: Any, metadata: Any, grid: Any, given: Any) -> None:
        values, spans, by_address = [], [], False
        for path, kind, value in _flatten(source.signature.values(), given):
            if kind == "constexpr":
                if value != source.constants[path]:
                    raise SimulationError(f"{kernel.name} was compiled for another argument {path}")
                continue
            if isinstance(value, torch.Tensor):
                if not value.is_cpu:
                    raise UnsupportedError(f"a tensor on the device {value.device}")
                spans.append(_span(value))
                value = spans[-1][0]
            elif kind.startswith("*"):
                spans.append(self.addresses.span(value))
                by_address = True
            for name, multiple in source.attrs.get(path, ()):
                if name == "tt.divisibility" and value % multiple:
                    raise AlignmentError(f"{kernel.name} needs {multiple} to divide {path}")
            values.append(_parameter(kind, value))
        values += [_parameter("*", 0)] * 2  # Triton's two scratch pointers.
        parameters = dict(zip(kernel.parameters, values, strict=True))
        costs = Costs() if self.counts_costs else None
        self.launches.append(Launch(kernel.name, metadata.hash, by_address, costs))
        threads, memory = 32 * metadata.num_warps, GlobalMemory(spans)
        machine.run(kernel, grid, threads, metadata.shared, parameters, memory, costs)


@contextlib.contextmanager
def simulating(architecture: int) -> Iterator[Driver]:
    """Within this, Triton compiles for `architecture` and launches on CPU tensors."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("the interpreter compiles nothing; unset TRITON_INTERPRET")
    driver = Driver(architecture)
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(torch.Tensor, "data_ptr", lambda self: driver.addresses.note(self)),
    ):
        yield driver
