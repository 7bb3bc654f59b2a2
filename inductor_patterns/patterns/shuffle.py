"""dq → pixel shuffle or unshuffle → optional q"""

from typing import Any

from inductor_patterns.chain import Chain
from inductor_patterns.nodes import constant
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import SHUFFLES, aten
from qops.ops.shuffle import PIXEL_SHUFFLE, PIXEL_UNSHUFFLE


@pattern(Stage.MOVEMENT, *SHUFFLES)
def shuffle(chain: Chain, x: Any, factor: Any) -> None:
    op = PIXEL_SHUFFLE if chain.core.target == aten.pixel_shuffle.default else PIXEL_UNSHUFFLE
    codes = chain.codes(x, "input")
    chain.absorb_quantize()
    chain.fuse(op, codes, constant(factor, "factor"))
