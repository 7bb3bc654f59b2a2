"""Finds out whether an input is so far beyond the calibrated ranges that the result is wrong."""

from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from qops.quantizer import closeness, names
from qops.quantizer.copies import cloned, unseen
from qops.quantizer.nodes import DEQUANTIZE_OPS, QUANTIZE_OPS
from qops.quantizer.warning import listed

_CLIPPED = 0.03  # Of a tensor's norm, which is an error of 30 dB.


class _Run(Interpreter):
    def __init__(self, module: GraphModule, rounds: bool) -> None:
        super().__init__(module)
        self.rounds, self.clipped = rounds, list[Node]()

    def run_node(self, node: Node) -> Any:
        if node.target in (QUANTIZE_OPS[0].default, DEQUANTIZE_OPS[0].default):
            value, scale, zero_point, low, high, _ = self.fetch_args_kwargs_from_env(node)[0]
            if value.is_floating_point():
                if not self.rounds:
                    return value
                kept = value.clamp((low - zero_point) * scale, (high - zero_point) * scale)
                if (value - kept).norm() > _CLIPPED * value.norm():
                    self.clipped.append(node.all_input_nodes[0])
        return super().run_node(node)


def findings(module: GraphModule, owner: torch.nn.Module, inputs: list[Any]) -> list[str]:
    """Compares the graph with itself on unrounded activations, so it needs no float model."""

    def result(run: _Run) -> list[Any]:
        with unseen(owner):
            return [cloned(run.run(*cloned(inputs), enable_io_processing=False))]

    found = result(rounded := _Run(module, True))
    if not (rounded.clipped and (faults := closeness.faults(result(_Run(module, False)), found))):
        return []
    labels = [names.label(node) for node in rounded.clipped[:4]]
    return [
        f"this input is beyond the ranges that calibration saw, first at {listed(labels)}, and so "
        f"{faults[0]}. Calibrate on inputs like it."
    ]
