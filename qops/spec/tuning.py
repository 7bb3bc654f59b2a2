"""Autotuning state that the ops share with the Triton kernels, without importing Triton."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

AUTOTUNE = ContextVar("qops_autotune", default=False)


@contextmanager
def autotuning() -> Iterator[None]:
    """Within this context, a launch that has no tuned tile yet is timed to find the fastest."""
    token = AUTOTUNE.set(True)
    try:
        yield
    finally:
        AUTOTUNE.reset(token)


# Callbacks that discard recorded launches, which would otherwise keep using their old tiles.
RETUNE_LISTENERS: list[Callable[[], None]] = []


def announce_new_tiles() -> None:
    for listener in RETUNE_LISTENERS:
        listener()
