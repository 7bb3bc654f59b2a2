"""Hand-written q/dq graphs, run through the rewrites and compared with eager."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import inductor_patterns
from inductor_patterns.rewrite import rewrite
from qops import FLOAT, QParams
from qops.ops.providers import uses_triton
from tests import contract

decomposed = torch.ops.quantized_decomposed

OUT = QParams(0.07, -5)


def q(x, scale=OUT.scale, zero_point=OUT.zero_point, dtype=torch.int8):
    limits = torch.iinfo(dtype)
    return decomposed.quantize_per_tensor(x, scale, zero_point, limits.min, limits.max, dtype)


def dq(x, scale=0.05, zero_point=3):
    limits = torch.iinfo(x.dtype)
    return decomposed.dequantize_per_tensor(x, scale, zero_point, limits.min, limits.max, x.dtype)


def dq_weight(weight, scales=None, axis=0):
    if scales is None:
        return dq(weight, 0.002, 0)
    return decomposed.dequantize_per_channel(weight, scales, None, axis, -128, 127, torch.int8)


def codes(*shape, device="cpu", dtype=torch.int8):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype, device=device)


def scales(count, device="cpu"):
    return 0.001 + 0.002 * torch.rand(count, device=device)


def walked(device, fused, on_gpu):
    """What the backend leaves of narrow layers: the ops `fused`, or on the GPU their walks."""
    return on_gpu if uses_triton(device) else fused


def fused_ops(graph):
    names = (str(node.target).split(".") for node in graph.nodes)
    return Counter(name[1] for name in names if name[0] == "qops")


@dataclass
class Run:
    result: object
    fused: Counter
    graphs: list


def before_grouping(graph):
    """A copy, since the backend goes on to group the ops of the graph that a pass sees."""
    copy = torch.fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def run(function, *inputs, inductor=False, rewrite=rewrite, **compile_options):
    """Through the whole backend if `inductor`, or else through the rewrites alone, to save time."""
    graphs = []

    def rewrite_only(graph_module, _):
        rewrite(graph_module.graph)
        graph_module.graph.lint()
        graph_module.recompile()
        graphs.append(graph_module.graph)
        return graph_module.forward

    if inductor:
        # A pass with no identity also keeps Inductor's caches out of the way.
        options = {
            "post_grad_custom_post_pass": lambda graph: graphs.append(before_grouping(graph))
        }
        compile_options.update(backend=inductor_patterns.backend, options=options)
    else:
        compile_options.update(backend=rewrite_only)
    torch.compiler.reset()
    result = torch.compile(function, fullgraph=True, **compile_options)(*inputs)
    return Run(result, sum(map(fused_ops, graphs), Counter()), graphs)


def _copies(inputs):
    return tree_map_only(torch.Tensor, torch.clone, inputs)


def check_exact(function, *inputs, fused, **options):
    """`function` fuses into the ops `fused`, and its results and its inputs end up as in eager."""
    eager_inputs, own_inputs = _copies(inputs), _copies(inputs)
    expected, actual = (
        contract.unfused(function, *eager_inputs),
        run(function, *own_inputs, **options),
    )
    assert actual.fused == Counter(fused)
    pairs = tree_leaves((actual.result, own_inputs)), tree_leaves((expected, eager_inputs))
    for got, wanted in zip(*pairs, strict=True):
        if isinstance(wanted, torch.Tensor):
            contract.assert_exact(got, wanted, FLOAT)
    return actual


def check_close(function, *inputs, fused, quantized=True, **options):
    """`function`, followed by a q if `quantized`, fuses into `fused` and meets the contract."""
    whole = (lambda *args: q(function(*args))) if quantized else function
    expected = contract.unfused(function, *_copies(inputs))
    actual = run(whole, *_copies(inputs), **options)
    assert actual.fused == Counter(fused)
    contract.assert_within_step(actual.result, expected, OUT if quantized else FLOAT)
    return actual


def check_declined(function, *inputs, op, reason):
    """`op` is skipped with `reason` in its explanation, and the result is eager's."""
    report = inductor_patterns.explain(function, *_copies(inputs))
    assert [entry for entry in report.skipped if entry.op == op and reason in entry.reason], report
    assert not any(op in entry.replaces for entry in report.fused)
    actual = run(function, *_copies(inputs))
    torch.testing.assert_close(actual.result, function(*_copies(inputs)), rtol=0, atol=0)


class AsModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, *inputs, dynamic=False):
    """`function` as a program, with a free height and width if `dynamic`."""
    free = {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}
    shapes = (tuple(free for _ in inputs),) if dynamic else None
    return torch.export.export(AsModule(function), inputs, dynamic_shapes=shapes)
