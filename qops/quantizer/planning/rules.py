"""The tables that say which arguments of which ops get an observer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.fx import Node

from qops.graphs import attention
from qops.graphs.nodes import argument, packet, readers, tensor_of
from qops.ops.families import FAMILIES, Family
from qops.quantizer import internals
from qops.quantizer.graph.ops import CASTS, CONVS, LAYERS, NORMS, TRANSPOSED, VIEWS

aten = torch.ops.aten


@dataclass(frozen=True)
class Rule:
    """Describes how one op is quantized, for the `rules` of `quantize` and `QopsQuantizer`.

    Arguments that the rule does not name stay as they are. An op that has no qops kernel runs in
    float on the dequantized values.

    Attributes:
        inputs: The positions of the activations to quantize among the op's arguments. Each is a
            tensor or a list of tensors.
        weights: The positions of the weights to quantize. A weight that is computed from the
            model's input is treated as an activation.
        axis: The weights' output-channel dimension, which gets one scale per entry.
        output: How the op's result is quantized. "own" gives it a scale of its own if all ops that
            read it take int8, "shared" gives it the scale of the first input, and "float" leaves
            quantization to the ops that read it.
        when: When the rule applies: "always"; "read", only if an int8 op reads the result (or, with
            `QopsQuantizer`, the model returns it); or "between", only if the input is int8 already
            and no float op reads the result.
        where: A function of a `torch.fx.Node` that limits the rule to the nodes for which it
            returns True. The op's other nodes take the built-in rule, if there is one.

    Example:
        `rules={torch.ops.aten.bilinear: qops.Rule(inputs=(0, 1), weights=(2,))}`
    """

    inputs: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    axis: int = 0
    output: Literal["own", "shared", "float"] = "own"
    when: Literal["always", "read", "between"] = "always"
    where: Callable[[Node], bool] | None = None

    def __post_init__(self) -> None:
        for name in ("inputs", "weights"):
            value = getattr(self, name)
            if not isinstance(value, tuple | list) or not all(
                isinstance(i, int) and i >= 0 for i in value
            ):
                raise TypeError(f"{name} must be argument positions, such as (0,), not {value!r}")
            object.__setattr__(self, name, tuple(value))
        if self.output not in ("own", "shared", "float"):
            raise ValueError(f"output must be 'own', 'shared' or 'float', not {self.output!r}")
        if self.when not in ("always", "read", "between"):
            raise ValueError(f"when must be 'always', 'read' or 'between', not {self.when!r}")
        if not self.inputs and (self.output == "shared" or self.when == "between"):
            raise ValueError("inputs must name an argument for output='shared' or when='between'")


@dataclass(frozen=True)
class Unrounded(Rule):
    """A rule for an op whose kernel reads float inputs, but can still quantize its result."""


@dataclass(frozen=True)
class Inner(Rule):
    """A rule for an op that is quantized only as an intermediate step of a lookup table."""


def multiplies(node: Node, rule: Rule) -> bool:
    """Whether `node` has weights, or is a product of two activations as attention is."""
    return bool(rule.weights) or packet(node) in (*LAYERS, aten.scaled_dot_product_attention)


def has_scalar(node: Node) -> bool:
    return any(isinstance(arg, int | float) for arg in node.args[:2])


def _over_height_and_width(node: Node) -> bool:
    x = tensor_of(node.args[0])
    return x is not None and x.ndim == 4 and {d % 4 for d in argument(node, 1) or ()} == {2, 3}


def _is_large(node: Node) -> bool:
    """Whether an embedding is worth quantizing. A small one may hold a sensitive position bias."""
    table = tensor_of(node.args[0])
    return table is not None and table.numel() >= 2**16


def _pads_in_range(node: Node) -> bool:
    """Whether a pad adds only zeros or copies of its input, which the input's scale represents."""
    return not argument(node, 2 if packet(node) is aten.constant_pad_nd else 3)


def _feeds_a_layer(node: Node) -> bool:
    """Whether a layer comes after `node`. If none does, quantizing would save next to nothing."""
    pending, seen = [node], {node}
    while pending:
        for user in set(readers(pending.pop())) - seen:
            if packet(user) in LAYERS:
                return True
            seen.add(user)
            pending.append(user)
    return False


def _is_behind_a_convolution(node: Node) -> bool:
    """Whether this norm is the only reader of a convolution's result.

    Any other input is taken for a residual stream, whose outliers one scale cannot hold.
    """
    source = node.all_input_nodes[0]
    while packet(source) in VIEWS and len(readers(source)) == 1:
        source = source.all_input_nodes[0]
    return packet(source) in (*CONVS, *TRANSPOSED) and len(readers(source)) == 1


def _is_a_stream(node: Node) -> bool:
    """Whether a norm reads this sum, which we then take for a residual stream."""
    return any(
        packet(user) in NORMS or (packet(user) in VIEWS and _is_a_stream(user))
        for user in readers(node)
    )


