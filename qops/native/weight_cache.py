"""Ties the library's packed copies of a weight to the lifetime of its storage."""

import weakref
from ctypes import c_void_p

from torch import Tensor, UntypedStorage

from qops.native import library


class _Cache:
    def __init__(self) -> None:
        native = library.load()
        native.qops_weight_cache_new.restype = c_void_p
        self.handle: int = native.qops_weight_cache_new()
        if not self.handle:
            raise MemoryError("qops ran out of memory for a weight cache")
        finalizer = weakref.finalize(self, native.qops_weight_cache_delete, c_void_p(self.handle))
        finalizer.atexit = False  # A daemon thread may still be in a kernel.


class _Caches:
    """Those of one storage. None is freed before it, since another thread may be reading one."""

    def __init__(self, room: int) -> None:
        self.own: dict[tuple[int, int], _Cache] = {}
        self.shared, self.room = _Cache(), room

    def take(self, place: tuple[int, int], size: int) -> _Cache:
        if size > self.room:
            return self.shared
        self.room -= size
        return self.own.setdefault(place, _Cache())


_CACHES: weakref.WeakKeyDictionary[UntypedStorage, _Caches] = weakref.WeakKeyDictionary()


def cache_for(weight: Tensor) -> int:
    """The handle of a `qops_weight_cache`, valid for as long as `weight`'s storage lives."""
    storage = weight.untyped_storage()
    caches = _CACHES.get(storage) or _CACHES.setdefault(storage, _Caches(2 * storage.nbytes()))
    # Weights side by side in one buffer get a cache each, but views that overlap get only a few.
    offset, size = int(weight.storage_offset()), max(weight.numel(), 1)
    place = offset // size, size
    return (caches.own.get(place) or caches.take(place, size)).handle
