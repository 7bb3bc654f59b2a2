"""Loads the native library, which then serves the ops on the CPU with no Python in between."""

import ctypes
import functools
import importlib.resources
import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

is_serving = False
_lock = threading.Lock()
# The address and the size of each tensor of a storage for which the library keeps something.
_watched: weakref.WeakKeyDictionary[UntypedStorage, dict[int, int]] = weakref.WeakKeyDictionary()


def path(name: str = "native") -> Path:
    """Of the kernels, or with "torch" of the ops that call them."""
    file = f"libqops_{name}.{'dll' if os.name == 'nt' else 'so'}"
    if chosen := os.environ.get("QOPS_NATIVE_LIBRARY"):
        return Path(chosen).resolve().with_name(file)
    # An editable install keeps the libraries apart from the checkout's Python.
    return Path(str(importlib.resources.files("qops.native") / file)).resolve()


@functools.cache
def load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path("torch")))
    except OSError as error:
        raise RuntimeError(
            f"qops cannot load its CPU kernels: {error}. In a checkout, `make native` builds them."
        ) from error


@functools.cache
def _native() -> ctypes.CDLL:
    load()
    return ctypes.CDLL(str(path()))


def _names(kind: str) -> list[str]:
    name_of = getattr(_native(), f"qops_{kind}_name")
    name_of.restype = ctypes.c_char_p
    found = itertools.takewhile(lambda name: name is not None, map(name_of, itertools.count()))
    return [name.decode() for name in found]


def supported_isas() -> tuple[str, ...]:
    """The best is last."""
    return tuple(name for i, name in enumerate(_names("isa")) if _native().qops_best_isa(i) == i)


def _setting(variable: str, names: list[str], default: int) -> int:
    if (name := os.environ.get(variable)) is None:
        return default
    if name not in names:
        raise ValueError(f"{variable} must be one of {tuple(filter(None, names))}, got {name!r}")
    return names.index(name)


def serve(serves: bool = True) -> None:
    """Makes the library's kernels those of the CPU, with the settings in the environment."""
    global is_serving
    max_isa = _setting("QOPS_MAX_ISA", _names("isa"), -1)
    kernel = _setting("QOPS_KERNEL", _names("kernel"), 0)
    band_bytes = ctypes.c_int64(int(os.environ.get("QOPS_BAND_BYTES", "0")))
    with _lock:
        load().qops_torch_configure(max_isa, band_bytes, kernel)
        python = ctypes.pythonapi
        load().qops_torch_set_lock(python.PyGILState_Ensure, python.PyGILState_Release)
        load().qops_torch_serve(serves)
        is_serving = serves


@contextmanager
def timing() -> Iterator[list[tuple[str, str, str, float]]]:
    """Once it ends, the list has the op, module, kernel and seconds of this thread's layers.

    A layer that runs in bands is there once for each.
    """
    layers: list[tuple[str, str, str, float]] = []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_char_p] * 3, ctypes.c_double)
    def report(op: bytes, module: bytes, kernel: bytes, seconds: float) -> None:
        layers.append(
            (op.decode().removeprefix("qops::"), module.decode(), kernel.decode(), seconds)
        )

    load().qops_torch_start_timing()
    try:
        yield layers
    finally:
        load().qops_torch_stop_timing(report)


def _forget(held: dict[int, int], room: int = -1) -> None:
    """Frees what is kept for the oldest tensors, until the sizes of the rest fit `room`."""
    for address in list(held):
        if room < 0 or sum(held.values()) > room:
            held.pop(address, None)
            load().qops_torch_forget(ctypes.c_void_p(address))


def _watch(tensor: Tensor) -> None:
    """The library calls this before it keeps a program or packed weights for `tensor`."""
    storage = tensor.untyped_storage()
    if storage not in _watched:
        finalizer = weakref.finalize(storage, _forget, _watched.setdefault(storage, {}))
        finalizer.atexit = False  # A daemon thread may still be in a kernel.
    # Weights side by side in one buffer are all kept, but of views that overlap only a few.
    _forget(_watched[storage], storage.nbytes())
    _watched[storage][tensor.data_ptr()] = min(tensor.nbytes, storage.nbytes())


_LIBRARY = torch.library.Library("qops", "FRAGMENT")
_LIBRARY.impl(_LIBRARY.define("_watch(Tensor tensor) -> ()"), _watch, "CPU")
