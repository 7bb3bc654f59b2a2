"""dq or float → pad or roll → optional q"""

from typing import Any

from inductor_patterns.chain import Chain
from inductor_patterns.declining import constant, require
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.rows import roll_amounts
from inductor_patterns.targets import aten, is_copy
from qops.ops.pad import PAD, PADS, ROLL


def _fuse(chain: Chain, x: Any, amounts: list[Any], mode: str, fill: Any = None) -> None:
    source, out = chain.operand(x, "input"), chain.absorb_quantize()
    is_ours = not (source.qparams.is_float and out.is_float)
    require(is_ours, "neither its input nor its result is quantized")
    chain.fuse(PAD, source, amounts, mode, float(constant(fill or 0.0, "value")))


@pattern(Stage.MOVEMENT, PADS)
def pad(chain: Chain, x: Any, amounts: Any, *rest: Any) -> None:
    require(not is_copy(chain.core), "it adds nothing")
    _fuse(
        chain, x, amounts, *(rest if chain.core.target is aten.pad.default else ("constant", *rest))
    )


@pattern(Stage.MOVEMENT, ROLL)
def roll(chain: Chain, x: Any, *_: Any) -> None:
    _fuse(chain, x, roll_amounts(chain.core), "circular")
