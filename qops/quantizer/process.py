"""Process-wide state that the quantizer changes for a while: tracing, logging and warnings."""

import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

# Tracing patches PyTorch for the whole process, so only one thread may do it at a time.
TRACING = threading.RLock()


@contextmanager
def quiet() -> Iterator[None]:
    """Silences other libraries.

    A failed export prints and logs whole graphs, and importing torchao or Inductor gives
    deprecation notices that no user of qops can act on.
    """
    with TRACING:  # Without the lock, two threads could restore each other's settings.
        level = logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
                warnings.simplefilter("ignore")
                yield
        finally:
            logging.disable(level)
