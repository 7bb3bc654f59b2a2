"""Recognizes attention that is written out as `softmax(q @ k * scale + bias + mask) @ v`."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from qops.graphs.nodes import argument, packet, readers, same_sizes, shape_of, tensor_of
from qops.spec.limits import MAX_HEAD

aten = torch.ops.aten

PRODUCTS = (aten.matmul.default, aten.bmm.default)
SOFTMAXES = (aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)
MASKINGS = (aten.masked_fill.Scalar,)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor)
_RESHAPES = (aten.view.default, aten.reshape.default)
_NO_OPS = (aten.to, aten._to_copy, aten.type_as, aten.clone, aten.contiguous, aten.alias)
# A `masked_fill` with a value this low can be treated as an addition: in float32, adding the value
# to a score gives the same as replacing the score with it.
_MASKING_FILL = -1e15
_LONGEST = 16  # The most nodes to search between the first matmul and the softmax.


@dataclass
class Attention:
    """The nodes of one written-out attention.

    Attributes:
        scores: The first matmul, of the queries and the keys.
        mix: The second matmul, of the probabilities and the values.
        between: The nodes from `scores` up to `mix`, with the former and without the latter.
        addends: What is added to the scores: (tensor, None), or (boolean mask, fill value).
        scale: The product of the numbers by which the scores are multiplied.
    """

    scores: Node
    mix: Node
    between: list[Node] = field(default_factory=list)
    addends: list[tuple[Node, float | None]] = field(default_factory=list)
    scale: float = 1.0

    @property
    def query_scaling(self) -> Node | None:
        """The node that scales the query by a number, if only `scores` reads its result."""
        query: Any = self.scores.args[0]
        return query if _factor(query) is not None and len(readers(query)) == 1 else None

    @property
    def whole_scale(self) -> float:
        """`scale`, times the factor of any `query_scaling`."""
        return self.scale * ((self.query_scaling and _factor(self.query_scaling)) or 1.0)


def _factor(node: Node) -> float | None:
    """The nonzero constant by which `node` scales its input, or None if it is no such op."""
    number = node.args[1] if node.target in _SCALINGS and not node.kwargs else None
    if not isinstance(number, int | float) or not number:
        return None
    return 1 / number if node.target is aten.div.Tensor else number


def _is_no_op(node: Node) -> bool:
    return packet(node) in _NO_OPS or (packet(node) is aten.dropout and not argument(node, 2))


def _is_fusible(node: Any) -> bool:
    """Whether `node` is a float32 tensor with one reader, so that it can be fused away."""
    held = tensor_of(node)
    return held is not None and held.dtype == torch.float32 and len(readers(node)) == 1


def _back_to_scores(node: Any, mix: Node, depth: int = 0) -> Attention | None:
    """Searches back from `node` to the first matmul, collecting the scales and addends."""
    if depth > _LONGEST or not _is_fusible(node) or node.op != "call_function":
        return None
    if node.target in PRODUCTS:
        return Attention(node, mix, [node])
    ways: list[tuple[Any, tuple[Any, float | None] | None]] = []
    if node.target is aten.add.Tensor and argument(node, 2) == 1:
        ways = [(node.args[i], (node.args[1 - i], None)) for i in (0, 1)]
    elif node.target in MASKINGS and isinstance(fill := node.args[2], int | float):
        ways = [(node.args[0], (node.args[1], float(fill)))] if fill <= _MASKING_FILL else []
    elif _is_no_op(node) or node.target in _RESHAPES or _factor(node) is not None:
        ways = [(node.args[0], None)]
    for source, addend in ways:
        if (found := _back_to_scores(source, mix, depth + 1)) and _absorb(found, node, addend):
            return found
    return None


def _absorb(found: Attention, node: Node, addend: tuple[Any, float | None] | None) -> bool:
    """Appends `node` to `found`, and returns whether the attention kernel can do its work.

    A reshape may split the batch into images and windows, as Swin does to add its window masks.
    """
    before, after, scores = shape_of(found.between[-1]), shape_of(node), shape_of(found.scores)
    if node.target in _RESHAPES:
        fits = len(scores) == 4 and len(after) in (4, 5) and same_sizes(after[-3:], scores[-3:])
    elif addend is not None:
        held = tensor_of(addend[0])
        fits = held is not None and same_sizes(before, after) and len(found.addends) < 2
        fits = fits and held.dtype == (torch.float32 if addend[1] is None else torch.bool)  # type: ignore[union-attr]
        fits = fits and same_sizes(shape_of(addend[0])[:-4], [1] * len(shape_of(addend[0])[:-4]))
        found.addends.append(addend)
    else:
        fits = _is_no_op(node) or not found.addends
        found.scale *= _factor(node) or 1.0
    found.between.append(node)
    return fits


def ending_in(mix: Node) -> Attention | None:
    """The attention whose second matmul is `mix`, or None if there is none."""
    node: Any = mix.args[0] if mix.target in PRODUCTS else None
    no_ops = []
    while _is_fusible(node) and _is_no_op(node):
        no_ops.append(node)
        node = node.args[0]
    if not (_is_fusible(node) and node.target in SOFTMAXES):
        return None
    rank, found = len(shape_of(node)), _back_to_scores(node.args[0], mix)
    if found is None or rank not in (3, 4) or node.args[1] not in (-1, rank - 1):
        return None
    query, key, value = map(shape_of, (*found.scores.args[:2], mix.args[1]))
    fits = all(
        len(t) == rank and same_sizes(t[:-2], shape_of(node)[:-2]) for t in (query, key, value)
    )
    widths = (query[-1], value[-1]) if fits else ()
    if not (fits and all(isinstance(each, int) and 0 < each <= MAX_HEAD for each in widths)):
        return None
    found.between += [node, *reversed(no_ops)]
    return found


def around(node: Node) -> Attention | None:
    """The attention that `node` is part of or feeds, through values that nothing else reads."""
    for _ in range(2 * _LONGEST):
        if found := ending_in(node):
            return found
        if len(users := readers(node)) != 1:
            break
        node = users[0]
    return None
