"""The rules of formats 1 and 2 for which arguments of which ops get an observer."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.fx import Node

from qops.graphs.nodes import argument, packet, readers, tensor_of
from qops.quantizer.legacy.planner import attention
from qops.quantizer.legacy.planner.table import FAMILIES, Family

aten = torch.ops.aten


@dataclass(frozen=True)
class Rule:
    """Has the fields of `qops.Rule`."""

    inputs: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    axis: int = 0
    output: Literal["own", "shared", "float"] = "own"
    when: Literal["always", "read", "between"] = "always"
    where: Callable[[Node], bool] | None = None


@dataclass(frozen=True)
class Unrounded(Rule):
    """For an op whose kernel reads floats, and can still round its result."""


@dataclass(frozen=True)
class Inner(Rule):
    """For an op that is rounded only as an inner step of a function of one tensor."""


def has_scalar(node: Node) -> bool:
    return any(isinstance(arg, int | float) for arg in node.args[:2])


def _over_height_and_width(node: Node) -> bool:
    x = tensor_of(node.args[0])
    return x is not None and x.ndim == 4 and {d % 4 for d in argument(node, 1) or ()} == {2, 3}


def _is_large(node: Node) -> bool:
    """A small embedding saves little, and may hold a bias that the model is sensitive to."""
    table = tensor_of(node.args[0])
    return table is not None and table.numel() >= 2**16


def _pads_in_range(node: Node) -> bool:
    """Zero and copies of the border are all exact."""
    return not argument(node, 2 if packet(node) is aten.constant_pad_nd else 3)


def _feeds_a_layer(node: Node) -> bool:
    """Behind the last layer, another rounding would cost accuracy and save next to nothing."""
    pending, seen = [node], {node}
    while pending:
        for user in set(readers(pending.pop())) - seen:
            if packet(user) in LAYERS:
                return True
            seen.add(user)
            pending.append(user)
    return False


def _is_behind_a_convolution(node: Node) -> bool:
    """Any other input of a norm is a residual stream, whose outliers one scale cannot hold."""
    source = node.all_input_nodes[0]
    while packet(source) in VIEWS and len(readers(source)) == 1:
        source = source.all_input_nodes[0]
    return packet(source) in (*CONVS, *TRANSPOSED) and len(readers(source)) == 1


def _is_a_stream(node: Node) -> bool:
    """Whether a norm reads this sum."""
    return any(
        packet(user) in NORMS or (packet(user) in VIEWS and _is_a_stream(user))
        for user in readers(node)
    )


def _is_stored(arg: Any) -> bool:
    while isinstance(arg, Node) and packet(arg) in VIEWS:
        arg = arg.args[0]
    return isinstance(arg, Node) and arg.op == "get_attr"


def _scales_a_query(node: Node) -> bool:
    """Straight behind a layer, the number joins that layer's epilogue."""
    found = attention.around(node)
    is_query = found is not None and found.query_scaling is node
    return is_query and packet(node.all_input_nodes[0]) in VIEWS


def _gives_scores(node: Node) -> bool:
    found = attention.around(node)
    return found is not None and found.scores is node


def _reads_floats_first(node: Node) -> bool:
    """Of a product in attention, whose first operand is a scaled query or the probabilities."""
    return bool(attention.ending_in(node)) or _scales_a_query(node.all_input_nodes[0])


CONVS = (aten.conv1d, aten.conv2d, aten.conv3d)
TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
PRODUCTS = (aten.mm, aten.matmul, aten.bmm)
ROW_NORMS = (aten.layer_norm, aten.rms_norm)
NORMS = (*ROW_NORMS, aten.group_norm, aten.instance_norm)
LAYERS = (*CONVS, *TRANSPOSED, aten.linear, aten.addmm, *PRODUCTS)
FIRST_LAYERS = (aten.conv1d, aten.conv2d, aten.conv_transpose2d, aten.linear, aten.addmm, *PRODUCTS)
NEAREST = (aten.upsample_nearest2d, aten._upsample_nearest_exact2d)
BILINEAR = (aten.upsample_bilinear2d,)
CATS = (aten.cat, aten.concat, aten.concatenate)
ACTIVATIONS = (
    *(aten.relu, aten.relu6, aten.hardtanh, aten.leaky_relu, aten.prelu, aten.gelu),
    *(aten.sigmoid, aten.hardsigmoid, aten.hardswish, aten.silu, aten.tanh),
)
VIEWS = (
    *(aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze),
    *(aten.permute, aten.transpose, aten.t, aten.mT, aten.expand, aten.contiguous, aten.clone),
    *(aten.slice, aten.select, aten.narrow, aten.chunk, aten.split, aten.split_with_sizes),
    *(aten.unbind, aten.view_as, aten.expand_as, operator.getitem),
)

# An op takes the first row that lists it and whose `where` holds.
Table = list[tuple[tuple[Any, ...], Rule]]

