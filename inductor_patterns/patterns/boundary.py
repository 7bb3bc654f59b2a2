"""A q or a dq that no other pattern took: a requantization, or the edge of a fused region."""

from typing import Any

from inductor_patterns.chain import Chain
from inductor_patterns.declining import require
from inductor_patterns.editing import is_stored
from inductor_patterns.internals import statically_known_true
from inductor_patterns.operands import keeps_codes, result_qparams
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import (
    DEQUANTIZE,
    QUANTIZE,
    STRICT_VIEWS,
    aten,
    comes_from_fused_op,
    feeds_fused_op,
    is_fused,
    is_view,
)
from qops.graphs.nodes import is_float32, value
from qops.ops.pointwise import POINTWISE
from qops.spec.values import NO_EPILOGUE, QTensor


def _is_only_read(node: Any, same_strides: bool) -> bool:
    """Whether no reader keeps the tensor, writes to it, or would notice other strides."""

    def only_reads(user: Any) -> bool:
        if is_view(user):
            fits = same_strides or user.target not in STRICT_VIEWS
            return fits and _is_only_read(user, same_strides)
        # A dq passes its input's strides on, whereas a fused op chooses its own.
        return is_fused(user) or (same_strides and user.target in DEQUANTIZE)

    return all(map(only_reads, node.users))


def _is_in_memory(chain: Chain, node: Any) -> bool:
    """Whether `node` goes to memory anyway, so that Inductor cannot fuse a multiply into it."""
    return comes_from_fused_op(node) or (len(node.users) > 1 and chain.is_compiled)


@pattern(Stage.REQUANTIZE, *QUANTIZE)
def requantize(chain: Chain, x: Any, *_: Any) -> None:
    """Removes a dq → q that changes no code where that is safe, and otherwise fuses the pair."""
    codes, chain.out = chain.codes(x, "input"), result_qparams(chain.core)
    data: Any = codes.data
    unwritten = not chain.writes.is_written(data, after=chain.core)
    strides = zip(value(data).stride(), value(chain.core).stride(), strict=True)
    only_read = _is_only_read(chain.core, all(statically_known_true(a == b) for a, b in strides))
    if keeps_codes(codes.qparams, chain.out) and only_read and unwritten:
        chain.check_writes()
        chain.replace_with(data)
    else:
        chain.fuse(POINTWISE, codes, None, NO_EPILOGUE)


@pattern(Stage.BOUNDARY, *QUANTIZE)
def quantize(chain: Chain, x: Any, *_: Any) -> None:
    require(feeds_fused_op(chain.core), "no fused op reads it")
    chain.out = result_qparams(chain.core)
    factor = None
    scales = x.target is aten.mul.Tensor and len(x.users) == 1 and all(map(is_float32, x.args))
    # Absorb the quantizer's per-channel gains, which Inductor would run as a separate kernel.
    if scales and is_stored(x.args[1]) and _is_in_memory(chain, x.args[0]):
        chain.absorbed.insert(0, x)
        x, factor = x.args[0], QTensor(x.args[1])
    chain.fuse(POINTWISE, chain.operand(x, "input"), factor, NO_EPILOGUE)


@pattern(Stage.BOUNDARY, *DEQUANTIZE)
def dequantize(chain: Chain, x: Any, *_: Any) -> None:
    # Only a graph output needs this. For other readers, Inductor fuses the dq into their loads.
    require(is_fused(x) and any(user.op == "output" for user in chain.core.users), "no output")
    chain.fuse(POINTWISE, chain.codes(chain.core, "input"), None, NO_EPILOGUE)
