"""A q or a dq that no other pattern took: between two scales, or at a region's edge"""

from typing import Any

from inductor_patterns.chain import Chain
from inductor_patterns.nodes import require
from inductor_patterns.operands import keeps_codes, result_qparams
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE, is_fused, is_view
from qops.ops.pointwise import POINTWISE
from qops.ops.values import NO_EPILOGUE


def _feeds_fused_op(node: Any) -> bool:
    return any(is_fused(user) or (is_view(user) and _feeds_fused_op(user)) for user in node.users)


def _is_only_read(node: Any) -> bool:
    """Whether no reader keeps the tensor, writes to it or minds its strides."""
    return all(
        is_fused(user) or user.target in DEQUANTIZE or (is_view(user) and _is_only_read(user))
        for user in node.users
    )


@pattern(Stage.REQUANTIZE, *QUANTIZE)
def requantize(chain: Chain, x: Any, *_: Any) -> None:
    codes, chain.out = chain.codes(x, "input"), result_qparams(chain.core)
    data: Any = codes.data
    unwritten = not chain.writes.is_written(data, after=chain.core)
    if keeps_codes(codes.qparams, chain.out) and _is_only_read(chain.core) and unwritten:
        chain.check_writes()
        chain.replace_with(data)
    else:
        chain.fuse(POINTWISE, codes, None, NO_EPILOGUE)


@pattern(Stage.BOUNDARY, *QUANTIZE)
def quantize(chain: Chain, x: Any, *_: Any) -> None:
    require(_feeds_fused_op(chain.core), "no fused op reads it")
    chain.out = result_qparams(chain.core)
    chain.fuse(POINTWISE, chain.operand(x, "input"), None, NO_EPILOGUE)


@pattern(Stage.BOUNDARY, *DEQUANTIZE)
def dequantize(chain: Chain, x: Any, *_: Any) -> None:
    # Any other reader is Inductor's, which dequantizes as it loads.
    require(is_fused(x) and any(user.op == "output" for user in chain.core.users), "no output")
    chain.fuse(POINTWISE, chain.codes(chain.core, "input"), None, NO_EPILOGUE)
