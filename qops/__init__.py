"""int8 kernels for PyTorch that torch.compile finds by itself."""

from typing import TYPE_CHECKING, Any

from qops import functions, quantizer
from qops.functions import *  # noqa: F403
from qops.ops import program as _program  # noqa: F401  Saved programs call this op.
from qops.routes import unchecked, unfused
from qops.spec.values import BFLOAT16, FLOAT, FLOAT16, Epilogue, QParams, QTensor, Resize

if TYPE_CHECKING:
    from qops.quantizer import *  # noqa: F403

__version__ = "0.2.0"

__all__ = ["BFLOAT16", "FLOAT", "FLOAT16", "Epilogue", "QParams", "QTensor", "Resize"]
__all__ += ["unchecked", "unfused"]
__all__ += functions.__all__
__all__ += quantizer.__all__


def __getattr__(name: str) -> Any:
    if name in quantizer.__all__:
        return getattr(quantizer, name)
    raise AttributeError(f"module 'qops' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
