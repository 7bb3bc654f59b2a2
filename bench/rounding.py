"""Rounds the benchmarks' networks where `qops.quantize` does, on a machine without torchao."""

import importlib.util
import operator

import torch

import qops
from qops.quantizer import capture, copies, finish, fold, normalize, plan, rules
from qops.quantizer.options import VERSION

HAS_TORCHAO = importlib.util.find_spec("torchao") is not None
EPS = torch.finfo(torch.float32).eps
DECOMPOSED = torch.ops.quantized_decomposed


def activation_qparams(module, calibration):
    """For each float node, the int8 parameters of the range that it took."""
    ranges = {}

    class Watcher(torch.fx.Interpreter):
        def run_node(self, node):
            value = super().run_node(node)
            if torch.is_tensor(value) and value.is_floating_point():
                low, high = ranges.get(node, (0.0, 0.0))
                ranges[node] = min(low, value.min().item()), max(high, value.max().item())
            return value

    def qparams(low, high):
        scale = max((high - low) / 255, EPS)
        return scale, -128 - round(low / scale), -128, 127, torch.int8

    for batch in calibration:
        Watcher(module).run(batch, enable_io_processing=False)
    return {node: qparams(*ends) for node, ends in ranges.items()}


def int8_weight(module, weight, axis):
    """A node that dequantizes the symmetric per-channel codes of the attribute `weight`."""
    values = operator.attrgetter(weight.target)(module)
    reach = values.movedim(axis, 0).flatten(1).abs().amax(1)
    scales = (reach / 127).clamp_min(EPS)
    affine = scales, torch.zeros_like(scales, dtype=torch.int64)
    rest = axis % values.dim(), -127, 127, torch.int8
    buffers = DECOMPOSED.quantize_per_channel(values, *affine, *rest), *affine
    names = [f"{weight.name}_{role}" for role in ("codes", "scales", "zero_points")]
    for name, buffer in zip(names, buffers, strict=True):
        module.register_buffer(name, buffer)
    arguments = *map(module.graph.get_attr, names), *rest
    return module.graph.call_function(DECOMPOSED.dequantize_per_channel.default, arguments)


def rounded_to_own_range(graph, node):
    limits = -128, 127, torch.int8
    chosen = graph.call_function(
        DECOMPOSED.choose_qparams.tensor, (node, -128, 127, EPS, torch.int8)
    )
    affine = [graph.call_function(operator.getitem, (chosen, i)) for i in range(2)]
    q = graph.call_function(DECOMPOSED.quantize_per_tensor.tensor, (node, *affine, *limits))
    return graph.call_function(DECOMPOSED.dequantize_per_tensor.tensor, (q, *affine, *limits))


def quantize_without_torchao(model, calibration, dynamic=False):
    module, _ = capture.capture(copies.eval_copy(model), ((calibration[0],), {}))
    graph = module.graph
    fold.fold(module, keep=set())
    normalize.normalize(graph)
    ops = plan.plan(
        graph, rules.DYNAMIC if dynamic else rules.table(False, VERSION), set(), dynamic, VERSION
    )
    qparams, twins = {} if dynamic else activation_qparams(module, calibration), {}

    def rounded(node):
        if node not in twins:
            with graph.inserting_before(node.next):
                q = graph.call_function(
                    DECOMPOSED.quantize_per_tensor.default, (node, *qparams[node])
                )
                dq = DECOMPOSED.dequantize_per_tensor.default
                twins[node] = graph.call_function(dq, (q, *qparams[node]))
        return twins[node]

    for node, op in ops.items():
        for source in op.inputs:
            with graph.inserting_before(node):
                twin = rounded_to_own_range(graph, source) if dynamic else rounded(source)
            node.replace_input_with(source, twin)
        for weight in op.weights:
            with graph.inserting_before(node):
                node.replace_input_with(weight, int8_weight(module, weight, op.rule.axis))
        if op.output:
            if op.rule.output == "shared":
                qparams[node] = qparams[op.inputs[0]]
            for user in list(node.users):
                user.replace_input_with(node, rounded(node))
    return finish.finish(module, calibration[0].device)


def quantize(model, calibration, **options):
    """`qops.quantize` where it can be imported."""
    chosen = qops.quantize if HAS_TORCHAO else quantize_without_torchao
    return chosen(model, calibration, **options)
