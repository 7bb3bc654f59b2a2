"""Splits a q/dq graph of format 1 or 2 into a float graph and its share of a recipe.

`strip` removes the quantization of the activations, and `finish` that of the weights. The stored
graphs have norms and gains folded into their layers. The gains move to the recipe, and the norms
stay in the float graph as constants.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qops.graphs.mutation import overwritten
from qops.graphs.nodes import argument, packet, readers
from qops.quantizer.conversion.folding import FOLDS_INTO
from qops.quantizer.conversion.fusing import propagate
from qops.quantizer.graph import keys, names, ops
from qops.quantizer.graph.marks import GAINS, MODULES, USES, copy_graph, uses_of
from qops.quantizer.graph.ops import DEQUANTIZE_OPS, QUANTIZE_OPS
from qops.quantizer.graph.weights import evaluate
from qops.quantizer.recipe import Gains, Layer, Rounding, Uses, along, swap_within_groups
from qops.quantizer.tracing.capture import follow_device
from qops.quantizer.tracing.signature import Form

aten = torch.ops.aten

INDICES = "qops_indices"  # A `meta` key, on the last node of a decomposed embedding lookup.
SOURCE = "qops_source"  # A `meta` key: the name that the node had before folding.


def unrounded(value: Tensor, *_: Any) -> Tensor:
    """In stored graphs, the no-op that replaces a disabled quantize or dequantize."""
    return value


def ungained(value: Tensor, gains: Tensor) -> Tensor:
    """In stored graphs, the no-op that replaces a multiplication by gains that are all 1."""
    return value


@dataclass
class Product:
    """One op's use of an int8 weight, with the gains on its result divided out.

    Attributes:
        node: The op.
        weight: Its input that is the dequantized weight.
        source: The stored name of the weight's codes.
        layer: The weight, with any folded norm still in its scales.
    """

    node: Node
    weight: Node
    source: str
    layer: Layer


@dataclass
class Stripped:
    """A graph whose activations have no q, dq or gains. Its weights still come from a dq.

    Attributes:
        constants: The tensors that the graph reads, by their stored names.
        rounded: For each node that read quantized inputs, the rounding of each such input.
        products: The uses of int8 weights.
    """

    graph: Graph
    constants: dict[str, Any]
    rounded: dict[Node, dict[Node, Rounding]] = field(default_factory=dict)
    products: list[Product] = field(default_factory=list)

    def hold(self, before: Node, value: Tensor) -> Node:
        self.constants[name := f"folded_{len(self.constants)}"] = value
        with self.graph.inserting_before(before):
            return self.graph.create_node("get_attr", name)

    def value(self, node: Any) -> Any:
        return evaluate(node, self.constants.__getitem__)


def _is_gains(node: Any) -> bool:
    while isinstance(node, Node) and node.target is aten.reshape.default:
        node = node.args[0]
    return isinstance(node, Node) and node.op == "get_attr" and str(node.target).startswith(GAINS)


def _gains(factors: Tensor | None, known: list[Tensor]) -> Gains | None:
    """`factors` as `Gains`, or None if they are all 1.

    They are a product of ratios and so have float errors. If they are close to one of the stored
    gains in `known`, those exact values are used.
    """
    if factors is None or torch.allclose(factors, torch.ones_like(factors)):
        return None
    flat = factors.flatten()
    alike = (each for each in known if each.shape == flat.shape and torch.allclose(each, flat))
    return Gains(tuple(next(alike, flat).tolist()), factors.ndim - 1)


def _rounding(dequantize: Node, gains: Gains | None) -> Rounding:
    if isinstance(dequantize.args[1], Node):
        by_token = packet(dequantize.all_input_nodes[0]) is QUANTIZE_OPS[2]
        return Rounding(span="token" if by_token else "tensor")
    return Rounding(float(dequantize.args[1]), int(dequantize.args[2]), 8, gains)  # type: ignore[arg-type]


def _restore_embeddings(graph: Graph) -> None:
    """Turns each decomposed embedding lookup back into `embedding` of a dequantized table."""
    for node in [node for node in graph.nodes if INDICES in node.meta]:
        (codes, indices), scales = node.args[0].args[0].args, node.args[1].args[0].args[0]
        with graph.inserting_before(node):
            given = codes, scales, None, 0, -127, 127, torch.int8
            table = graph.call_function(DEQUANTIZE_OPS[1].default, given)
        node.target, node.args = aten.embedding.default, (table, indices)


def _product(
    found: Stripped, node: Node, weight: Node, output_gains: Tensor | None
) -> Product | None:
    """The `Product` for the input `weight` of `node`, or None if that is not an int8 weight."""
    dequantize: Any = weight
    while packet(node) in ops.TRANSPOSED and packet(dequantize) in (aten.reshape, aten.transpose):
        dequantize = dequantize.args[0]
    if packet(dequantize) is not DEQUANTIZE_OPS[1]:
        return None
    (codes, scales), axis = found.value(dequantize.args[:2]), dequantize.args[3]
    groups = argument(node, 6) if packet(node) in ops.TRANSPOSED else 1
    if groups > 1 and axis == 1:  # In this layout all groups share one set of scales.
        codes, scales, axis = swap_within_groups(codes, groups), scales.repeat(groups), 0
    x = node.args[packet(node) is aten.addmm]
    own = found.rounded.get(node, {}).get(x) if packet(node) in ops.LAYERS else None  # type: ignore[arg-type]
    scales = scales if output_gains is None else scales / output_gains.flatten()
    layer = Layer(codes, scales.float(), axis, groups, 7 if dequantize.args[5] < 64 else 8, own)
    source = dequantize.args[0]
    return Product(
        node,
        weight,
        str(source.target if source.op == "get_attr" else source),
        layer.with_codes(codes),
    )


def strip(graph: Graph, held: Mapping[str, Any]) -> Stripped:
    """Copies `graph` without its activations' q, dq and gains, and records what they were."""
    found = Stripped(
        graph := copy_graph(graph, (MODULES, USES, GAINS, INDICES, SOURCE)), dict(held)
    )
    _restore_embeddings(graph)
    known = [t for name, t in held.items() if name.startswith(GAINS) and t.ndim == 1]
    # The gains that each node's value has been multiplied by.
    carried: dict[Node, Tensor | None] = {}
    # For each q, dq or multiplication by gains: the float value that it comes from, and how that
    # has been rounded.
    origins: dict[Node, tuple[Node, Rounding | None]] = {}
    for node in list(graph.nodes):
        source: Any = node.args[0] if node.args else None
        is_step = node.target in (aten.mul.Tensor, aten.div.Tensor, ungained) and _is_gains(
            node.args[1]
        )
        is_dequantize = packet(node) in (DEQUANTIZE_OPS[0], DEQUANTIZE_OPS[2])
        if (
            is_step
            or is_dequantize
            or packet(node) in (QUANTIZE_OPS[0], QUANTIZE_OPS[2], unrounded)
        ):
            factors, (value, rounding) = carried.get(source), origins.get(source, (source, None))
            if is_step and node.target is not ungained:
                step = found.value(node.args[1])
                factors = node.target(torch.ones_like(step) if factors is None else factors, step)
            if is_dequantize:
                rounding = _rounding(node, _gains(factors, known))
                if source.op == "get_attr":  # A constant that is stored as codes.
                    value = found.hold(
                        node, found.value(node) / (1 if factors is None else factors)
                    )
            carried[node], origins[node] = factors, (value, rounding)
            continue
        for each in [each for each in node.all_input_nodes if each in origins]:
            value, rounding = origins[each]
            if rounding and node in readers(each):
                found.rounded.setdefault(node, {})[value] = rounding
            node.replace_input_with(each, value)
        name, trailing = node.meta.pop(GAINS, (None, 0))
        output_gains = carried[node] = held[name].view(-1, *[1] * trailing) if name else None
        products = [_product(found, node, each, output_gains) for each in node.all_input_nodes]
        found.products += filter(None, products)
        if any(products) and output_gains is not None and (bias := argument(node, 2)) is not None:
            node.update_arg(2, found.hold(node, found.value(bias) / output_gains.flatten()))
    return found


