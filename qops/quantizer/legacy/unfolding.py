"""Undoes batch norm folding: finds float tensors that fold into a state dict of format 1 or 2.

Such a state dict holds only the folded weights and biases. The model's own code still runs its
batch norms, so those are set to whatever values give the stored result.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from qops.graphs.nodes import argument, packet
from qops.quantizer.conversion.folding import FOLDS_INTO
from qops.quantizer.copies import home_of, tensors
from qops.quantizer.graph import ops
from qops.quantizer.graph.marks import copy_graph
from qops.quantizer.graph.weights import constants, evaluate
from qops.quantizer.legacy.graphs import SOURCE, Product, Stripped, divided, factors_between
from qops.quantizer.legacy.planner.fold import ABSORBED
from qops.quantizer.recipe import Layer

aten = torch.ops.aten


@dataclass
class Sources:
    """The float graph as it was before folding. A node's `meta[SOURCE]` is its name in here.

    Attributes:
        nodes: The graph's nodes, by name.
        fixed: The nodes that depend only on weights.
        absorbed: For each layer, the name and `(scale, shift)` of each node that was folded into
            it.
    """

    nodes: dict[str, Node]
    fixed: set[Node]
    absorbed: dict[str, list[Any]]


def note_sources(exported: GraphModule) -> Sources:
    """Snapshots the graph before folding, and tags its nodes so that folding fills `absorbed`."""
    graph = copy_graph(exported.graph, ())
    sources = Sources({node.name: node for node in graph.nodes}, constants(graph), {})
    for node in exported.graph.nodes:
        node.meta[SOURCE] = node.name
        node.meta[ABSORBED] = sources.absorbed[node.name] = []
    return sources


def _flat(node: Node) -> list[Any]:
    found: list[Any] = []
    torch.fx.node.map_aggregate(node.args, found.append)
    return found


class Unfolding:
    """Overwrites the tensors of the float `model`, so that they agree with the `stored` ones.

    Attributes:
        given: The names of the model's tensors that the state dict holds in float.
        known: The names of the model's tensors that agree with the state dict so far.
        weights: The names of the model's tensors that int8 weights are made from.
        lost: Describes a stored operand that the model's tensors cannot reproduce, if there is one.
        loose: The stored tensors that the model holds as plain attributes.
    """

    def __init__(self, model: nn.Module, sources: Sources, stored: dict[str, Any]) -> None:
        self.model, self.sources, self.held = model, sources, tensors(model)
        floats = {id(self.held[name]) for name in stored if name in self.held}
        self.given = {name for name, value in self.held.items() if id(value) in floats}
        self.known = {name for name in stored if name in self.held}
        self.lost: str | None = None
        self.weights: set[str] = set()
        for name in self.known:
            self.held[name].copy_(stored[name])
        self.loose = {
            n: t for n, t in stored.items() if n not in self.held and self._fetch(n) is not None
        }

    def _fetch(self, name: str) -> Any:
        try:
            return attrgetter(name)(self.model)
        except AttributeError:
            return None

    def _leaves(self, node: Node) -> set[str]:
        """The names of the model's tensors that `node` is computed from."""
        own = {str(node.target)} if node.op == "get_attr" else set()
        return own.union(*map(self._leaves, node.all_input_nodes)) & self.held.keys()

    def _write(self, node: Node, values: Tensor) -> bool:
        """Writes `values` to the constant `node`, if that is a model's tensor or a view of one.

        Returns whether `node` now agrees with the state dict. A node that cannot be written does if
        all the tensors that it is computed from do.
        """
        views = node
        while packet(views) in (*ops.VIEWS, *ops.CASTS, aten.detach, aten.numpy_T):
            views = views.all_input_nodes[0]
        if views.op == "get_attr" and views.target in self.held:
            place = evaluate(node, self._fetch)
            if place.untyped_storage() is self.held[str(views.target)].untyped_storage():
                place[...] = values  # Unlike `copy_`, this takes a view that repeats its elements.
                self.known.add(str(views.target))
                return True
        return not self._leaves(node) - self.known

    def _reset(self, norm: Node) -> None:
        """Sets a batch norm's tensors so that it is the identity."""
        for arg, value in zip(norm.args[1:5], (1, 0, 0, 1 - argument(norm, 7)), strict=True):
            if isinstance(arg, Node):
                self._write(arg, torch.tensor(value))

    def _following(self, source: Node) -> tuple[Node | None, Any, Any]:
        """What was folded into the layer `source`, as `(norm, scale, shift)`.

        If that was a single batch norm, it is returned with a scale of 1 and a shift of 0.
        Otherwise `norm` is None, and the scale and shift combine the steps that are not batch
        norms. Every batch norm is reset to the identity.
        """
        scale, shift, steps = 1, 0, self.sources.absorbed[source.name]
        for name, (factor, offset) in steps:
            if packet(step := self.sources.nodes[name]) is aten.batch_norm:
                self._reset(step)
                if len(steps) == 1:
                    return step, 1, 0
            else:
                scale, shift = scale * factor, shift * factor + offset
                self.known |= set().union(
                    *(self._leaves(n) for n in step.all_input_nodes if n in self.sources.fixed)
                )
        return None, scale, shift

    def _set_bias(self, source: Node, values: Tensor) -> None:
        """Writes a layer's bias, and adds one if need be. A failure is recorded in `lost`."""
        weight, bias = argument(source, 1), argument(source, 2)
        if bias is None and weight.target in self.held:
            home, _ = home_of(self.model, weight.target)
            if getattr(home, "bias", 0) is None:
                home.bias = nn.Parameter(values.to(self.held[weight.target]), False)
                return
        if not (self._write(bias, values) if bias is not None else not values.any()):
            self.lost = f"bias of {source.name}"

    def _solve_layer(
        self, found: Stripped, node: Node, ratio: Any, follows: tuple[Any, ...]
    ) -> None:
        """Sets a layer's bias, or the batch norm after it, so that they give the stored bias.

        Args:
            ratio: The factor that the norm must apply to each of the layer's outputs.
            follows: The result of `_following` for this layer.
        """
        source, (norm, scale, shift) = self.sources.nodes[node.meta[SOURCE]], follows
        if (stored := found.value(argument(node, 2))) is None:
            return
        if norm is None:
            return self._set_bias(source, ((stored - shift) / scale).nan_to_num(0, 0, 0))
        own = evaluate(argument(source, 2), self._fetch)
        self.known |= self._leaves(source.args[2]) if own is not None else set()  # type: ignore[arg-type]
        rest = stored - (0 if own is None else ratio * own)
        if norm.args[1] is None or norm.args[2] is None:
            self._write(norm.args[3], -rest)
        else:
            self._write(norm.args[1], ratio * torch.ones_like(rest))
            self._write(norm.args[2], rest)

    def solve(self, found: Stripped) -> tuple[dict[str, Layer], Callable[[Product], str | None]]:
        """Writes the model's tensors.

        Returns the quantized weights by the names of the model's own, and a function that gives a
        product's name among those.
        """
        ops_with_weights = [
            n for n in found.graph.nodes if packet(n) in FOLDS_INTO and SOURCE in n.meta
        ]
        follows = {n: self._following(self.sources.nodes[n.meta[SOURCE]]) for n in ops_with_weights}
        by_weight, named = defaultdict[Any, list[Product]](list), dict[int, str]()
        for product in found.products:
            source = self.sources.nodes[product.node.meta[SOURCE]]
            by_weight[_flat(source)[_flat(product.node).index(product.weight)]].append(product)
        layers, ratios = dict[str, Layer](), dict[Node, Any]()
        for weight, products in by_weight.items():
            plain = [
                divided(p.layer, torch.ones_like(p.layer.scales) * follows.get(p.node, (0, 1))[1])
                for p in products
            ]
            # A zero factor in a folded norm wipes out a channel, so take the use of this weight
            # that has the most nonzero codes.
            layer = max(plain, key=lambda each: int(each.codes.count_nonzero()))
            if weight.target in self.given:  # Another op read it in float.
                continue
            self._write(weight, layer.values())
            self.weights |= self._leaves(weight)
            if len(products) > 1:
                ratios |= {
                    p.node: factors_between(each, layer)
                    for p, each in zip(products, plain, strict=True)
                }
            if weight.op == "get_attr" and weight.target in self.held:
                tied = [name for name, t in self.held.items() if t is self.held[weight.target]]
                layer = next((layers[name] for name in tied if name in layers), layer)
                layers |= dict.fromkeys(tied, layer)
                named |= dict.fromkeys(map(id, products), weight.target)
        int8 = {product.node for product in found.products}
        for node, following in follows.items():
            source = self.sources.nodes[node.meta[SOURCE]]
            if not self.sources.fixed.issuperset(filter(None, source.args[1:3])):
                continue
            if node not in int8:  # It stayed in float, with whatever was folded into it.
                values = found.value(node.args[1])
                scale = following[1] if torch.is_tensor(following[1]) else torch.ones(1)
                axis = int(packet(node) in ops.TRANSPOSED)
                if not self._write(
                    argument(source, 1), values / scale.view(-1, *[1] * (values.ndim - 1 - axis))
                ):
                    self.lost = f"weight of {source.name}"
            self._solve_layer(found, node, ratios.get(node, 1), following)
        self._solve_constants(found)
        return layers, lambda product: named.get(id(product))

    def _solve_constants(self, found: Stripped) -> None:
        """Restores the constants that were quantized like activations, and stored as codes."""
        for node, rounded in found.rounded.items():
            source = self.sources.nodes.get(node.meta.get(SOURCE, ""))
            for value in (each for each in rounded if each.op == "get_attr" and source):
                original = _flat(source)[_flat(node).index(value)]  # type: ignore[arg-type]
                if not self._write(original, found.value(value)):
                    self.lost = f"input of {node.name}"

    def is_incomplete(self, before: nn.Module) -> bool:
        """Whether the model's own code would run with tensors that do not match the state dict.

        Tensors that could not be recovered keep their values from `before`. Those are trusted only
        if the recovered weights are close to its weights too.
        """
        old, known = tensors(before), {id(self.held[name]) for name in self.known}
        floats = [name for name, value in self.held.items() if value.is_floating_point()]
        if all(id(self.held[name]) in known for name in floats) and not self.lost:
            return False
        weights = [(self.held[name], old[name]) for name in self.weights & self.known]
        return not weights or any((a - b).abs().max() > b.abs().max() / 30 for a, b in weights)
