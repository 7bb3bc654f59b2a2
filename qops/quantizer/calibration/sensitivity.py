"""Measures how much noise in each channel of a value reaches the model's results."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qops.quantizer.calibration.marking import MarkedGraph, Run
from qops.quantizer.copies import cloned, unseen
from qops.quantizer.graph.nodes import is_mark
from qops.quantizer.internals import pytree

_MOST_VALUES = 2**27  # A gradient takes several times their memory.


class _TooLarge(RuntimeError):
    pass


class _Tapping(Run):
    """Keeps the values at the marks that are asked for."""

    def __init__(self, marked: MarkedGraph, marks: Mapping[Node, int]) -> None:
        super().__init__(marked)
        self.marks, self.taps, self.values = marks, list[tuple[Node, Tensor]](), 0

    def run_node(self, node: Node) -> Any:
        if node.op == "get_attr":  # A write to it must not tie the model's tensor to this gradient.
            return pytree.tree_map_only(Tensor, Tensor.detach, super().run_node(node))
        if not is_mark(node):
            return super().run_node(node)
        value = self.env[node.all_input_nodes[0]]
        self.values += value.numel() * value.requires_grad
        if self.values > _MOST_VALUES:
            raise _TooLarge
        if node in self.marks:
            value = value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
            self.taps.append((node, value))
        return value


def measure(
    marked: MarkedGraph, inputs: list[Any], trailing: Mapping[Node, int]
) -> dict[Node, Tensor]:
    """For each mark, the share of the results' energy that noise of variance 1 would add.

    It is estimated from one gradient in a random direction. Where none can be had, it is left out.
    `trailing` gives the number of dimensions that follow each mark's channels.
    """
    runner, random = _Tapping(marked, trailing), torch.Generator().manual_seed(0)
    with unseen(marked.captured.model), torch.enable_grad():
        try:
            leaves = pytree.tree_leaves(runner.run(*cloned(inputs)))
            results = [y for y in leaves if torch.is_tensor(y) and y.requires_grad]
            directions = [
                torch.randn(y.shape, generator=random, device="cpu").to(y) / y.detach().norm()
                for y in results
            ]
            taps = [value for _, value in runner.taps]
            gradients = torch.autograd.grad(results, taps, directions, materialize_grads=True)
        except (RuntimeError, IndexError, ValueError):
            # Such as an op with no derivative, or an index into samples that were left out.
            return {}
    return {
        mark: each.movedim(-1 - trailing[mark], 0)[..., None].flatten(1).double().square().sum(1)
        / len(results)
        for (mark, _), each in zip(runner.taps, gradients, strict=True)
        if each.isfinite().all()
    }
