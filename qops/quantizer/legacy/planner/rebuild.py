"""Rebuilds the q/dq graph that a state dict of format 1 or 2 came from, without its ranges."""

import operator
import warnings
from collections import Counter
from collections.abc import Container
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from qops.graphs.nodes import SIZE_OPS, argument, packet
from qops.quantizer import internals
from qops.quantizer.graph import names
from qops.quantizer.graph.marks import GAINS, SKIPPED
from qops.quantizer.graph.ops import DEQUANTIZE_OPS, QUANTIZE_OPS
from qops.quantizer.legacy.planner.fold import FOLDED, evaluate, fold, respell_norms, store
from qops.quantizer.legacy.planner.normalize import normalize
from qops.quantizer.legacy.planner.plan import plan
from qops.quantizer.legacy.planner.spreading import find_groups, is_observer
from qops.quantizer.options import Options

aten = torch.ops.aten


class _Quantizer(Quantizer):
    def __init__(self, options: Options, custom: Any, version: int) -> None:
        super().__init__()
        self.options, self.custom, self.version = options, custom, version

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        early = {selector: names.matches(model.graph, selector) for selector in self.options.skip}
        normalize(model.graph)
        for selector, found in early.items():
            for node in found or names.matches(model.graph, selector):
                node.meta[SKIPPED] = True
        model.recompile()
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        dynamic, skip = self.options.dynamic, {n for n in model.graph.nodes if SKIPPED in n.meta}
        watcher = pt2e.PlaceholderObserver if dynamic else pt2e.MinMaxObserver
        watcher = watcher.with_args(eps=torch.finfo(torch.float32).eps)
        values = QuantizationSpec(
            torch.int8, watcher, -128, 127, torch.per_tensor_affine, None, dynamic
        )
        for node, op in plan(model.graph, self.custom, skip, dynamic, self.version).items():
            picks_part = node.target is operator.getitem
            specs = {} if picks_part else dict.fromkeys(op.inputs, values)
            for weight in op.weights:
                axis = op.rule.axis % len(shape := weight.meta["val"].shape)
                largest = (1 << (self.options.bits_for(shape, axis) - 1)) - 1
                kind = pt2e.PerChannelMinMaxObserver, -largest, largest, torch.per_channel_symmetric
                specs[weight] = QuantizationSpec(torch.int8, *kind, axis)
            output = values if op.output else None
            if op.output and op.rule.output == "shared":
                source = op.inputs[0]
                edge = (source.all_input_nodes[0], source) if picks_part else (source, node)
                output = SharedQuantizationSpec(edge)
            node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(specs, output, _annotated=True)
        return model

    def validate(self, model: GraphModule) -> None:
        """Nothing to check."""


def _add_gains(module: GraphModule, held: dict[str, torch.Tensor]) -> None:
    """Gives each group of values, and each bridge between two, a buffer of ones."""
    graph = module.graph
    groups, bridges = find_groups(graph)
    uses = Counter(module.get_submodule(n.target) for n in graph.nodes if is_observer(n) and n.args)

    def hold(shape: Any) -> str:
        held[name := f"{GAINS}_{len(held)}"] = torch.ones(shape)
        module.register_buffer(name, held[name])
        return name

    for group in groups:
        if (
            Counter(module.get_submodule(str(n.target)) for n in group.observers).items()
            <= uses.items()
        ):
            name = hold(group.channels)
            for node, trailing in group.values.items():
                node.meta[GAINS] = [name, trailing]
            for layer in group.writers:
                if (bias := argument(layer, 2)) is not None and FOLDED not in bias.meta:
                    layer.replace_input_with(
                        bias, store(module, layer, "bias", evaluate(module, bias))
                    )
    for user, value in bridges:
        if either := user.meta.get(GAINS) or value.meta.get(GAINS):
            name = hold([len(held[either[0]]), *[1] * either[1]])
            with graph.inserting_before(user):
                product = graph.call_function(aten.mul.Tensor, (value, graph.get_attr(name)))
            user.replace_input_with(value, product)


def _scale_each_token(node: Node) -> None:
    decomposed = torch.ops.quantized_decomposed
    if node.target is decomposed.choose_qparams.tensor:
        node.target = decomposed.choose_qparams_per_token_asymmetric.default
    elif node.target is QUANTIZE_OPS[0].tensor:
        node.target = QUANTIZE_OPS[2].default


def rebuild(
    module: GraphModule, options: Options, custom: Any, version: int, computed: Container[str]
) -> tuple[GraphModule, dict[str, torch.Tensor]]:
    """Changes an exported float `module`. Gives the result, and all gains by their names."""
    # Names such as "block:add_1" count the ops that are left after folding.
    modules = [s for s in options.skip if isinstance(s, type) or ":" not in s]
    keep = set().union(*(names.matches(module.graph, selector) for selector in modules))
    fold(module, keep, version > 1, computed)
    # If torchao saw a batch norm it would fold it regardless, or trace a hundred patterns.
    respell_norms(module, aten.batch_norm)
    prepared, gains = prepare_pt2e(module, _Quantizer(options, custom, version)), dict[str, Any]()
    if version > 1 and not options.dynamic and options.observer == "minmax":
        _add_gains(prepared, gains)
    for node in filter(is_observer, prepared.graph.nodes):
        if hasattr(watcher := prepared.get_submodule(node.target), "ch_axis"):
            watcher.to((weight := evaluate(prepared, node.args[0])).device)(weight)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "must run observer")
        converted = convert_pt2e(prepared)
    respell_norms(converted, aten.batch_norm.default)
    for node in list(converted.graph.nodes):
        if version > 1:
            _scale_each_token(node)
        if node.target is internals.ASSERT_METADATA:
            converted.graph.erase_node(node)
        elif node.target in SIZE_OPS and packet(node.args[0]) in DEQUANTIZE_OPS:
            node.update_arg(0, node.args[0].args[0])
    converted.graph.eliminate_dead_code()
    return converted, gains
