"""Watches the marked graphs of one module, and then fits its ranges, gains and weights."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import packet
from qops.quantizer.calibration import gptq, ranges, sensitivity
from qops.quantizer.calibration.equalization import find_groups
from qops.quantizer.calibration.marking import MarkedGraph, Run, Weight
from qops.quantizer.graph import names, ops
from qops.quantizer.graph.marks import ROUNDS, is_mark, stored_shape
from qops.quantizer.graph.weights import evaluate, input_of, reading_inputs
from qops.quantizer.options import Options
from qops.quantizer.process import quiet
from qops.quantizer.recipe import Candidate, Gains, Layer, Rounding, Uses, along, joined

# Reading or writing one float takes about as long as this many multiply-adds.
_WORK_OF_A_VALUE = 50


def _require_finite(values: Tensor, node: Node) -> None:
    # Test the sum first, which is much faster. It can overflow, so a failure is checked in full.
    if not (values.sum().isfinite() or values.isfinite().all()):
        raise ValueError(f"calibration gives NaN or inf at {names.label(node)!r}")


def _is_an_input(mark: Node) -> bool:
    return mark.all_input_nodes[0].op == "placeholder"


@dataclass(eq=False)
class Observer:
    """Collects the range of the value at one mark.

    Attributes:
        leader: The earlier observer whose scale this one shares, as across a view, or None.
        channels: The statistics so far. They are per channel only if the value may get gains.
        histogram: torchao's `HistogramObserver`, with `observer="histogram"`.
        widening: The factor by which the observed range is stretched, as a safety margin.
    """

    mark: Node
    leader: "Observer | None" = None
    channels: ranges.Channels = field(default_factory=lambda: ranges.Channels(None))
    histogram: Any = None
    gains: Gains | None = None
    widening: float = 1.0

    @property
    def first(self) -> "Observer":
        return self.leader or self

    def fits(self, shape: Any) -> bool:
        """Whether a value of this `shape`, as from another trace, has this observer's channels."""
        at = self.channels.trailing
        return at is None or (
            len(shape) > at and shape[-1 - at] == stored_shape(self.mark)[-1 - at]
        )

    def add(self, value: Tensor) -> None:
        if value.numel() and self.fits(value.shape):
            _require_finite(self.channels.add(value), self.mark.all_input_nodes[0])
            if self.first.histogram is not None:
                self.first.histogram(value)

    def ends(self) -> list[float]:
        """The lowest and the highest value after gains and widening, or [] if none was seen."""
        if (ends := self.channels.ends) is None:
            return []
        ends = ends * self.gains.tensor(ends.device).flatten() if self.gains else ends
        return [float(end) for end in (ends * self.widening).aminmax()]


@dataclass(eq=False)
class Reader:
    """Statistics of one layer's input alone, from which a repair fits a range for that layer.

    Attributes:
        layers: The layer's nodes. There are several if its weight is used more than once.
        terms: The multiply-adds per output value.
        products: The layer's multiply-adds over all observed calls.
        values: How many values it has read and written in those calls.
    """

    layers: list[Node]
    observer: Observer
    terms: int
    products: int = 0
    values: int = 0

    @property
    def name(self) -> str:
        return names.module_path(self.layers[0]) or names.label(self.layers[0])

    def add(self, x: Tensor, result: Tensor) -> None:
        self.observer.add(x)
        self.products += result.numel() * self.terms
        self.values += x.numel() + result.numel()

    def noise(self, rounding: Rounding) -> float:
        """Estimates the noise that `rounding` adds to the results, as a share of their energy."""
        channels = self.observer.channels
        if not channels.sensitivities:
            return 0.0
        weights = torch.stack(channels.sensitivities).mean(0)
        gains = rounding.gains.tensor(weights.device).flatten() if rounding.gains else 1
        return float((weights / gains**2).sum()) * rounding.scale**2 / 12


class _Observing(Run):
    def __init__(self, marked: MarkedGraph, observers: "Observers") -> None:
        super().__init__(marked)
        self.observers = observers

    def run_node(self, node: Node) -> Any:
        for observer in self.observers.watching.get(node, ()):
            observer.add(self.env[node.all_input_nodes[0]])
        if moments := self.observers.moments.get(node):
            moments.add(self.env[node.all_input_nodes[0]])
        result = super().run_node(node)
        for reader in self.observers.reading.get(node, ()):
            reader.add(self.env[input_of(node)], result)
        return result


