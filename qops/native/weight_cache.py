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


_CACHES: weakref.WeakKeyDictionary[UntypedStorage, dict[int, _Cache]] = weakref.WeakKeyDictionary()


def cache_for(weight: Tensor) -> int:
    """The handle of a `qops_weight_cache`, valid for as long as `weight`'s storage lives."""
    caches = _CACHES.setdefault(weight.untyped_storage(), {})
    # Weights side by side in one buffer get a cache each, but a sliding view gets only a few.
    offset, size = int(weight.storage_offset()), weight.numel()
    place = offset - offset % size
    return (caches.get(place) or caches.setdefault(place, _Cache())).handle
