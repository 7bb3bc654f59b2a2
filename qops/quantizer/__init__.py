"""Turns a float model into an int8 one. `flow.py` lists the stages.

These terms are used throughout the package:

- To *round* a value is to quantize it. Its *codes* are the integers that result, and q and dq are
  the quantize and dequantize ops.
- A *layer* is an op with a weight, such as a convolution or a matrix product.
- *Gains* are per-channel equalization factors, which multiply a value before it is rounded.
- A *use* is one op's reading of one value, that is, an edge of the graph. Each is rounded or not.
- A *trace* is an exported float graph of a module, and a *part* is a module that has traces.
- The *recipe* holds all that calibration decides: int8 weights, scales, zero points and gains.
- To *repair* a model is to quantize only its layers' inputs, the noisiest with more than 8 bits.
- `trailing` locates a channel axis by the number of dimensions after it: 2 for NCHW.
"""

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
    # Import on first use: torchao and torch.export are slow to import, and the ops need neither.
    if name == "QopsQuantizer" and "torchao" not in sys.modules:
        with quiet():
            import torchao.quantization.pt2e  # noqa: F401
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