class Observers:
    """All the statistics of one module, over all of its traces.

    The first graph that has a use decides how it is quantized. Later graphs add only new uses.

    Attributes:
        by_use: The observer of each quantized use, by the recipe's name for that use.
        watching: For each mark, the observers that get its value.
        groups: The sets of observers that must have the same gains.
        moments: The GPTQ statistics of each layer.
        readers: The `Reader` of the layer that each weight belongs to.
        reading: The same readers, by the layers' nodes in all graphs.
        names: Each weight's name in the module, which `fit` assigns.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.graphs: list[MarkedGraph] = []
        self.by_use: dict[str, Observer] = {}
        self.watching: dict[Node, list[Observer]] = {}
        self.groups: list[list[Observer]] = []
        self.weights: list[tuple[MarkedGraph, Weight]] = []
        self.moments: dict[Node, gptq.Moments] = {}
        self.readers: dict[Weight, Reader] = {}
        self.reading: dict[Node, list[Reader]] = {}
        self.names: dict[Weight, str] = {}

    def add_graph(self, marked: MarkedGraph) -> None:
        decided = set().union(*(each.every_use for each in self.graphs))
        own: dict[Node, Observer] = {}
        for mark, leader in marked.leaders.items():
            known = [self.by_use[name] for name in mark.meta[ROUNDS] if name in self.by_use]
            known = [each for each in dict.fromkeys(known) if each.fits(stored_shape(mark))]
            if not known:
                own[mark] = Observer(mark, own.get(leader), histogram=self._new_histogram())
            if not self.options.dynamic:
                self.watching[mark] = known or ([own[mark]] if own[mark].leader is None else [])
            for name in mark.meta[ROUNDS]:
                if name not in decided:
                    self.by_use[name] = known[0] if known else own[mark]
        # Gains need min-max observers, since a histogram cannot be rescaled per channel afterwards.
        if not (self.graphs or self.options.dynamic) and self.options.observer == "minmax":
            self._add_groups(marked, own)
        self._add_weights(marked, decided)
        if self.options.is_repairable:
            self._add_readers(marked)
        self.graphs.append(marked)

    def _new_histogram(self) -> Any:
        if self.options.observer != "histogram":
            return None
        with quiet():
            from torchao.quantization.pt2e import HistogramObserver

        codes = {"dtype": torch.int8, "quant_min": -128, "quant_max": 127}
        return HistogramObserver(**codes, eps=torch.finfo(torch.float32).eps)

    def _add_groups(self, marked: MarkedGraph, own: dict[Node, Observer]) -> None:
        sharers = Counter(marked.leaders.values())
        for group in find_groups(marked.graph, marked.private, marked.writers):
            # Values that share a scale must also share their gains.
            if Counter(marked.leaders[mark] for mark in group.marks).items() <= sharers.items():
                for mark in group.marks:
                    own[mark].channels = ranges.Channels(group.values[mark])
                self.groups.append([own[mark] for mark in group.marks])

    def _add_weights(self, marked: MarkedGraph, decided: set[str]) -> None:
        replaced = {weight.replaces for _, weight in self.weights} - {None}
        for weight in marked.weights:
            if weight.replaces in replaced or not decided.isdisjoint(weight.uses.values()):
                continue
            if weight.replaces and any(
                each.graph.find_nodes(op="get_attr", target=weight.replaces) for each in self.graphs
            ):
                weight.replaces = None  # An earlier graph reads it in float.
            _require_finite(values := evaluate(weight.node, marked.captured.fetch), weight.node)
            self.weights.append((marked, weight))
            for user in (user for user in weight.uses if marked.private.get(user) is weight):
                if not self.options.dynamic and 0 < values.shape[1:].numel() <= gptq.LONGEST_SUM:
                    self.moments[user] = gptq.Moments(user, values.shape)

    def _add_readers(self, marked: MarkedGraph) -> None:
        for home, weight in self.weights:
            alike = [
                user
                for each in marked.weights
                for user, name in each.uses.items()
                if name in weight.uses.values() or each.replaces == (weight.replaces or "")
            ]
            layers = [n for n in alike if packet(n) in ops.LAYERS and is_mark(input_of(n))]
            if layers and home is marked:
                mark, trailing = input_of(layers[0]), None
                # The model's inputs, such as pixels, have a known range and step.
                if marked.private.get(layers[0]) is weight and not _is_an_input(mark):
                    trailing = ops.TRAILING[packet(layers[0])]
                sizes: Any = stored_shape(weight.node)
                terms = math.prod(n or 1 for n in sizes) // max(sizes[weight.axis] or 1, 1)
                observer = Observer(mark, channels=ranges.Channels(trailing))
                self.readers[weight] = Reader(layers, observer, terms)
            for layer in layers if weight in self.readers else ():
                self.reading.setdefault(layer, []).append(self.readers[weight])

    def observe(self, marked: MarkedGraph, inputs: list[Any]) -> None:
        _Observing(marked, self).run(*inputs)

    def probe(self, inputs: list[Any]) -> None:
        """Measures, on the first graph, how much the noise of each channel matters."""
        leaders = {each.mark: each for group in self.groups for each in group if not each.leader}
        leaders |= {layer: r.observer for r in self.readers.values() for layer in r.layers}
        trailing = {node: each.channels.trailing for node, each in leaders.items()}
        for node, found in sensitivity.measure(self.graphs[0], inputs, trailing).items():
            leaders[node].channels.sensitivities.append(found)

    def inputs_of(self, weight: Weight) -> list[Observer]:
        """The observers of what the layers with this weight multiply it by."""
        inputs = [input_of(user) for user in weight.uses if packet(user) in ops.LAYERS]
        used = (name for x in filter(is_mark, inputs) for name in x.meta[ROUNDS])
        own = {name.rpartition("[")[0] for name in weight.uses.values()}
        found = [self.by_use.get(name) for name in used if name.rpartition("[")[0] in own]
        return [each for each in dict.fromkeys(found) if each]

    def _fit_ranges(self) -> dict[Observer, Rounding]:
        every = list(dict.fromkeys(self.by_use.values()))
        if self.options.dynamic:
            return dict.fromkeys(every, Rounding(span="token"))
        grouped = {each for group in self.groups for each in group}
        # The model's inputs, such as pixels, have a known range and step.
        loose = [
            [each]
            for each in every * (self.options.observer == "minmax")
            if not (each in grouped or each.leader or _is_an_input(each.mark))
        ]
        judged = [[each for each in group if not each.leader] for group in (*self.groups, *loose)]
        choices = ranges.choose([[each.channels for each in leaders] for leaders in judged])
        for group, leaders, choice in zip((*self.groups, *loose), judged, choices, strict=True):
            for each, widenings in zip(leaders, choice.widenings, strict=True):
                each.widening = widenings[choice.best]
            if (factors := choice.gains()) is not None:
                shared = tuple(factors.tolist())
                for each in group:
                    each.gains = Gains(shared, each.channels.trailing or 0)
        ends: dict[Observer, list[float]] = {each.first: [0.0] for each in every}
        for each in {*every, *ends}:
            ends[each.first] += each.ends()
        found = {}
        for each in every:
            if len(ends[first := each.first]) == 1:
                continue  # It saw only empty tensors, such as an empty cache, and has no range.
            found[each] = Rounding.covering(min(ends[first]), max(ends[first]), each.gains)
            if first.histogram is not None:
                scale, zero_point = first.histogram.calculate_qparams()
                found[each] = Rounding(float(scale), int(zero_point))
        return found

    def _fit_layer(self, marked: MarkedGraph, weight: Weight, inputs: list[Rounding]) -> Layer:
        values, own = evaluate(weight.node, marked.captured.fetch), inputs[0] if inputs else None
        takes_gains = any(marked.private.get(user) is weight for user in weight.uses)
        # Outside a trace, a layer cannot tell which of its uses a call is. It then needs one range
        # for all of them, without gains, as it does if its weight cannot absorb the gains.
        if len(set(inputs)) > 1 or (own and own.gains and not takes_gains):
            ends = [end for each in inputs for end in each.ends]
            own = Rounding.covering(min(ends), max(ends))
        bits = self.options.bits_for(values.shape, 1 if weight.groups > 1 else weight.axis)
        layer = Layer(values, values, weight.axis, weight.groups, bits, own).rounding(values)
        if len(weight.uses) == 1 and (moments := self.moments.get(next(iter(weight.uses)))):
            gains = layer.gains.tensor(values.device).flatten() if layer.gains else None
            steps = layer.arranged(values) / along(0, layer.scales, values.ndim)
            if (codes := moments.fitted(steps, layer.largest, gains)) is not None:
                layer = layer.with_codes(codes)
        return layer

    def fit(self, is_taken: Callable[[str], bool]) -> tuple[dict[str, Layer], Uses]:
        """Fits the quantized weights, by their names in the module, and the `Uses`.

        `is_taken` says whether another traced module has already claimed a name.
        """
        roundings, layers = self._fit_ranges(), dict[str, Layer]()
        uses: Uses = {k: roundings[each] for k, each in self.by_use.items() if each in roundings}
        for marked, weight in self.weights:
            inputs = [roundings[each] for each in self.inputs_of(weight) if each in roundings]
            if self.inputs_of(weight) and not inputs:
                continue
            name, count = weight.replaces, 0
            path = next(iter(weight.uses.values())).partition(":")[0]
            path = path if path in dict(marked.captured.model.named_modules()) else ""
            while name is None or name in layers or is_taken(name):
                name, count = joined(path, f"rounded_{count}"), count + 1
            layers[name] = self._fit_layer(marked, weight, inputs)
            uses |= dict.fromkeys(weight.uses.values(), name)
            self.names[weight] = name
        return layers, uses

    def choose_for_readers(self) -> dict[Observer, ranges.Choice]:
        """The first step of a repair: chooses each reader's gains, and adds a margin to its range.

        Inputs that are observed after this still extend the ranges, but get no margin and do not
        count for GPTQ.
        """
        observers = [reader.observer for reader in self.readers.values()]
        observers = [each for each in observers if not _is_an_input(each.mark)]
        choices = ranges.choose([[each.channels] for each in observers], inaudible=0)
        for each, choice in zip(observers, choices, strict=True):
            if each.channels.ends is not None:
                each.channels.ends *= choice.widenings[0][choice.best]
        for moments in self.moments.values():
            moments.is_full = True
        return dict(zip(observers, choices, strict=True))

    def fit_readers(self, choices: dict[Observer, ranges.Choice]) -> dict[str, Candidate]:
        """The second step of a repair: fits each layer again, to its own input range and gains."""
        for each, choice in choices.items():
            if (factors := choice.gains()) is not None:
                each.gains = Gains(tuple(factors.tolist()), each.channels.trailing or 0)
        found = {}
        for marked, weight in self.weights:
            reader = self.readers.get(weight) if weight in self.names else None
            if reader and (ends := reader.observer.ends()):
                rounding = Rounding.covering(min(ends), max(ends), reader.observer.gains)
                layer = self._fit_layer(marked, weight, [rounding])
                work = reader.products + reader.values * _WORK_OF_A_VALUE
                found[self.names[weight]] = Candidate(
                    layer, reader.noise(rounding), work, reader.name, reader.products
                )
        return found

    def unsettled(self) -> list[str]:
        """The layers whose inputs' ranges need more samples."""
        found = (each for each in self.readers.values() if each.observer.channels.is_unsettled())
        return [each.name for each in found]

    def zero_ranges(self) -> list[str]:
        """The names of the values that were always zero, less those that follow from another."""
        found, zero, graph = [], set[Node](), self.graphs[0].graph
        varying = reading_inputs(graph)
        for node in graph.nodes:
            inherited = bool(zero.intersection(node.all_input_nodes))
            if observers := self.watching.get(node):
                if (ends := observers[0].channels.ends) is None or ends.any():
                    continue
                found += (
                    [names.label(node.all_input_nodes[0])]
                    if node in varying and not inherited
                    else []
                )
            elif not inherited:
                continue
            zero.add(node)
        return list(dict.fromkeys(found))
