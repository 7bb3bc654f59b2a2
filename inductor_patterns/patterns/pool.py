"""dq → max or average pool, or a mean over height and width → optional q"""

from typing import Any

from torch.fx import Node

from inductor_patterns.chain import Chain
from inductor_patterns.nodes import constant, insert, require, value
from inductor_patterns.patterns.conv import height_and_width
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import aten
from qops.ops.pool import ADAPTIVE_AVG_POOL2D, POOL2D
from qops.ops.values import QTensor


def _image(chain: Chain, x: Any) -> QTensor:
    codes = chain.codes(x, "input")
    require(value(x).dim() == 4, "its input is not [N, C, H, W]")
    chain.absorb_quantize()
    return codes


def _window(size: Any, stride: Any, padding: Any, dilation: Any) -> list[list[int]]:
    return [height_and_width(each, "window") for each in (size, stride or size, padding, dilation)]


@pattern(Stage.MOVEMENT, aten.max_pool2d.default)
def max_pool(
    chain: Chain, x: Any, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> None:
    chain.fuse(
        POOL2D, _image(chain, x), "max", *_window(size, stride, padding, dilation), ceil_mode
    )


@pattern(Stage.MOVEMENT, aten.avg_pool2d.default)
def avg_pool(
    chain: Chain,
    x: Any,
    size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> None:
    require(divisor_override is None, "it has a divisor_override")
    reduction = "avg" if count_include_pad else "avg_exclude_pad"
    chain.fuse(POOL2D, _image(chain, x), reduction, *_window(size, stride, padding, 1), ceil_mode)


@pattern(Stage.MOVEMENT, aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default)
def adaptive_avg_pool(chain: Chain, x: Any, size: Any) -> None:
    chain.fuse(ADAPTIVE_AVG_POOL2D, _image(chain, x), size)


@pattern(Stage.MOVEMENT, aten.mean.dim)
def mean(chain: Chain, x: Any, dims: Any, keepdim: bool, _: Any) -> None:
    codes = _image(chain, x)
    over = sorted(dim % 4 for dim in constant(dims or [], "dim"))
    require(over == [2, 3], "qops averages over height and width only")

    def flatten(pooled: Node) -> Node:
        return insert(chain.last, aten.flatten.using_ints, pooled, 1, result=value(chain.last))

    chain.fuse(ADAPTIVE_AVG_POOL2D, codes, [1, 1], then=None if keepdim else flatten)
