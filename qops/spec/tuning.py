"""How the ops and the Triton provider tell each other about tuning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

AUTOTUNE = ContextVar("qops_autotune", default=False)


@contextmanager
def autotuning() -> Iterator[None]:
    """Lets this thread's calls time a kernel's launch configurations when they first meet it."""
    token = AUTOTUNE.set(True)
    try:
        yield
    finally:
        AUTOTUNE.reset(token)


# Each of these discards recorded launches, which would go on using the tiles from before.
RETUNE_LISTENERS: list[Callable[[], None]] = []


def announce_new_tiles() -> None:
    for listener in RETUNE_LISTENERS:
        listener()
