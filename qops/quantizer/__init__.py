"""Turns a float model into a q/dq graph whose chains the backend can fuse."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qops.quantizer.accuracy import compare
    from qops.quantizer.annotate import QopsQuantizer
    from qops.quantizer.flow import quantize
    from qops.quantizer.result.store import load, save
    from qops.quantizer.rules import Rule
    from qops.quantizer.warning import QuantizationWarning

__all__ = ["QopsQuantizer", "QuantizationWarning", "Rule", "compare", "load", "quantize", "save"]

_HOMES = {
    "QopsQuantizer": "annotate",
    "QuantizationWarning": "warning",
    "Rule": "rules",
    "compare": "accuracy",
    "load": "result.store",
    "quantize": "flow",
    "save": "result.store",
}


def __getattr__(name: str) -> Any:
    # They need torchao, which is slow to import and which the ops do without.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
