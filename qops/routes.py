"""Which way a call of a quantized model goes: what forces that, and what hears of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

# What a quantized model's annotations tell the GPU's rewrites of a node, beyond its graph:
HALF_STREAMS = "qops_half_streams"  # The model is float16, so floats may be stored so too.
SYMMETRIC = "qops_symmetric"  # The zero points of its weight are all 0.

IS_UNFUSED = ContextVar("qops.unfused", default=False)
IS_UNROUNDED = ContextVar("qops.unrounded", default=False)


@dataclass(frozen=True)
class Route:
    """How a call of `module` ran: by a calibrated trace, or for `reason` by its own code."""

    module: str
    reason: str | None = None

    @property
    def is_traced(self) -> bool:
        return self.reason is None


# A dict, as a set that keeps its order.
HEARD: ContextVar[dict[Route, None] | None] = ContextVar("qops.routes", default=None)


@contextmanager
def unfused() -> Iterator[None]:
    """Has plain calls of quantized models in this thread run as eager q, dq and float ops.

    That is the reference for the kernels' results, and several times slower than they are.
    """
    token = IS_UNFUSED.set(True)
    try:
        yield
    finally:
        IS_UNFUSED.reset(token)


@contextmanager
def unrounded() -> Iterator[None]:
    """As `unfused`, but only the weights are rounded."""
    token = IS_UNROUNDED.set(True)
    try:
        with unfused():
            yield
    finally:
        IS_UNROUNDED.reset(token)


@contextmanager
def listening() -> Iterator[dict[Route, None]]:
    """Collects the routes of the calls that this thread makes or compiles."""
    heard: dict[Route, None] = {}
    token = HEARD.set(heard)
    try:
        yield heard
    finally:
        HEARD.reset(token)
