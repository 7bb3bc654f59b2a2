"""The ahead-of-time half of the delegate."""

from collections import defaultdict

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from inductor_patterns.export import constant_inputs
from inductor_patterns.regions.encoder import layer_name
from partition.graphs import aten_copy
from partition.program import encode
from qops.graphs.nodes import op_name


class QopsBackend(BackendDetails):
    """Serializes each partition to a blob, which csrc/backend.cpp runs.

    ExecuTorch finds both this class and the runtime backend by the name "QopsBackend".
    """

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        *nodes, output = edge_program.graph.nodes
        constants = constant_inputs(edge_program)
        graph = aten_copy(nodes, output.args[0], constants)
        # Map each profiling event's name to its nodes' debug handles, for ExecuTorch's Inspector.
        handles = defaultdict(list)
        for node in graph.nodes:
            if node.op == "call_function" and "debug_handle" in node.meta:
                handles[layer_name(node) or f"qops::{op_name(node)}"].append(
                    node.meta["debug_handle"]
                )
        events = {name: tuple(each) for name, each in handles.items()}
        return PreprocessResult(encode(graph, constants), debug_handle_map=events)
