"""Ties the library's packed copies of a weight to the lifetime of its storage."""

from torch import Tensor


def cache_for(weight: Tensor) -> int | None:
    return None
