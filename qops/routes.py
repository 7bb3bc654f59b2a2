"""Context managers that choose how quantized models run, or record how their calls ran."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

# The keys of hints that a quantized model attaches to its graph's nodes, for the GPU's rewrites.
HALF_STREAMS = "qops_half_streams"  # The model is float16, so float intermediates may be too.
SYMMETRIC = "qops_symmetric"  # The zero points of the node's weight are all 0.
# The key under which the nodes of an exported input check hold its low end, high end and message.
LIMIT = "qops_limit"

IS_UNCHECKED = ContextVar("qops.unchecked", default=False)
IS_UNFUSED = ContextVar("qops.unfused", default=False)
IS_UNROUNDED = ContextVar("qops.unrounded", default=False)


@dataclass(frozen=True)
class Route:
    """How a call of the module with the path `module` ran.

    It ran a graph traced during calibration if `reason` is None. Otherwise it fell back to the
    module's own Python code, and `reason` says why.
    """

    module: str
    reason: str | None = None

    @property
    def is_traced(self) -> bool:
        return self.reason is None


# The routes that `listening` has collected so far. The dict serves as an ordered set.
HEARD: ContextVar[dict[Route, None] | None] = ContextVar("qops.routes", default=None)


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def unchecked() -> Iterator[None]:
    """Exports quantized models without the check of their inputs, within a `with` block.

    This is for a runtime that lacks the check's ops. The exported model then clips NaN and values
    far out of range in silence, so its caller must check for them.
    """
    with _set(IS_UNCHECKED, True):
        yield


@contextmanager
def unfused() -> Iterator[None]:
    """Runs quantized models as separate quantize, dequantize and float ops, within a `with` block.

    This is the reference that the int8 kernels are compared with, and it is several times slower
    than they are. It affects only uncompiled calls in the current thread.
    """
    with _set(IS_UNFUSED, True):
        yield


@contextmanager
def unrounded() -> Iterator[None]:
    """Like `unfused`, but leaves the activations in float, so that only weights are quantized."""
    with _set(IS_UNROUNDED, True), unfused():
        yield


@contextmanager
def listening() -> Iterator[dict[Route, None]]:
    """Collects the routes of the calls that this thread makes or compiles."""
    with _set(HEARD, {}) as heard:
        yield heard