def factors_between(folded: Layer, plain: Layer) -> Tensor:
    """The least-squares factor for each output channel that turns `plain` into `folded`."""

    def rows(layer: Layer) -> Tensor:
        values = replace(layer, groups=1).values().double()
        return values.movedim(layer.axis, 0).flatten(1)

    a, b = rows(folded), rows(plain)
    return ((a * b).sum(1) / b.square().sum(1)).nan_to_num(0, 0, 0).float()


def divided(layer: Layer, factors: Tensor) -> Layer:
    """`layer` with each output channel divided by its factor. A zero factor is ignored."""
    factors = factors.where(factors != 0, 1)
    signs = along(layer.axis, factors.sign(), layer.codes.ndim)
    return replace(layer, scales=layer.scales / factors.abs()).with_codes(layer.codes * signs)


def _unfold(found: Stripped, product: Product, layer: Layer) -> None:
    """Lets the op use the weight `layer` in place of its stored one, with the same result.

    The per-channel factor between the two, and then the bias, become a multiply and an add after
    the op. `conversion.folding` folds them in again.
    """
    node, stored = product.node, product.layer
    signs = (stored.codes.long() * layer.codes).movedim(layer.axis, 0).flatten(1).sum(1).sign()
    factors = signs * stored.scales / layer.scales
    if packet(node) not in FOLDS_INTO or (
        torch.allclose(factors[signs != 0], torch.ones(())) and _is_same(stored, layer)
    ):
        return
    shape, users, end = [-1] + [1] * (layer.codes.ndim - 2), list(node.users), node
    steps = [(aten.mul.Tensor, factors)]
    if (bias := argument(node, 2)) is not None:
        steps.append((aten.add.Tensor, found.value(bias)))
        node.update_arg(2, None)
    for op, values in steps:
        held = found.hold(node, values.view(shape))
        with found.graph.inserting_after(end):
            end = found.graph.call_function(op, (end, held))
        end.meta = {MODULES: node.meta[MODULES]} if MODULES in node.meta else {}
    for user in users:
        user.replace_input_with(node, end)
        if node in (rounded := found.rounded.get(user, {})):
            rounded[end] = rounded.pop(node)


