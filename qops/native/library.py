"""Loads the native library and calls its kernels on PyTorch's thread pool."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

ISAS = ("portable", "avx2", "avx512", "avx512_vnni")

_OUT_OF_MEMORY = 1

Calls = list[tuple[str, ctypes.Structure]]
_recorded: ContextVar[Calls] = ContextVar("recorded")


class _Context(ctypes.Structure):
    _fields_ = (("pool", ctypes.c_void_p), ("threads", ctypes.c_int32), ("isa", ctypes.c_int32))


@functools.cache
def load() -> ctypes.CDLL:
    path = os.environ.get("QOPS_NATIVE_LIBRARY") or Path(__file__).with_name("libqops_native.so")
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(
            f"qops cannot load its CPU kernels: {error}. In a checkout, `make native` builds them."
        ) from error


def supported_isas() -> tuple[str, ...]:
    return ISAS[: load().qops_best_isa() + 1]


@functools.cache
def context(threads: int) -> _Context:
    max_isa = os.environ.get("QOPS_MAX_ISA", ISAS[-1])
    if max_isa not in ISAS:
        raise ValueError(f"QOPS_MAX_ISA must be one of {ISAS}, got {max_isa!r}")
    # PyTorch's own OpenMP runtime: a second pool would fight its spinning threads for the cores.
    # As for PyTorch's calls, a preloaded runtime comes before the one that it was linked with.
    start = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    pool = ctypes.cast(start or ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p)
    return _Context(pool, threads, min(ISAS.index(max_isa), load().qops_best_isa()))


@functools.cache
def _kernel(name: str) -> Callable[[_Context, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Context), ctypes.c_void_p)
    return signature((f"qops_{name}", load()))


def call_at(kernel: str, address: int) -> None:
    """Runs `kernel` on the struct of arguments at `address`."""
    status = _kernel(kernel)(context(torch.get_num_threads()), address)
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"qops ran out of memory in {kernel}")
    if status:
        raise RuntimeError(f"qops's {kernel} kernel failed with status {status}")


def call(kernel: str, arguments: ctypes.Structure) -> None:
    _recorded.get([]).append((kernel, arguments))
    call_at(kernel, ctypes.addressof(arguments))


@contextmanager
def recording() -> Iterator[Calls]:
    """Lists the calls that this thread makes."""
    token = _recorded.set([])
    try:
        yield _recorded.get()
    finally:
        _recorded.reset(token)
