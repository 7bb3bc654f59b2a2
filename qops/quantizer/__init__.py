"""Turns a float model into an int8 one. `flow.py` lists the stages."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from qops.quantizer.process import quiet

if TYPE_CHECKING:
    from qops.quantizer.evaluation.comparison import compare
    from qops.quantizer.flow import quantize
    from qops.quantizer.model.files import load, save
    from qops.quantizer.planning.annotate import QopsQuantizer
    from qops.quantizer.planning.rules import Rule
    from qops.quantizer.warning import QuantizationWarning

__all__ = ["QopsQuantizer", "QuantizationWarning", "Rule", "compare", "load", "quantize", "save"]

_HOMES = {
    "QopsQuantizer": "planning.annotate",
    "QuantizationWarning": "warning",
    "Rule": "planning.rules",
    "compare": "evaluation.comparison",
    "load": "model.files",
    "quantize": "flow",
    "save": "model.files",
}


def __getattr__(name: str) -> Any:
    # Some need torchao or export, which are slow to import and which the ops do without.
    if name == "QopsQuantizer" and "torchao" not in sys.modules:
        with quiet():
            import torchao.quantization.pt2e  # noqa: F401
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
