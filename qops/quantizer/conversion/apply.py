"""Turns a traced float graph into a q/dq graph, by inserting the quantization of a recipe.

Quantizing, trial runs and loading all build their graphs with `apply`. Norms and gains
(per-channel equalization factors) are folded into the layers' scales and biases on the way.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from qops.graphs.mutation import written
from qops.graphs.nodes import argument, operands, packet, readers
from qops.ops.lstm import LSTM
from qops.quantizer.conversion import gains, spelling, wide
from qops.quantizer.conversion.folding import Affine, fold
from qops.quantizer.graph import ops
from qops.quantizer.graph.marks import (
    CHANGING,
    GAINS,
    MODULES,
    ROUNDS,
    SHAPE,
    STANDS_FOR,
    add_mark,
    copy_graph,
    stored_shape,
    uses_of,
)
from qops.quantizer.graph.weights import constants, evaluate, input_of, stored_weight
from qops.quantizer.recipe import Gains, Layer, Rounding, Uses, along, swap_within_groups
from qops.quantizer.tracing.trace import Trace

aten = torch.ops.aten

_TAKE_WEIGHTS = (*ops.LAYERS, aten.embedding, aten.lstm)


class _Writer:
    """Edits a copy of a trace's graph. `apply` describes the arguments."""

    def __init__(
        self,
        trace: Trace,
        layers: Mapping[str, Layer],
        held: Mapping[str, Tensor],
        derived: dict[str, Any],
        device: torch.device,
    ) -> None:
        self.graph, self.trace = copy_graph(trace.graph), trace
        self.given = set(self.graph.find_nodes(op="get_attr"))
        self.layers, self.held, self.derived, self.device = layers, held, derived, device

    def start(self) -> None:
        """Adds a dummy node after the inputs, before which weights are put. `finish` erases it."""
        with self.graph.inserting_before(
            next(n for n in self.graph.nodes if n.op != "placeholder")
        ):
            self.first = self.graph.create_node("get_attr", "start")

    def fetch(self, name: str) -> Any:
        """The value of a `get_attr` of the float graph. A quantized weight comes dequantized."""
        if name in self.trace.constants:
            return self.trace.constant(name, self.device)
        if name not in self.held:
            return self.layers[name].values()
        return self.held[name].float() if self.held[name].is_floating_point() else self.held[name]

    def call(self, before: Node, like: Node, op: Any, *args: Any) -> Node:
        """Inserts a call of `op`, and attributes it to the same module as the node `like`."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, args)
        node.meta = {MODULES: like.meta[MODULES]} if MODULES in like.meta else {}
        return node

    def attribute(self, name: str) -> Node:
        with self.graph.inserting_before(self.first):
            return self.graph.create_node("get_attr", name)

    def derive(self, stem: str, value: Any) -> str:
        """Adds a computed tensor to `derived` and returns its name. Equal ones share a name."""
        stem = stem if stem.startswith("qops_") else f"qops_{stem}"
        for count in range(len(self.derived) + 1):
            other = self.derived.setdefault(name := f"{stem}_{count}", value)
            if other is value or _is_equal(other, value):
                break
        return name

    def hold(self, stem: str, value: Any) -> Node:
        """A `get_attr` node for a computed tensor."""
        return self.attribute(self.derive(stem, value))

    def stored(self, name: str, value: Tensor, stem: str) -> Node:
        """A node that reads `value`: as the model's tensor `name` if it is that, or as derived."""
        return self.attribute(name) if self.held.get(name) is value else self.hold(stem, value)

    def convert(self, user: Node, value: Node, old: Gains | None, new: Gains | None) -> None:
        """Makes `user` read `value × new / old`, which swaps the gains `old` for `new`."""
        ratio: Any = new.tensor(self.device) if new else 1
        ratio = ratio / old.tensor(self.device) if old else ratio
        product = self.call(user, value, aten.mul.Tensor, value, self.hold(GAINS, ratio))
        product.meta |= {SHAPE: stored_shape(value)} | ({GAINS: new} if new else {})
        user.replace_input_with(value, product)

    def operands(self, node: Node, name: str, factors: Tensor | None) -> tuple[Node, Node, Node]:
        """Nodes for a weight's codes, scales and zero points, with `factors` in the scales."""
        layer = self.layers[name]
        codes, scales = layer.codes, layer.scales
        exact = scales if factors is None else scales * factors
        # Other runtimes reject negative or tiny scales, so the codes absorb the sign and whatever
        # the clamp changes.
        if not exact.is_meta and bool((exact < spelling.EPSILON).any()):
            scales = exact.abs().clamp_min(spelling.EPSILON)
            steps = (codes * along(layer.axis, exact / scales, codes.ndim)).round()
            codes = layer.with_codes(steps).codes
        elif factors is not None:
            scales = exact
        # ExecuTorch's dequantize kernel aborts on zero points that are narrower than int32.
        zeros = self.held.get(f"{name}_zeros", torch.zeros_like(scales, dtype=torch.int32))
        found = {"codes": codes, "scales": scales, "zeros": zeros}.items()
        a, b, c = (self.stored(f"{name}_{role}", t, f"{node.name}_{role}") for role, t in found)
        return a, b, c

    def int8_weight(self, node: Node, weight: Node, name: str, factors: Tensor | None) -> None:
        """Replaces the input `weight` of `node` by a dequantize of the layer `name`."""
        layer, source = self.layers[name], stored_weight(weight)
        stored, axis = self.operands(node, name, factors), layer.axis
        # `source[1]` says that the op reads the stored weight through a transpose.
        if source[1]:
            codes = {**self.held, **self.derived}[str(stored[0].target)]
            stored, axis = (self.hold(f"{node.name}_codes", codes.T), *stored[1:]), 1 - axis
        # The dequantize goes at the top of the graph, so that it does not split the run of nodes
        # that will be fused.
        call = partial(self.call, self.first, node)
        values = spelling.weight(call, stored, axis, layer.largest, layer.groups, layer.shape)
        node.replace_input_with(weight, values)

    def float_weight(self, node: Node, factors: Tensor) -> None:
        """Folds per-output `factors` into the weight of a layer that stays in float."""
        weight = evaluate(node.args[1], self.fetch)
        if packet(node) in ops.TRANSPOSED:
            by_output = swap_within_groups(weight, groups := argument(node, 6))
            weight = swap_within_groups(by_output * along(0, factors, weight.ndim), groups)
        else:
            weight = weight * along(0, factors, weight.ndim)
        node.update_arg(1, self.hold(f"{node.name}_weight", weight.contiguous()))

    def write_layer(self, node: Node, weights: dict[Node, str], affine: Affine | None) -> None:
        """Gives a layer its final weight and bias, with `affine` and its output gains folded in.

        Args:
            weights: The layer name of each int8 weight of `node`. Empty if it stays in float.
        """
        factors: Any = None
        if affine or GAINS in node.meta:
            bias = evaluate(argument(node, 2), self.fetch)
            if affine:
                factors = affine.scale
                bias = affine.shift if bias is None else bias * affine.scale + affine.shift
            if GAINS in node.meta:
                output_gains = node.meta[GAINS].tensor(self.device).flatten()
                factors = output_gains if factors is None else factors * output_gains
                bias = None if bias is None else bias * output_gains
            if bias is not None:
                held = self.hold(f"{node.name}_bias", bias.contiguous())
                node.args = (*node.args[:2], held, *node.args[3:])
        if not weights:
            self.float_weight(node, factors)
        elif packet(node) is aten.embedding:
            codes, scales, _ = self.operands(node, next(iter(weights.values())), None)
            rows = spelling.rows(partial(self.call, node, node), codes, scales, node.args[1])
            node.replace_all_uses_with(rows)
            self.graph.erase_node(node)
        # A later tracer would unroll `aten.lstm` over time, but leaves qops's LSTM op whole.
        elif _is_int8_lstm(node, weights):
            given: Any = node.args
            x, state, parameters, *_, bidirectional, batch_first = given
            stored = [self.operands(node, weights[n], None) for n in parameters if n in weights]
            lists = (list(each) for each in zip(*stored, strict=True))
            biases = [each for each in parameters if each not in weights]
            node.target, node.args = LSTM, (x, *state, *lists, biases, bidirectional, batch_first)
        else:
            for weight, name in weights.items():
                self.int8_weight(node, weight, name, factors)

    def write_rounding(self, mark: Node, rounding: Rounding) -> None:
        """Replaces `mark` by one quantize, and a dequantize for each of its readers."""
        source = mark.all_input_nodes[0]
        dequantize = spelling.quantize(partial(self.call, mark, source), source, rounding)
        codes = dequantize[1]
        codes.meta |= {key: mark.meta[key] for key in (ROUNDS, SHAPE, GAINS) if key in mark.meta}
        for user in readers(mark):  # ExecuTorch's delegates need one dequantize per reader.
            values = self.call(user, source, *dequantize)
            values.meta[SHAPE] = stored_shape(mark)
            user.replace_input_with(mark, values)
        # The remaining users only ask for sizes, which the codes have too.
        mark.replace_all_uses_with(codes)
        self.graph.erase_node(mark)

    def finish(self) -> None:
        """Erases unused constants, and moves those that the module lacks into `derived`."""
        fixed = constants(self.graph)
        for node in reversed(list(self.graph.nodes)):
            if node in fixed and not node.users:
                self.graph.erase_node(node)
        for node in self.graph.find_nodes(op="get_attr"):
            if node in self.given and (value := self.fetch(node.target)) is not self.held.get(
                node.target
            ):
                is_named = node.target.startswith(
                    "qops_"
                )  # As in a graph that the user has edited.
                node.target = node.target if is_named else self.derive(node.name, value)
                self.derived.setdefault(node.target, value)


