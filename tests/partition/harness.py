"""Lowers programs, and runs them in the real ExecuTorch runtime."""

from collections import Counter
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir._serialize import _deserialize_pte_binary
from executorch.runtime import Runtime

from partition import QopsPartitioner, load_runtime
from tests import pt2e
from tests.inductor_patterns.harness import AsModule
from tests.programs import layers_in

FIXTURES = {
    n: Path(__file__).with_name(f"every_op_v{n}.pte")
    for n in (1, 2, "2_more", "2_wide", "2_checked")
}

ROUTES = {
    "alone": lambda program, ours: to_edge_transform_and_lower(program, partitioner=[ours]),
    "before xnnpack": lambda program, ours: to_edge_transform_and_lower(
        program, partitioner=[ours, XnnpackPartitioner()]
    ),
    "decomposed": lambda program, ours: to_edge(program).to_backend(ours),
}


class Pte:
    """A serialized program. Calling it loads it once, and runs it."""

    def __init__(self, data):
        self.data, self._method = bytes(data), None
        program = _deserialize_pte_binary(self.data).program
        (plan,) = program.execution_plan
        self.backends = Counter(delegate.id for delegate in plan.delegates)
        self.kernels = {operator.name.split("::")[1] for operator in plan.operators}
        self.blobs = [
            bytes(program.backend_delegate_data[delegate.processed.index].data)
            for delegate in plan.delegates
            if delegate.id == "QopsBackend"
        ]
        self.ops = sum(map(layers_in, self.blobs), Counter())

    def __call__(self, *inputs):
        self._method = self._method or load(self.data)
        return self._method.execute(inputs)


def load(data):
    load_runtime()
    return Runtime.get().load_program(data).load_method("forward")


def lower(program, route="alone", configs=None, target="x86_64"):
    """The serialized program, and the partitioner's report."""
    ours = QopsPartitioner(configs) if configs else QopsPartitioner(target=target)
    return Pte(ROUTES[route](program, ours).to_executorch().buffer), ours.report


def quantize_for_xnnpack(model, calibration):
    return pt2e.quantize(pt2e.xnnpack(), model, calibration)


def export(function, *inputs, free_sizes=None):
    shapes = free_sizes and (tuple(free_sizes),)
    return torch.export.export(AsModule(function), inputs, dynamic_shapes=shapes)
