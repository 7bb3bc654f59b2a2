"""Tells this build's rewrites from another's, so that what another has compiled is made again."""

import functools
import hashlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any


@functools.cache
def source_hash() -> bytes:
    """Compiled code holds blobs, the rewrites' choices and the ops' strides, but no kernel."""
    rewrites: Any = find_spec("inductor_patterns")  # Importing it would import Inductor.
    folders = [Path(__file__).with_name(name) for name in ("spec", "ops", "native", "graphs")]
    paths = (p for f in (Path(rewrites.origin).parent, *folders) for p in sorted(f.rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()
