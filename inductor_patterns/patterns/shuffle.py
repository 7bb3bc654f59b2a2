"""dq → pixel shuffle, unshuffle or channel shuffle → optional q"""

from typing import Any

from torch.fx import Node

from inductor_patterns.chain import Chain
from inductor_patterns.declining import constant
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import aten
from qops.graphs.nodes import value
from qops.ops.cat import CAT, CHANNEL_SHUFFLE
from qops.ops.shuffle import PIXEL_SHUFFLE, PIXEL_UNSHUFFLE, SHUFFLE, UNSHUFFLE


@pattern(Stage.MOVEMENT, SHUFFLE, UNSHUFFLE)
def shuffle(chain: Chain, x: Any, factor: Any) -> None:
    op = PIXEL_SHUFFLE if chain.core.target == aten.pixel_shuffle.default else PIXEL_UNSHUFFLE
    codes = chain.codes(x, "input")
    chain.absorb_quantize()
    chain.fuse(op, codes, constant(factor, "factor"))


@pattern(Stage.MOVEMENT, CHANNEL_SHUFFLE)
def channel_shuffle(chain: Chain, x: Any, groups: Any) -> None:
    """Fuses a channel shuffle as a one-part `cat`, which copies a permuted view of the codes.

    The copy is channels-last, as the convolutions around it want.
    """
    codes, rank = chain.codes(x, "input"), value(x).dim()
    data = chain.add(aten.unflatten.int, codes.data, 1, [constant(groups, "groups"), -1])
    data = chain.add(aten.permute.default, data, [0, *range(3, rank + 1), 2, 1])
    chain.absorb_quantize()

    def as_image(result: Node) -> Node:
        pixels = chain.add(aten.flatten.using_ints, result, -2, -1)
        return chain.add(aten.permute.default, pixels, [0, rank - 1, *range(1, rank - 1)])

    chain.fuse(CAT, [codes.with_data(data)], [None], 0, then=as_image)