def _is_equal(a: Any, b: Any) -> bool:
    if isinstance(a, GraphModule) or isinstance(b, GraphModule) or a.is_meta or b.is_meta:
        return False
    return (a.dtype, a.shape, a.stride()) == (b.dtype, b.shape, b.stride()) and torch.equal(a, b)


def _is_int8_lstm(node: Node, weights: Mapping[Node, str]) -> bool:
    """Whether `node` is an LSTM without dropout, all of whose weight matrices are int8."""
    if node.target is not aten.lstm.input or (node.args[5] and node.args[6]):  # Dropout is active.
        return False
    return all(each in weights for each in operands(node, (2,)) if len(stored_shape(each)) > 1)


def _weights_of(
    node: Node, uses: Uses, layers: Mapping[str, Layer], held: Mapping[str, Tensor]
) -> dict[Node, str]:
    """Maps each input of `node` that is an int8 weight to its name in `layers`."""
    found, named = {}, uses_of(node)
    for source in node.all_input_nodes:
        stored, is_flipped = stored_weight(source)
        name = uses.get(named.get(source, ""))
        if not isinstance(name, str) and packet(node) in _TAKE_WEIGHTS and stored.op == "get_attr":
            name = None if stored.target in held else str(stored.target)
        if not (isinstance(name, str) and name in layers):
            continue
        fits = list(layers[name].shape) == stored_shape(stored)
        if fits and _has_scales_on_outputs(node, source, layers[name], is_flipped):
            found[source] = name
    return found


