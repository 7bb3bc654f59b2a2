"""Watches a prepared graph's calibration, and then fits its ranges, gains and weights to it."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from qops.graphs.nodes import argument
from qops.quantizer import gains, names, refit, sensitivity
from qops.quantizer.fold import evaluate, store
from qops.quantizer.nodes import BIAS, DIVIDED, EXACT, FOLDED, GAINS, LIFTED, is_observer, ungained
from qops.quantizer.spreading import Group, find_groups, weight_of


def _require_finite(values: Tensor, observer: Node) -> None:
    # The sum is many times as quick, but can overflow.
    if not (values.sum().isfinite() or values.isfinite().all()):
        source = names.label(observer.all_input_nodes[0])
        raise ValueError(f"calibration gives NaN or inf at {source!r}")


class Tuner:
    """The graphs of other branches share the observers, so these are known by their names.

    Args:
        spreads: Chooses gains and ranges, which only min-max observers allow.
        refits: Fits the rounding of the weights.
    """

    def __init__(self, prepared: GraphModule, spreads: bool, refits: bool) -> None:
        self.module, nodes = prepared, prepared.graph.nodes
        observers = [node for node in nodes if is_observer(node) and node.args]
        self.weights = {n.target: n for n in observers if hasattr(self._get(n), "ch_axis")}
        groups, self.bridges = find_groups(prepared.graph) if spreads else ([], [])
        uses = Counter(map(self._get, observers)).items()
        self.groups = [g for g in groups if Counter(map(self._get, g.observers)).items() <= uses]
        self.channels = {
            n.target: gains.Channels(g.values[n]) for g in self.groups for n in g.observers
        }
        # Of the nodes that share an observer, the first sees the most.
        self.firsts = list({self._get(node): node for node in reversed(observers)}.values())
        self.loose = [
            node
            for node in self.firsts * spreads
            if node.target not in self.channels and node.target not in self.weights
            if node.all_input_nodes[0].op != "placeholder"  # Pixels have a known range and step.
        ]
        self.channels |= {node.target: gains.Channels(None) for node in self.loose}
        self.moments = {
            node.args[1].target: refit.Moments(node, shape)
            for node in nodes
            if refits and weight_of(node) and getattr(self._get(node.args[1]), "ch_axis", None) == 0
            if 0 < (shape := self._get(weight_of(node)).shape)[1:].numel() <= refit.LONGEST_SUM
        }
        self.held: dict[str, Tensor] = {}
        for node in self.weights.values():
            _require_finite(evaluate(prepared, node.args[0]), node)

    def _get(self, node: Any) -> Any:
        return operator.attrgetter(node.target)(self.module)

    def _set(self, node: Any, value: Tensor) -> None:
        """The old tensor may be the float model's too."""
        path, _, name = node.target.rpartition(".")
        is_parameter = isinstance(self._get(node), nn.Parameter)
        value = nn.Parameter(value, False) if is_parameter else value
        setattr(self.module.get_submodule(path), name, value)

    def observe(self, observer: Node, value: Tensor) -> None:
        """Stands in for the observer, which would read each weight again for every batch."""
        if observer.target in self.weights or not value.numel():
            return
        if channels := self.channels.get(observer.target):
            _require_finite(channels.add(value), observer)
        else:
            _require_finite(value, observer)
            self._get(observer)(value)

    def see(self, node: Node, values: dict[Node, Any]) -> None:
        """Is called before any other node runs."""
        for source in node.all_input_nodes[1:2]:
            if is_observer(source) and source.target in self.moments:
                self.moments[source.target].add(values[node.all_input_nodes[0]])

    def _judged(self, group: Group) -> list[Node]:
        return [node for node in group.observers if node in self.firsts]

    def probe(self, module: GraphModule, inputs: list[Any]) -> None:
        trailing = {n.target: g.values[n] for g in self.groups for n in self._judged(g)}
        for name, found in sensitivity.measure(module, inputs, trailing).items():
            self.channels[name].sensitivities.append(found)

    def _fit_ranges(self) -> list[Tensor | None]:
        """Gives each group's gains."""
        judged = [*map(self._judged, self.groups), *([node] for node in self.loose)]
        choices = gains.choose([[self.channels[node.target] for node in each] for each in judged])
        found = [choice.gains() for choice in choices]
        seen = [*(group.observers for group in self.groups), *judged[len(self.groups) :]]
        for nodes, firsts, choice, factors in zip(seen, judged, choices, found, strict=True):
            widenings = {n: w[choice.best] for n, w in zip(firsts, choice.widenings, strict=True)}
            for node in nodes:
                if (ends := self.channels[node.target].ends) is not None:
                    ends = ends if factors is None else ends * factors
                    self._get(node)(ends * widenings.get(node, 1))
        return found[: len(self.groups)]

    def _hold(self, factors: Tensor) -> str:
        self.held[name := f"{GAINS}_{len(self.held)}"] = factors
        self.module.register_buffer(name, factors)
        return name

    def _multiply(self, user: Node, value: Node, name: str) -> None:
        graph = self.module.graph
        op: Any = ungained if (self.held[name] == 1).all() else torch.ops.aten.mul.Tensor
        with graph.inserting_before(user):
            factor = graph.get_attr(name)
            product = graph.call_function(op, (value, factor))
        like = (value.all_input_nodes[0] if is_observer(value) else value).meta
        factor.meta["val"] = like["val"].fake_mode.from_tensor(self.held[name], static_shapes=True)
        product.meta = {key: like[key] for key in ("val", "nn_module_stack") if key in like}
        user.replace_input_with(value, product)

    def _spread(self, group: Group, factors: Tensor | None) -> None:
        """A group that needs no gains has ones, for another state dict's."""
        device = group.observers[0].all_input_nodes[0].meta["val"].device
        ones = torch.ones(group.channels, dtype=torch.float32, device=device)
        name = self._hold(ones if factors is None else factors)
        for node, trailing in group.values.items():
            node.meta[GAINS] = [name, trailing]
        for layer in group.readers:
            layer.meta[DIVIDED], weight = name, weight_of(layer)
            if factors is not None:
                self._set(weight, gains.times_inputs(self._get(weight), 1 / factors))
                if moments := self.moments.get(argument(layer, 1).target):
                    moments.scale(factors)
        for layer in group.writers:
            layer.meta[LIFTED], weight, bias = name, weight_of(layer), argument(layer, 2)
            if factors is not None:
                self._set(weight, gains.times_outputs(self._get(weight), factors))
            if bias is not None and FOLDED in bias.meta:
                self._set(bias, self._get(bias) * self.held[name])
            elif bias is not None:  # Its name must go on standing for the true values.
                layer.meta[BIAS], lifted = bias.target, self._get(bias) * self.held[name]
                layer.replace_input_with(bias, store(self.module, layer, "bias", lifted))

    def _bridge(self, user: Node, value: Node) -> None:
        wanted, carried = (node.meta.get(GAINS) for node in (user, value))
        if either := wanted or carried:
            ratio: Any = self.held[wanted[0]] if wanted else 1
            ratio = ratio / (self.held[carried[0]] if carried else 1)
            self._multiply(user, value, self._hold(ratio.view(-1, *[1] * either[1])))

    def apply(self, keeps_exact: bool) -> dict[str, Tensor]:
        """Gives the gains by name. If `keeps_exact`, each layer notes its unrounded weight."""
        for group, factors in zip(self.groups, self._fit_ranges(), strict=True):
            self._spread(group, factors)
        for name, observer in self.weights.items():
            weight, watcher = evaluate(self.module, observer.args[0]), self._get(observer)
            watcher.to(weight.device)(weight)
            for layer in observer.users if keeps_exact else ():
                layer.meta[EXACT] = weight
            if moments := self.moments.get(name):
                scales = watcher.calculate_qparams()[0]
                self._set(observer.args[0], moments.rounded(weight, scales, watcher.quant_max))
        for user, value in self.bridges:
            self._bridge(user, value)
        self.module.recompile()
        return self.held
