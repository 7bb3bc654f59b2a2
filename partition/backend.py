"""The ahead-of-time half of the delegate."""

from executorch.backends.transforms.utils import get_param_tensor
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
        names = constant_inputs(edge_program)
        constants = {n.name: get_param_tensor(edge_program, n) for n in nodes if n.name in names}
        layer = Layer.of(aten_copy(nodes, output.all_input_nodes), names)
        return PreprocessResult(layer.encode(constants), debug_handle_map={})
