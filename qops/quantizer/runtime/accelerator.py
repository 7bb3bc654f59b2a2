"""One trace of a quantized module, ready to run: as a q/dq graph, and as fused programs."""

import functools
import hashlib
import threading
from collections.abc import Callable
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Interpreter

from qops import routes
from qops.graphs.nodes import packet
from qops.ops.kernels import uses_triton
from qops.quantizer import internals
from qops.quantizer.graph.nodes import copy_graph
from qops.quantizer.graph.ops import DEQUANTIZE_OPS, QUANTIZE_OPS
from qops.quantizer.graph.running import run_graph
from qops.quantizer.internals import pytree
from qops.quantizer.runtime import kernels
from qops.quantizer.tracing.program import Program
from qops.quantizer.tracing.signature import is_channels_last
from qops.quantizer.tracing.trace import Trace

# Tracing patches PyTorch for the whole process, so only one thread may do it at a time.
TRACING = threading.RLock()
_ROUNDING = (QUANTIZE_OPS[0], QUANTIZE_OPS[2], DEQUANTIZE_OPS[0], DEQUANTIZE_OPS[2])


@functools.cache
def _rewrites() -> bytes:
    """Tells this release's rewrites from another's, whose stored programs are then made again."""
    spec: Any = find_spec("inductor_patterns")
    paths = sorted(Path(spec.origin).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _unrounded(graph: Graph) -> Graph:
    graph = copy_graph(graph)
    for node in list(graph.nodes):
        if packet(node) in _ROUNDING and node.args[0].op != "get_attr":
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    return graph


class _ForOnnx(Interpreter):
    """Without VNNI, ONNX Runtime's sums saturate with int8 weights, but not with uint8 ones."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is DEQUANTIZE_OPS[1].default and args[6] == torch.int8:
            codes, scales, zeros, axis, low, high, _ = args
            unsigned = (codes.to(torch.int32) + 128).to(torch.uint8)
            args = unsigned, scales, zeros + 128, axis, low + 128, high + 128, torch.uint8
        return super().call_function(target, args, kwargs)


class Accelerator:
    """The graph reads the tensors of `owner` by their names.

    Attributes:
        programs: By a digest of all that each was made from.
    """

    def __init__(
        self,
        trace: Trace,
        graph: Graph,
        owner: nn.Module,
        device: torch.device,
        programs: dict[str, Program],
    ) -> None:
        self.trace, self.form, self.device, self.known = trace, trace.form, device, programs
        self.owner = owner
        internals.take_inputs_flat(graph, trace.outputs)
        self.module = GraphModule(nn.Module(), Graph(), "QuantizedModel")
        self.module.graph = graph
        vars(self.module).update({table: vars(owner)[table] for table in internals.TABLES})
        self.programs: dict[str, Program] = {}
        self._bound: dict[bool, Any] = {}

    def fetch(self, name: str) -> Any:
        return attrgetter(name)(self.module)

    def held(self) -> dict[str, Any]:
        return {n.target: self.fetch(n.target) for n in self.module.graph.find_nodes(op="get_attr")}

    def _digest(self, *variant: Any) -> str:
        nodes = [(n.name, str(n.target), n.args, n.kwargs) for n in self.module.graph.nodes]
        held = [(t.dtype, t.shape, t.stride()) for t in self.held().values() if torch.is_tensor(t)]
        described = repr([nodes, held, self.form.conditions, self.device.type, variant])
        return hashlib.sha256(_rewrites() + described.encode()).hexdigest()

    def prepare(self) -> list[tuple[Callable[..., bool], Callable[..., Any]]]:
        """Makes the programs, unless that is done. Gives each one's test and its function.

        The last is for channels-last images.
        """
        if (with_triton := uses_triton(self.device)) not in self._bound:
            variants = [[], self.trace.channels_last] if self.trace.channels_last else [[]]
            digests = [self._digest(each, with_triton) for each in variants]
            if not self.known.keys() >= set(digests):
                from qops.quantizer.conversion.fusing import fuse  # It imports Inductor.

                with TRACING, torch.inference_mode(False), internals.outside_modes():
                    given = self.module.graph, self.fetch, self.form, self.device
                    made = fuse(*given, self.trace.examples, variants)
                self.known.update(zip(digests, made, strict=True))
                self.trace.examples.clear()
            self.programs |= {digest: self.known[digest] for digest in digests}
            self._bound[with_triton] = [self.known[each].bind(self.held()) for each in digests]
        return self._bound[with_triton]

    def run_fused(self, inputs: list[Any]) -> list[Any] | None:
        """The flat results, or None if the programs do not take these inputs."""
        given = [each.contiguous() if isinstance(each, Tensor) else each for each in inputs]
        copied = [old for old, new in zip(inputs, given, strict=True) if old is not new]
        follows = self.trace.channels_last if any(map(is_channels_last, copied)) else ()
        fits, function = self.prepare()[-1 if follows else 0]
        if (copied and self.form.writes_inputs) or not fits(*given):
            return None
        kernels.wake(self.device)
        results = list(function(*given))
        for position in follows:
            results[position] = results[position].contiguous(memory_format=torch.channels_last)
        return results

    def run_spelled(self, inputs: list[Any]) -> Any:
        """The result, from q, dq and float ops."""
        if torch.compiler.is_dynamo_compiling():
            return self.module.forward(*inputs)
        if routes.IS_UNROUNDED.get():
            flat = run_graph(_unrounded(self.module.graph), self.fetch, inputs)
            return pytree.tree_unflatten(flat, self.trace.outputs)
        if torch.compiler.is_compiling():
            # As export runs a GraphModule, so that each op keeps the name of its layer.
            with torch.fx.traceback.preserve_node_meta():
                runner = _ForOnnx if torch.onnx.is_in_onnx_export() else Interpreter
                return runner(self.module).run(*inputs)
        return self.module.forward(*inputs)
