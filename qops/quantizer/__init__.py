"""Turns a float model into a q/dq graph whose chains the backend can fuse."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qops.quantizer.accuracy import compare
    from qops.quantizer.annotate import QopsQuantizer
    from qops.quantizer.flow import quantize
    from qops.quantizer.rules import Rule

__all__ = ["QopsQuantizer", "Rule", "compare", "quantize"]

_HOMES = {"QopsQuantizer": "annotate", "Rule": "rules", "compare": "accuracy", "quantize": "flow"}


def __getattr__(name: str) -> Any:
    # They need torchao, which is slow to import and which the ops do without.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