def _is_same(a: Layer, b: Layer) -> bool:
    return torch.equal(a.codes, b.codes)


def _has_codes_of(stored: Layer, layer: Layer) -> bool:
    """Whether the gains match, and each channel of `stored` has the codes of `layer`.

    A channel may also be negated or all zero, as a folded norm can leave it.
    """
    a, b = (each.codes.movedim(layer.axis, 0).flatten(1) for each in (stored, layer))
    alike = (a == b).all(1) | (a == -b).all(1) | (a == 0).all(1)
    return stored.gains == layer.gains and bool(alike.all())


def finish(
    found: Stripped,
    name_of: Callable[[Product], str | None],
    layers: dict[str, Layer],
    uses: Uses,
    form: Form,
    stack: names.Stack,
) -> tuple[Graph, dict[str, Any]]:
    """Returns the float graph and its constants, and adds the graph's roundings to `uses`.

    Args:
        name_of: Returns the name in `layers` of the weight that a product was made from, or None.
        layers: The model's own quantized weights. Any others are added as `rounded_<n>`.
    """
    graph, weights = found.graph, dict[Node, dict[Node, str]]()
    for product in found.products:
        name = own = name_of(product)
        if own is None or not _has_codes_of(product.layer, layers[own]):
            layer = (
                product.layer
                if own is None
                else divided(product.layer, factors_between(product.layer, layers[own]))
            )
            same = (
                n
                for n, each in layers.items()
                if _is_same_layer(each, layer) and n.startswith("rounded_")
            )
            layers.setdefault(name := next(same, f"rounded_{len(layers)}"), layer)
        assert name is not None
        _unfold(found, product, layers[name])
        with graph.inserting_before(product.node):
            weight = graph.create_node("get_attr", own or name)
        product.node.replace_input_with(product.weight, weight)
        weights.setdefault(product.node, {})[weight] = name
    graph.eliminate_dead_code()

    def fetch(name: str) -> Any:
        return layers[name].values() if name in layers else found.constants[name]

    device = next(
        (t.device for t in found.constants.values() if torch.is_tensor(t)), torch.device("cpu")
    )
    propagate(graph, fetch, form, device)
    given = {node: dict(node.meta) for node in graph.nodes}
    names.unnest(graph, stack)
    keys.annotate(graph, overwritten(graph), fetch)
    for node in graph.nodes:
        node.meta |= given[node]
        own_uses: dict[Node, Any] = found.rounded.get(node, {}) | weights.get(node, {})
        uses |= {name: own_uses[each] for each, name in uses_of(node).items() if each in own_uses}
    follow_device(graph, device)
    read = {node.target for node in graph.find_nodes(op="get_attr")} - layers.keys()
    return copy_graph(graph), {name: found.constants[name] for name in read}


def _is_same_layer(a: Layer, b: Layer) -> bool:
    return (
        a.shape == b.shape
        and _is_same(a, b)
        and torch.equal(a.scales, b.scales)
        and a.input == b.input
    )
