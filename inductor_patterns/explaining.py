"""`explain`: runs a model as the backend would see it, and accounts for all of its work."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from inductor_patterns import float_gemms, internals
from inductor_patterns.chain import MULTIPLY_ADDS
from inductor_patterns.compiler import rewritten_graphs
from inductor_patterns.editing import PREPARES
from inductor_patterns.report import (
    NOT_QUANTIZED,
    Report,
    Skipped,
    fused_entry,
    reads_a_low_byte,
    skipped_entries,
)
from inductor_patterns.targets import is_fused, namespace
from qops.graphs.nodes import op_name, values
from qops.ops.work import Work
from qops.routes import listening

_OUTSIDE = "it runs outside the compiled graphs"


def _multiply_adds(node: Node) -> int:
    """Counts the multiply-adds of `node` by running it on fake tensors."""
    counts: list[int] = []
    args, kwargs = values((node.args, node.kwargs))
    # The branches of a control-flow op are separate graphs, which are counted on their own.
    runs = not isinstance(node.target, internals.HigherOrderOperator)
    if runs and not op_name(node).endswith("_") and internals.has_fakes((args, kwargs)):
        with internals.fake_mode_of((args, kwargs)), Work(lambda *each: counts.append(each[2])):
            if isinstance(node.target, str):
                getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                node.target(*args, **kwargs)
    return sum(counts)


def _elements(result: Any) -> int:
    tensors = filter(torch.is_tensor, internals.tree_leaves(result))
    return sum(t.numel() for t in tensors if not internals.depends_on_data(t))


@dataclass
class _Compiled:
    """The counts for one of Dynamo's graphs.

    Attributes:
        skipped: Each float op, with the number of elements in its result.
        int8: The multiply-adds of one run that are done in int8.
        total: All the multiply-adds of one run.
        runs: How often the graph ran. A loop around a graph break runs it many times.
    """

    skipped: list[tuple[Skipped, int]]
    int8: int = 0
    total: int = 0
    runs: int = 0


class _Ledger:
    """Collects the work of one call, inside and outside Dynamo's graphs, into a `Report`."""

    def __init__(self, options: dict[str, Any] | None) -> None:
        self.options, self.report = options, Report()
        self.graphs: list[_Compiled] = []
        # The Python code objects that Dynamo compiled.
        self.codes: set[Any] = set()
        # The multiply-adds and the result elements of ops outside the graphs, by op name.
        self.outside, self.written = Counter[str](), Counter[str]()
        self.inside = self.quantized = False

    def _read(self, graph: Graph, compiled: _Compiled) -> None:
        for node in graph.nodes:
            ours = namespace(node.target) in ("qops", "quantized_decomposed")
            self.quantized |= ours and op_name(node) != "float_gemm"
            if fused := fused_entry(node):
                self.report.fused.append(fused)
            if is_fused(node) and not reads_a_low_byte(node):
                compiled.total += (count := node.meta.get(MULTIPLY_ADDS) or _multiply_adds(node))
                compiled.int8 += 0 if op_name(node) == "float_gemm" else count
        for node, entry in skipped_entries(graph, every=True).items():
            if PREPARES in node.meta:
                continue
            compiled.total += (count := _multiply_adds(node))
            compiled.skipped.append((replace(entry, multiply_adds=count), _elements(values(node))))

    def backend(self, graph_module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        """A Dynamo backend that counts the work of a rewritten copy, but runs the original."""
        self.codes.add(internals.code_being_compiled())
        self.graphs.append(compiled := _Compiled([]))
        for graph in rewritten_graphs(graph_module, examples, self.options):
            self._read(graph, compiled)

        def run(*inputs: Any) -> Any:
            compiled.runs += 1
            self.inside = True
            try:
                return graph_module.forward(*inputs)
            finally:
                self.inside = False

        return run

    def record(self, op: Any, result: Any, count: int) -> None:
        """Counts a float op that ran outside the graphs and did `count` multiply-adds."""
        if not self.inside and internals.computes_floats(op, result):
            self.outside[name := op.__name__.split(".")[0]] += count
            self.written[name] += _elements(result)

    def close(self) -> Report:
        """Completes the report, with the costliest skipped ops first."""
        costs = [
            (replace(entry, multiply_adds=entry.multiply_adds * graph.runs), size * graph.runs)
            for graph in self.graphs
            for entry, size in graph.skipped
        ]
        costs += [
            (Skipped("", op, _OUTSIDE, (), n), self.written[op]) for op, n in self.outside.items()
        ]
        costs.sort(key=lambda pair: (-pair[0].multiply_adds, -pair[1]))
        # In a model with nothing quantized, these two reasons would only list every op.
        obvious = () if self.quantized else (NOT_QUANTIZED, _OUTSIDE)
        self.report.skipped = [entry for entry, _ in costs if entry.reason not in obvious]
        self.report.int8_multiply_adds = sum(graph.int8 * graph.runs for graph in self.graphs)
        inside = sum(graph.total * graph.runs for graph in self.graphs)
        self.report.multiply_adds = inside + self.outside.total()
        return self.report


def explain(
    model: Callable[..., Any], *inputs: Any, options: dict[str, Any] | None = None, **keywords: Any
) -> Report:
    """Reports which of a model's ops `backend="qops"` fuses, and why the others stay in float.

    It runs the model once, unfused and in the current grad mode, and generates no code. It drops
    the model's compiled versions from Dynamo's cache, so call it before compiling.

    Args:
        model: A module or a function. A module that `torch.compile` has wrapped is unwrapped.
        *inputs: The positional arguments to call the model with.
        options: The `options` that you would pass to `torch.compile`.
        **keywords: The keyword arguments to call the model with.

    Returns:
        A `Report`, which prints as a table.
    """
    float_gemms.is_enabled(options)  # Validate here, since Dynamo would wrap the error.
    ledger = _Ledger(options)
    model = getattr(model, "_orig_mod", model)
    limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    try:
        with internals.dynamo_config.patch(limits), Work(ledger.record), listening() as heard:
            torch.compile(model, backend=ledger.backend, dynamic=False)(*inputs, **keywords)
        ledger.report.routes = list(heard)
    finally:
        # Dynamo limits how often it recompiles a function. These compilations must not count.
        for code in ledger.codes:
            internals.reset_code(code)
    return ledger.close()