def _has_scales_on_outputs(node: Node, weight: Node, layer: Layer, is_flipped: bool) -> bool:
    """Whether the scales and gains of `layer` lie on the axes that `node` needs them on.

    They may not, if the weight was quantized for a different op on another branch of the model.
    """
    op, axis = packet(node), 1 - layer.axis if is_flipped else layer.axis
    if layer.gains and (is_flipped or layer.gains.trailing != ops.TRAILING.get(op)):
        return False
    if op in ops.TRANSPOSED:
        return layer.groups == argument(node, 6) and axis == (layer.groups == 1)
    if op in (*ops.TRAILING, aten.embedding, aten.lstm):
        is_weight = op is aten.lstm or weight is node.args[op is not aten.embedding]
        return is_weight and (axis, layer.groups) == (0, 1)
    return layer.groups == 1


def _roundings_of(node: Node, uses: Uses) -> dict[int, tuple[str, Rounding]]:
    """The use name and the rounding of each input of `node` that the recipe quantizes.

    Inputs are keyed by their position among the tensor inputs, since folding replaces the nodes.
    """
    # An in-place op, or a view of memory that is written, needs the tensor and not a copy.
    if CHANGING in node.meta and (written(node) or packet(node) in (*ops.VIEWS, aten.alias)):
        return {}
    return {
        position: (name, rounding)
        for position, (source, name) in enumerate(uses_of(node).items())
        if isinstance(rounding := uses.get(name), Rounding)
        and (rounding.gains is None or gains.fits(source, rounding.gains))
    }


