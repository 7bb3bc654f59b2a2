"""dq, dq → linear, mm, addmm, bmm or matmul → bias → epilogue → optional q"""

from dataclasses import replace
from typing import Any

from inductor_patterns.chain import Chain, follower
from inductor_patterns.epilogue import ADDS, absorb_epilogue, other_operand
from inductor_patterns.internals import statically_known_true
from inductor_patterns.nodes import require, value
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import aten
from qops.ops.gemm import GEMM
from qops.ops.values import NO_EPILOGUE, Epilogue, QTensor


def _is_bias(chain: Chain, addend: Any) -> bool:
    if not chain.is_real(addend) or value(addend).dim() != 1:
        return False
    return statically_known_true(value(addend).shape[0] == value(chain.core).shape[-1])


def _fuse(chain: Chain, x: Any, weight: QTensor, addend: Any) -> None:
    codes, bias, epilogue = chain.codes(x, "input"), None, NO_EPILOGUE
    if addend is None:
        path = follower(chain.last, ADDS)
        if path and _is_bias(chain, other_operand(chain, path)):
            bias = other_operand(chain, path)
            chain.absorbed += path
    elif _is_bias(chain, addend):
        bias = addend
    else:
        epilogue = Epilogue(residual=chain.operand(addend, "bias"))
    epilogue = absorb_epilogue(chain, epilogue, value(chain.core).dim() - 1, scales_residual=True)
    chain.absorb_quantize()
    chain.fuse(GEMM, codes, weight, bias, epilogue)


def _require_matrix(weight: Any) -> None:
    require(value(weight).dim() > 1, "its weight is a vector; give it a second dimension of 1")


@pattern(Stage.PRODUCT, aten.linear.default)
def linear(chain: Chain, x: Any, weight: Any, bias: Any) -> None:
    _require_matrix(weight)
    _fuse(chain, x, chain.codes(weight, "weight", channel_axis=-2), bias)


@pattern(Stage.PRODUCT, aten.mm.default, aten.bmm.default, aten.matmul.default)
def matmul(chain: Chain, x: Any, other: Any, bias: Any = None) -> None:
    _require_matrix(other)
    weight = chain.codes(other, "weight", channel_axis=-1)
    _fuse(chain, x, replace(weight, data=chain.add(aten.transpose.int, weight.data, -2, -1)), bias)


@pattern(Stage.PRODUCT, aten.addmm.default)
def addmm(chain: Chain, bias: Any, x: Any, other: Any, beta: Any, alpha: Any) -> None:
    require(beta == 1 and alpha == 1, "its alpha or beta is not 1")
    matmul(chain, x, other, bias)
