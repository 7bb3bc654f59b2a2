"""Loads the native library, whose kernels PyTorch then calls with no Python in between."""

import ctypes
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

# Whether the native kernels are registered as the ops' CPU implementations.
is_serving = False
_lock = threading.Lock()
# For each storage, the address and byte size of each of its tensors for which the native library
# caches a program or packed weights.
_watched: weakref.WeakKeyDictionary[UntypedStorage, dict[int, int]] = weakref.WeakKeyDictionary()


def path(name: str = "native") -> Path:
    """The path of the kernel library, or with "torch" of the library of PyTorch ops."""
    kernels = os.environ.get("QOPS_NATIVE_LIBRARY") or __file__
    return Path(kernels).resolve().with_name(f"libqops_{name}.{'dll' if os.name == 'nt' else 'so'}")


@functools.cache
def load() -> ctypes.CDLL:
    """Loads the library of PyTorch ops, and with it the kernel library that it links."""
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
    """The names of the instruction sets that are built and run on this processor, best last."""
    return tuple(name for i, name in enumerate(_names("isa")) if _native().qops_best_isa(i) == i)


def _setting(variable: str, names: list[str], default: int) -> int:
    """The index in `names` of an environment variable's value, or `default` if it is unset."""
    if (name := os.environ.get(variable)) is None:
        return default
    if name not in names:
        raise ValueError(f"{variable} must be one of {tuple(filter(None, names))}, got {name!r}")
    return names.index(name)


def serve(serves: bool = True) -> None:
    """Registers the native kernels for the CPU, or with `serves=False` unregisters them.

    Each call reads QOPS_MAX_ISA, QOPS_KERNEL and QOPS_BAND_BYTES from the environment.
    """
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
    """Times the native layers that this thread runs inside the `with` block.

    The yielded list is filled on exit, with each layer's op, module, kernel and seconds. A layer
    that runs in bands of rows has an entry for each band.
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
    """Drops cached data for the oldest tensors in `held`, until the rest total `room` bytes.

    A negative `room` drops all of it.
    """
    for address in list(held):
        if room < 0 or sum(held.values()) > room:
            held.pop(address, None)
            load().qops_torch_forget(ctypes.c_void_p(address))


def _watch(tensor: Tensor) -> None:
    """Arranges for the library's cached data for `tensor` to be freed with its storage.

    The library calls this, as the op `qops::_watch`, before it caches a program or packed weights.
    """
    storage = tensor.untyped_storage()
    if storage not in _watched:
        finalizer = weakref.finalize(storage, _forget, _watched.setdefault(storage, {}))
        finalizer.atexit = False  # A daemon thread may still be in a kernel.
    # Limit the cached tensors to about the storage's size. Disjoint weights in one buffer then all
    # stay cached, but overlapping views cannot pile up.
    _forget(_watched[storage], storage.nbytes())
    _watched[storage][tensor.data_ptr()] = min(tensor.nbytes, storage.nbytes())


_LIBRARY = torch.library.Library("qops", "FRAGMENT")
_LIBRARY.impl(_LIBRARY.define("_watch(Tensor tensor) -> ()"), _watch, "CPU")
