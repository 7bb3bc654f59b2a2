"""dq → multiply, add, subtract or an activation → epilogue → q

When compiling, a chain with a float result is left to Inductor, which can fuse it with later ops.
"""

from typing import Any

from inductor_patterns.chain import Chain
from inductor_patterns.declining import Declined, require
from inductor_patterns.epilogue import (
    ACTIVATIONS,
    ADDS,
    MULTIPLIES,
    absorb_epilogue,
    activation_of,
)
from inductor_patterns.operands import dequantize_behind
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import aten
from qops.ops.pointwise import POINTWISE
from qops.spec.values import NO_EPILOGUE, Epilogue, QTensor


def _fuse(chain: Chain, x: QTensor, factor: QTensor | None, epilogue: Epilogue) -> None:
    epilogue = absorb_epilogue(chain, epilogue)
    out = chain.absorb_quantize()
    is_ours = not (chain.is_compiled and out.is_float)
    require(is_ours, "its result is not quantized, so Inductor's kernel serves")
    chain.fuse(POINTWISE, x, factor, epilogue)


def _operands(chain: Chain, left: Any, right: Any) -> tuple[QTensor, QTensor]:
    require(dequantize_behind(left) or dequantize_behind(right), "neither input is quantized")
    return chain.operand(left, "first operand"), chain.operand(right, "second operand")


@pattern(Stage.MULTIPLY, *MULTIPLIES)
def multiply(chain: Chain, left: Any, right: Any) -> None:
    if isinstance(right, int | float):
        _fuse(chain, chain.codes(left, "input"), None, Epilogue(gain=float(right)))
    else:
        _fuse(chain, *_operands(chain, left, right), NO_EPILOGUE)


@pattern(Stage.ADD, *ADDS, aten.sub.Tensor)
def add(chain: Chain, left: Any, right: Any, alpha: Any) -> None:
    residual, x = _operands(chain, left, right)
    require(isinstance(alpha, int | float), "its alpha is computed at run time; pass a constant")
    sign = -1 if chain.core.target is aten.sub.Tensor else 1
    _fuse(chain, x, None, Epilogue(residual=residual, gain=float(sign * alpha)))


@pattern(Stage.ACTIVATION, *ACTIVATIONS)
def activation(chain: Chain, x: Any, *_: Any) -> None:
    epilogue = activation_of(chain.core)
    if epilogue is None:
        raise Declined("its bounds or slope must be constants, with the lower bound first")
    _fuse(chain, chain.codes(x, "input"), None, epilogue)
