"""dq, dq, dq → attention, as one op or written out → optional merging of heads → optional q"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from inductor_patterns.chain import Chain
from inductor_patterns.declining import Declined, constant
from inductor_patterns.epilogue import absorb_factors
from inductor_patterns.operands import permutation
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import TRANSPOSES, aten, is_copy
from qops.graphs import attention as written_out
from qops.graphs.nodes import arguments, same_shape, same_sizes, sole_user, value
from qops.ops.attention import ATTENTION, SCALED_DOT_PRODUCT
from qops.spec.kernels import Scoring
from qops.spec.values import QTensor

_RESHAPES = (aten.view.default, aten.reshape.default, aten.flatten.using_ints)


def _with_heads(chain: Chain, data: Any) -> Any:
    """Brings an operand or an addend to the four dimensions that the fused op takes.

    3-D attention gets an axis for its one head, and a 5-D addend loses its leading axis of size 1.
    """
    if value(chain.core).dim() == value(data).dim() == 3:
        return chain.add(aten.unsqueeze.default, data, 1)
    return chain.add(aten.squeeze.dim, data, 0) if value(data).dim() == 5 else data


def _changes_nothing(node: Node) -> bool:
    """Whether `node` is a copy, or a reshape to the same shape, as `transformers` emits."""
    if node.target in _RESHAPES:
        return same_shape(value(node), value(node.args[0]))
    return is_copy(node)


def _absorb_merging(chain: Chain) -> Node | None:
    """Absorbs the views that merge the heads, [B, H, L, E] to [B, L, H·E], and returns the last.

    The fused op writes its result in that order anyway. Returns None if no such views follow.
    """
    path, (_, heads, _, width) = [chain.last], value(chain.last).shape
    for fits in (
        lambda node: node.target in TRANSPOSES and permutation(node) == [0, 2, 1, 3],
        lambda node: (
            node.target in _RESHAPES and same_sizes(value(node).shape[-1:], [heads * width])
        ),
    ):
        while (user := sole_user(path[-1])) is not None and _changes_nothing(user):
            path.append(user)
        if user is None or not fits(user):
            return None
        path.append(user)
    chain.absorbed += path[1:]
    return path[-1]


def _fuse(chain: Chain, operands: list[QTensor], scoring: Scoring) -> None:
    then: Callable[[Node], Node]
    if value(chain.core).dim() == 3:
        gains, then = absorb_factors(chain, 2), lambda node: chain.add(aten.squeeze.dim, node, 2)
    elif (merging := _absorb_merging(chain)) is None:
        gains, then = None, lambda node: chain.add(aten.transpose.int, node, 1, 2)
    else:
        view = merging.target if merging.target is aten.flatten.using_ints else aten.reshape.default
        gains, sizes = absorb_factors(chain, value(merging).dim() - 1), arguments(merging)[1:]
        then = lambda node: chain.add(view, node, *sizes)  # noqa: E731
    chain.absorb_quantize()
    heads = [each.with_data(_with_heads(chain, each.data)) for each in operands]
    chain.fuse(ATTENTION, *heads, scoring, gains, None, then=then)


@pattern(Stage.ATTENTION, SCALED_DOT_PRODUCT)
def attention(chain: Chain, query: Any, key: Any, mixed: Any, mask: Any, *options: Any) -> None:
    """Fuses `scaled_dot_product_attention`. `mixed` is its value operand."""
    _, is_causal, scale, _ = options
    operands = [chain.codes(query, "query"), chain.codes(key, "key"), chain.codes(mixed, "value")]
    if mask is not None and value(mask).dtype == torch.bool:
        mask = chain.add(aten.where.Scalar, mask, 0.0, -math.inf)
    scale = int(value(query).shape[-1]) ** -0.5 if scale is None else constant(scale, "scale")
    _fuse(
        chain, operands, Scoring(float(scale), None, mask and _with_heads(chain, mask), is_causal)
    )


@pattern(
    Stage.ATTENTION, *written_out.PRODUCTS, through=written_out.SOFTMAXES + written_out.MASKINGS
)
def written_attention(chain: Chain, _: Any, mixed: Any) -> None:
    """Fuses attention written as matmul → softmax → matmul. The core op is the second matmul."""
    if (found := written_out.ending_in(chain.core)) is None:
        raise Declined("it is no attention")
    query, key = arguments(found.scores)
    scaling = found.query_scaling
    chain.absorbed[:0] = [*([scaling] if scaling else []), *found.between]
    queries, keys = (
        chain.codes(scaling.args[0] if scaling else query, "query"),
        chain.codes(key, "key"),
    )
    keys = keys.with_data(chain.add(aten.transpose.int, keys.data, -2, -1))
    addends = [
        _with_heads(
            chain, added if fill is None else chain.add(aten.where.Scalar, added, fill, 0.0)
        )
        for added, fill in found.addends
    ]
    scoring = Scoring(float(found.whole_scale), *addends)
    _fuse(chain, [queries, keys, chain.codes(mixed, "value")], scoring)
