"""The ahead-of-time half of the delegate."""

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from partition.graphs import aten_copy, constant_inputs
from partition.layer import Layer


class QopsBackend(BackendDetails):
    """ExecuTorch finds this class, and the runtime's half, by its name."""

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        *nodes, output = edge_program.graph.nodes
        constants = constant_inputs(edge_program)
        layer = Layer.of(aten_copy(nodes, output.all_input_nodes, constants), constants)
        return PreprocessResult(layer.encode(constants), debug_handle_map={})
