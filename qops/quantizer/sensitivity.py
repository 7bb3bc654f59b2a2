"""Measures how much noise in each channel of a value reaches the model's results."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils import _pytree as pytree

from qops.quantizer.copies import cloned, unseen
from qops.quantizer.nodes import is_observer

_MOST_VALUES = 2**27  # A gradient takes several times their memory.


class _TooLarge(RuntimeError):
    pass


class _Tapping(Interpreter):
    """Runs a prepared graph without its observers, and keeps what the named ones would see."""

    def __init__(self, module: GraphModule, names: Mapping[Any, int]) -> None:
        super().__init__(module)
        self.names, self.extra_traceback = names, False
        self.taps, self.values = list[tuple[Any, Tensor]](), 0

    def run_node(self, node: Node) -> Any:
        if node.op == "get_attr":  # A write to it must not tie the model's tensor to this gradient.
            return pytree.tree_map_only(Tensor, Tensor.detach, super().run_node(node))
        if not is_observer(node) or not node.args:
            return super().run_node(node)
        value = self.env[node.all_input_nodes[0]]
        self.values += value.numel() * value.requires_grad
        if self.values > _MOST_VALUES:
            raise _TooLarge
        if node.target in self.names:
            value = value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
            self.taps.append((node.target, value))
        return value


def measure(
    module: GraphModule, inputs: list[Any], trailing: Mapping[Any, int]
) -> dict[Any, Tensor]:
    """For each observer, the share of the results' energy that noise of variance 1 would add.

    It is estimated from one gradient in a random direction. Where none can be had, it is left out.
    `trailing` gives the number of dimensions that follow each observer's channels.
    """
    runner, random = _Tapping(module, trailing), torch.Generator().manual_seed(0)
    with unseen(module), torch.enable_grad():
        try:
            leaves = pytree.tree_leaves(runner.run(*cloned(inputs), enable_io_processing=False))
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
        name: each.movedim(-1 - trailing[name], 0)[..., None].flatten(1).double().square().sum(1)
        / len(results)
        for (name, _), each in zip(runner.taps, gradients, strict=True)
        if each.isfinite().all()
    }