def apply(
    trace: Trace,
    uses: Uses,
    layers: Mapping[str, Layer],
    held: Mapping[str, Tensor],
    derived: dict[str, Any],
    device: torch.device,
) -> Graph:
    """Returns the q/dq graph of `trace`.

    If `uses` does not say how a layer's input is quantized, the layer's own `Layer.input` applies.

    Args:
        uses: The recipe's decision for each use of a value in the traced module.
        layers: The quantized weights, by their names in the traced module.
        held: The module's parameters and buffers, which the graph reads where it can.
        derived: Receives the other tensors that the graph reads, such as biases with a norm folded
            in.
    """
    writer = _Writer(trace, layers, held, derived, device)
    graph = writer.graph
    rounded = {node: _roundings_of(node, uses) for node in graph.nodes}
    fixed = constants(graph)
    weights = {n: found for n in graph.nodes if (found := _weights_of(n, uses, layers, held))}
    weights = {node: found for node, found in weights.items() if node not in fixed}
    affines = fold(graph, writer.fetch, lambda node: bool(rounded[node]), device)

    # Readers that quantize a value in the same way share one mark, and so one quantize.
    users = defaultdict[tuple[Node, Rounding], dict[Node, str]](dict)
    for node in graph.nodes:
        inputs = list(uses_of(node))
        wanted = {inputs[position]: use for position, use in rounded[node].items()}
        if node in weights and packet(node) in ops.LAYERS and (x := input_of(node)) not in wanted:
            own = layers[next(iter(weights[node].values()))].input
            wanted |= {x: ("", own)} if own and x not in weights[node] else {}
        for source, (name, rounding) in wanted.items():
            users[source, rounding][node] = name
    marks = {}
    for (source, rounding), names_of_uses in users.items():
        marks[mark := add_mark(source, names_of_uses)] = rounding
        mark.meta[ROUNDS] = [name for name in names_of_uses.values() if name]

    needs = {mark: rounding.gains for mark, rounding in marks.items()}
    for node, found in weights.items():
        if packet(node) in ops.TRAILING:
            needs[node] = layers[found[node.args[1]]].gains
    writer.start()
    producers = {n for n in needs if n in weights and fixed.issuperset(operands(n, (2,)))}
    gains.place(graph, needs, producers, writer.convert)
    for node in list(graph.nodes):
        if node in affines:
            node.meta[STANDS_FOR] = affines[node].steps[-1]
        if node in weights or node in affines:
            writer.write_layer(node, weights.get(node, {}), affines.get(node))
    for mark, rounding in marks.items():
        parts = wide.split(mark, weights) if rounding.bits > 8 else [mark]
        for each, byte in zip(parts, rounding.bytes, strict=True):
            writer.write_rounding(each, byte)
    writer.finish()
    return graph