_WEIGHTED = Rule(inputs=(0,), weights=(1,))
_MOVES = Rule(inputs=(0,), output="shared")
_VIEW = replace(_MOVES, when="between")
_UNARY = Rule(inputs=(0,), when="read")

_GLUE = Rule(inputs=(0,), when="between", where=_feeds_a_layer)
_NORM = Unrounded(where=_feeds_a_layer)
_BINARY = Rule(inputs=(0, 1), when="read", where=lambda n: not has_scalar(n))


def _only(rule: Rule, *conditions: Callable[[Node], Any] | None) -> Rule:
    wanted = [each for each in (*conditions, rule.where) if each]
    return replace(rule, where=lambda node: all(each(node) for each in wanted))


_ROLES: dict[str, list[Rule]] = {
    "layer": [_WEIGHTED],
    "transposed layer": [replace(_WEIGHTED, axis=1)],
    "product": [
        Rule(inputs=(1,), output="float", where=_reads_floats_first),
        Rule(inputs=(0, 1), output="float", where=_gives_scores),
        replace(_WEIGHTED, axis=-1),
    ],
    "biased product": [Rule(inputs=(1,), weights=(2,), axis=-1)],
    "attention": [Rule(inputs=(0, 1, 2), output="float")],
    # A token's channels differ too much for one scale, and its norm reads them only once.
    "row norm": [_NORM],
    "group norm": [_only(Rule(inputs=(0,)), _is_behind_a_convolution, _feeds_a_layer), _NORM],
    "moves": [_MOVES],
    "moves if read": [replace(_MOVES, when="read")],
    "blends": [Rule(inputs=(0,))],
    "if read": [_UNARY],
    "glue": [_only(_UNARY, _feeds_a_layer)],
    "reduction": [_only(_UNARY, lambda n: packet(n) is aten.mean, _over_height_and_width), _GLUE],
    "view": [_VIEW],
    "padding": [_only(_VIEW, _pads_in_range)],
    "arithmetic": [
        Rule(inputs=(0,), output="float", where=_scales_a_query),
        _only(replace(_GLUE, where=None), lambda n: packet(n) is aten.mul and has_scalar(n)),
        _only(_GLUE, lambda n: _is_stored(n.args[1])),
        _only(replace(_GLUE, inputs=(1,)), lambda n: _is_stored(n.args[0])),
        _only(_BINARY, lambda n: packet(n) is aten.mul),
        _only(_BINARY, lambda n: packet(n) is aten.add and not _is_a_stream(n)),
        _only(_BINARY, lambda n: packet(n) is aten.sub, _feeds_a_layer),
    ],
    "function": [Rule(inputs=(0,), output="float", where=_scales_a_query), _GLUE],
    "steep function": [Inner(inputs=(0, 1), when="between")],
}


def _from_families() -> Table:
    def runs(family: Family) -> Callable[[Node], bool]:
        return lambda node: family.obstacle(node) is None

    rows = [(f.targets, _only(r, runs(f))) for f in FAMILIES if f.role for r in _ROLES[f.role]]
    return [*rows, (VIEWS, _VIEW)]


# State dicts and training checkpoints of version 1 depend on every row.
_FIRST_STATIC: Table = [
    ((aten.conv1d, aten.conv2d, aten.linear), _WEIGHTED),
    ((aten.conv_transpose2d,), replace(_WEIGHTED, axis=1)),
    (PRODUCTS, replace(_WEIGHTED, axis=-1)),
    ((aten.addmm,), Rule(inputs=(1,), weights=(2,), axis=-1)),
    ((aten.pixel_shuffle, aten.pixel_unshuffle, aten.max_pool2d, *NEAREST), _MOVES),
    (BILINEAR, Rule(inputs=(0,))),
    ((aten.mul,), Rule(inputs=(0, 1), when="between", where=has_scalar)),
    ((aten.add, aten.mul), _BINARY),
    ((*CATS, *ACTIVATIONS, aten.avg_pool2d, aten.adaptive_avg_pool2d), _UNARY),
    ((aten.mean.dim,), replace(_UNARY, where=_over_height_and_width)),
    (VIEWS, _VIEW),
    ((aten.pad,), replace(_VIEW, where=_pads_in_range)),
]

DYNAMIC: Table = [
    ((aten.linear,), replace(_WEIGHTED, output="float")),
    ((aten.lstm.input,), Rule(weights=(2,), output="float")),
]

_EMBEDDINGS: Table = [((aten.embedding,), Rule(weights=(0,), output="float", where=_is_large))]


def table(dynamic: bool, version: int) -> Table:
    """The rules behind state dicts of that version."""
    if version == 1:
        return DYNAMIC if dynamic else _FIRST_STATIC
    return (DYNAMIC if dynamic else _from_families()) + _EMBEDDINGS