def _is_stored(arg: Any) -> bool:
    """Whether `arg` is a parameter, a buffer or a constant, or a view of one."""
    while isinstance(arg, Node) and packet(arg) in VIEWS:
        arg = arg.args[0]
    return isinstance(arg, Node) and arg.op == "get_attr"


def _scales_a_query(node: Node) -> bool:
    """Whether `node` multiplies attention's query by a number, after a view.

    A multiplication directly after a layer does not count, since it joins that layer's epilogue.
    """
    found = attention.around(node)
    is_query = found is not None and found.query_scaling is node
    return is_query and packet(node.all_input_nodes[0]) in VIEWS


def _gives_scores(node: Node) -> bool:
    """Whether `node` is attention's product of the queries and the keys."""
    found = attention.around(node)
    return found is not None and found.scores is node


def _reads_floats_first(node: Node) -> bool:
    """Whether this product's first operand is attention's scaled query or its probabilities."""
    return bool(attention.ending_in(node)) or _scales_a_query(node.all_input_nodes[0])


def _mixes_by_probabilities(node: Node) -> bool:
    """Whether this product reads a softmax.

    Over many keys, the probabilities shrink below any scale that calibration could choose.
    """
    for source in node.all_input_nodes:
        while packet(source) in (*VIEWS, *CASTS, aten.dropout):
            source = source.all_input_nodes[0]
        if source.target in attention.SOFTMAXES:
            return True
    return False


# An op takes the first row that lists it and whose `where` holds.
Table = list[tuple[tuple[Any, ...], Rule]]

_WEIGHTED = Rule(inputs=(0,), weights=(1,))
_MOVES = Rule(inputs=(0,), output="shared")
_VIEW = replace(_MOVES, when="between")
_UNARY = Rule(inputs=(0,), when="read")

# For cheap ops that are worth quantizing only between int8 ops, and before a layer.
_GLUE = Rule(inputs=(0,), when="between", where=_feeds_a_layer)
_NORM = Unrounded(where=_feeds_a_layer)
_BINARY = Rule(inputs=(0, 1), when="read", where=lambda n: not has_scalar(n))


def _only(rule: Rule, *conditions: Callable[[Node], Any] | None) -> Rule:
    """`rule`, limited to the nodes that also meet all `conditions`."""
    wanted = [each for each in (*conditions, rule.where) if each]
    return replace(rule, where=lambda node: all(each(node) for each in wanted))


# The rules for each `role` that an op family in `qops.ops` can declare, in the order they are
# tried.
_ROLES: dict[str, list[Rule]] = {
    "layer": [_WEIGHTED],
    "transposed layer": [replace(_WEIGHTED, axis=1)],
    "product": [
        Rule(inputs=(1,), output="float", where=_reads_floats_first),
        Rule(inputs=(0, 1), output="float", where=_gives_scores),
        Rule(where=_mixes_by_probabilities),
        replace(_WEIGHTED, axis=-1),
    ],
    "biased product": [Rule(inputs=(1,), weights=(2,), axis=-1)],
    "attention": [Rule(inputs=(0, 1, 2), output="float")],
    # A layer norm's input stays in float: its channels differ too much for one scale, and the norm
    # reads them only once.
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
    """The built-in table: the rules of each op family's role, for the nodes its kernel can run."""

    def runs(family: Family) -> Callable[[Node], bool]:
        return lambda node: family.obstacle(node) is None

    rows = [(f.targets, _only(r, runs(f))) for f in FAMILIES if f.role for r in _ROLES[f.role]]
    return [*rows, (VIEWS, _VIEW)]


_DYNAMIC: Table = [
    ((aten.linear,), replace(_WEIGHTED, output="float")),
    ((aten.lstm.input,), Rule(weights=(2,), output="float")),
]

_EMBEDDINGS: Table = [((aten.embedding,), Rule(weights=(0,), output="float", where=_is_large))]


def _op(key: Any) -> Any:
    op = internals.op_behind(key)
    if not isinstance(op, internals.OpOverload | internals.OpOverloadPacket):
        raise TypeError(f"rules must be keyed by ops, such as torch.ops.aten.conv3d, not {key!r}")
    return op


def _checked(op: Any, rule: Rule | None) -> Rule:
    if not isinstance(rule, Rule | None):
        raise TypeError(f"rules[{op}] must be a Rule or None, not {rule!r}")
    rule = rule or Rule()
    overloads = (
        [op]
        if isinstance(op, internals.OpOverload)
        else [getattr(op, name) for name in op.overloads()]
    )
    count = max(sum(not a.kwarg_only for a in internals.schema_of(o).arguments) for o in overloads)
    if (last := max(rule.inputs + rule.weights, default=-1)) >= count:
        raise ValueError(f"rules[{op}] names position {last}, but the op has {count} arguments")
    return rule


def custom(given: Mapping[Any, Rule | None] | None) -> Table:
    """Validates the user's `rules`, and makes a table that goes before the built-in one."""
    return [((_op(key),), _checked(_op(key), rule)) for key, rule in (given or {}).items()]


def table(dynamic: bool) -> Table:
    return (_DYNAMIC if dynamic else _from_families()) + _EMBEDDINGS
