"""One trace of a quantized module, ready to run: as a q/dq graph, and as fused programs."""

import hashlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Interpreter

from qops import routes
from qops.graphs.nodes import packet
from qops.ops.providers import uses_triton
from qops.quantizer import internals
from qops.quantizer.graph.marks import copy_graph
from qops.quantizer.graph.ops import DEQUANTIZE_OPS, QUANTIZE_OPS
from qops.quantizer.graph.running import run_graph
from qops.quantizer.internals import pytree
from qops.quantizer.process import TRACING, quiet
from qops.quantizer.runtime import kernels
from qops.quantizer.runtime.exporting import ForOnnx, for_export
from qops.quantizer.tracing.program import Program
from qops.quantizer.tracing.signature import is_channels_last
from qops.quantizer.tracing.trace import Trace
from qops.sources import source_hash

# A program bound to its tensors: a check that it takes the given flat inputs, and the function from
# those to its flat results.
Bound = tuple[Callable[..., bool], Callable[..., Any]]

_ROUNDING = (QUANTIZE_OPS[0], QUANTIZE_OPS[2], DEQUANTIZE_OPS[0], DEQUANTIZE_OPS[2])


def _unrounded(graph: Graph) -> Graph:
    """A copy of `graph` in which activations stay in float, and only weights are quantized."""
    graph = copy_graph(graph)
    for node in list(graph.nodes):
        if packet(node) in _ROUNDING and node.args[0].op != "get_attr":
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    return graph


def _module_of(graph: Graph, owner: nn.Module) -> GraphModule:
    module = GraphModule(nn.Module(), Graph(), "QuantizedModel")
    module.graph = graph
    vars(module).update({table: vars(owner)[table] for table in internals.TABLES})
    return module


class Accelerator:
    """Runs one trace, either as its q/dq graph or as the fused programs made from that.

    Attributes:
        module: The q/dq graph as a `GraphModule`. It shares the parameters, buffers and submodules
            of `owner`, the quantized module.
        exported: The same in the spelling for `torch.export`, once `prepare_export` has made it.
        dtype: The float dtype of `owner`.
        known: A cache of fused CPU programs, by a digest of all that each was made from. The
            module's other traces share it, and a loaded file fills it.
        programs: The entries of `known` that this trace uses, which are the ones to save.
    """

    def __init__(
        self,
        trace: Trace,
        graph: Graph,
        owner: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        programs: dict[str, Program],
    ) -> None:
        self.trace, self.form, self.device, self.known = trace, trace.form, device, programs
        self.owner, self.dtype = owner, dtype
        self.notes = {
            routes.HALF_STREAMS: dtype == torch.float16,
            routes.SYMMETRIC: not trace.is_rigid,  # An edited graph may hold any weights.
        }
        internals.take_inputs_flat(graph, trace.outputs)
        self.module = _module_of(graph, owner)
        self.exported: GraphModule | None = None
        self.programs: dict[str, Program] = {}
        self._bound: dict[Any, list[Bound]] = {}

    def fetch(self, name: str) -> Any:
        return attrgetter(name)(self.module)

    def held(self) -> dict[str, Any]:
        """The tensors and subgraphs that the graph reads, by name."""
        return {n.target: self.fetch(n.target) for n in self.module.graph.find_nodes(op="get_attr")}

    def _digest(self, *variant: Any) -> str:
        """The cache key of a program. It covers qops's source, but not the weights' values."""
        nodes = [(n.name, str(n.target), n.args, n.kwargs) for n in self.module.graph.nodes]
        held = [(t.dtype, t.shape, t.stride()) for t in self.held().values() if torch.is_tensor(t)]
        described = repr([nodes, held, self.form.conditions, self.device.type, variant])
        return hashlib.sha256(source_hash() + described.encode()).hexdigest()

    def _fuse(self, variants: list[Any], dtypes: Sequence[Any] | None = None) -> list[Program]:
        with quiet():  # This imports Inductor, which gives deprecation warnings.
            from qops.quantizer.conversion import fusing

        edges = dtypes and fusing.Edges(dtypes, self.dtype, self.trace.dtypes, self.notes)
        with TRACING, torch.inference_mode(False), internals.outside_modes():
            given = self.module.graph, self.fetch, self.form, self.device
            made = fusing.fuse(*given, self.trace.examples, variants, edges or None)
        self.trace.examples.clear()
        return made

    def _for_the_cpu(self, variants: list[Any]) -> list[Program]:
        digests = [self._digest(each) for each in variants]
        if not self.known.keys() >= set(digests):
            self.known.update(zip(digests, self._fuse(variants), strict=True))
        self.programs |= {digest: self.known[digest] for digest in digests}
        return [self.known[each] for each in digests]

    def _dtypes(self, inputs: list[Any] | None) -> tuple[Any, ...]:
        """The dtypes of `inputs`, or without them those of a call in the module's precision."""
        if inputs is not None:
            return tuple(getattr(each, "dtype", None) for each in inputs)
        traced = (getattr(each, "dtype", None) for each in self.form.inputs.values())
        follows = not self.form.writes_inputs
        return tuple(self.dtype if each == torch.float32 and follows else each for each in traced)

    def prepare(self, inputs: list[Any] | None = None) -> list[Bound]:
        """Returns the fused programs, and builds them if need be.

        The first is for contiguous inputs, and the last for channels-last images. A GPU program is
        specialized on its input dtypes, so one for other dtypes than the module's is only built
        when such `inputs` arrive.
        """
        dtypes = self._dtypes(inputs) if uses_triton(self.device) else None
        if dtypes not in self._bound:
            variants = [[], self.trace.channels_last] if self.trace.channels_last else [[]]
            made = self._for_the_cpu(variants) if dtypes is None else self._fuse(variants, dtypes)
            held = self.held()
            self._bound[dtypes] = [each.bind(held) for each in made]
        return self._bound[dtypes]

    def run_fused(self, inputs: list[Any]) -> list[Any] | None:
        """The flat results, or None if the programs do not take these inputs."""
        inputs = inputs if uses_triton(self.device) else self.form.as_traced(inputs)
        given = [each.contiguous() if isinstance(each, Tensor) else each for each in inputs]
        copied = [old for old, new in zip(inputs, given, strict=True) if old is not new]
        # As in eager mode, channels-last inputs make these results channels-last.
        follows = self.trace.channels_last if any(map(is_channels_last, copied)) else ()
        fits, function = self.prepare(given)[-1 if follows else 0]
        if (copied and self.form.writes_inputs) or not fits(*given):
            return None
        kernels.wake(self.device)
        results = list(function(*given))
        for position in follows:
            results[position] = results[position].contiguous(memory_format=torch.channels_last)
        return results

    def prepare_export(self) -> GraphModule:
        internals.take_inputs_flat(graph := for_export(self.module.graph), self.trace.outputs)
        self.exported = _module_of(graph, self.owner)
        subgraphs = {k: v for k, v in self.held().items() if not torch.is_tensor(v)}
        vars(self.exported).update(subgraphs)
        return self.exported

    def run_spelled(self, inputs: list[Any]) -> Any:
        """Runs the q/dq graph op by op, unfused. Tracers and `qops.unfused()` come this way."""
        inputs = self.form.as_traced(inputs)
        if torch.compiler.is_dynamo_compiling():
            with torch.fx.traceback.annotate(self.notes):
                exported = self.exported if torch.compiler.is_exporting() else None
                return (self.module if exported is None else exported).forward(*inputs)
        if routes.IS_UNROUNDED.get():
            flat = run_graph(_unrounded(self.module.graph), self.fetch, inputs)
            return pytree.tree_unflatten(flat, self.trace.outputs)
        if torch.compiler.is_compiling():
            # Interpret the graph, as export does with a GraphModule, so that each op keeps the name
            # of its layer.
            with torch.fx.traceback.preserve_node_meta():
                if torch.onnx.is_in_onnx_export():
                    return ForOnnx(self.module).run(*inputs)
                return Interpreter(self.prepare_export()).run(*inputs)
        return self.module.forward(*inputs)
