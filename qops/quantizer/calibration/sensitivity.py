"""Measures how much noise in each channel of a value reaches the model's results."""

from collections.abc import Container, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Graph, Node

from qops.graphs.nodes import packet, tensor_of
from qops.quantizer.calibration.marking import MarkedGraph, Run
from qops.quantizer.copies import cloned, unseen
from qops.quantizer.graph.marks import CHANGING, is_mark
from qops.quantizer.graph.weights import input_of
from qops.quantizer.internals import pytree

aten = torch.ops.aten

_STEPS = (aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign)  # Their gradient is zero.
# Give up beyond this many activations, since a backward pass takes several times their memory.
_MOST_VALUES = 2**27


class _TooLarge(RuntimeError):
    pass


def _smooth_results(graph: Graph) -> set[Node]:
    """The graph's outputs, with each discrete one replaced by the floats that it comes from."""
    found = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        value = tensor_of(node) if node in found else None
        if value is not None and (packet(node) in _STEPS or not value.is_floating_point()):
            found.remove(node)
            found.update(node.all_input_nodes)
    return found


class _Tapping(Run):
    """Runs a graph, and taps the `wanted` marks and layers' inputs to take gradients there."""

    def __init__(self, marked: MarkedGraph, wanted: Container[Node]) -> None:
        super().__init__(marked)
        self.wanted, self.taps, self.values = wanted, list[tuple[Node, Tensor]](), 0
        self.ends, self.results = _smooth_results(marked.graph), list[Any]()
        self.writes = any(CHANGING in node.meta for node in marked.graph.nodes)

    def _tap(self, node: Node, value: Tensor) -> Tensor:
        value = value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
        self.taps.append((node, value))
        return value

    def _value(self, node: Node) -> Any:
        # Detach, so that an in-place write cannot tie the model's tensor into autograd's graph.
        if node.op == "get_attr":
            return pytree.tree_map_only(Tensor, Tensor.detach, super().run_node(node))
        if is_mark(node):
            value = self.env[node.all_input_nodes[0]]
            self.values += value.numel() * value.requires_grad
            if self.values > _MOST_VALUES:
                raise _TooLarge
            return self._tap(node, value) if node in self.wanted else value
        if node not in self.wanted:
            return super().run_node(node)
        # Tap the input for this layer alone, so that its gradient leaves out other readers.
        shared = self.env[x := input_of(node)]
        self.env[x] = self._tap(node, shared.clone() if self.writes else shared)
        value, self.env[x] = super().run_node(node), shared
        return value

    def run_node(self, node: Node) -> Any:
        value = self._value(node)
        if node in self.ends:
            self.results.append(value)
        return value


def _spread(result: Tensor) -> Tensor:
    """The norm of `result` around its mean. A common offset, as logits have, is not signal."""
    return (result - result.mean()).norm() if result.numel() > 1 else result.norm()


def measure(
    marked: MarkedGraph, inputs: list[Any], trailing: Mapping[Node, int | None]
) -> dict[Node, Tensor]:
    """For each channel, the share of the results' energy that noise of variance 1 there would add.

    The estimate comes from one backward pass in a random direction. A node with no finite gradient
    is left out.

    Args:
        trailing: The marks and layers to measure, each with the number of dimensions that follow
            its channel axis, or with None for one figure for the whole tensor.
    """
    runner, random = _Tapping(marked, trailing), torch.Generator().manual_seed(0)
    # If the model mutates tensors, autograd must save copies of them for the backward pass.
    copying = saved_tensors_hooks(lambda each: each.detach().clone(), lambda each: each)
    kept = copying if runner.writes else nullcontext()
    with unseen(marked.captured.model), torch.enable_grad(), kept:
        try:
            runner.run(*cloned(inputs))
            leaves = pytree.tree_leaves(runner.results)
            results = [y for y in leaves if torch.is_tensor(y) and y.requires_grad]
            directions = [
                torch.randn(y.shape, generator=random, device="cpu").to(y) / _spread(y.detach())
                for y in results
            ]
            taps = [value for _, value in runner.taps]
            gradients = torch.autograd.grad(results, taps, directions, materialize_grads=True)
        except (RuntimeError, IndexError, ValueError):
            # An op may have no derivative, or index samples that this smaller batch lacks.
            return {}
    found = {}
    for (node, _), each in zip(runner.taps, gradients, strict=True):
        rows = each[None] if (at := trailing[node]) is None else each.movedim(-1 - at, 0)
        found[node] = rows[..., None].flatten(1).norm(dim=1).double().square() / len(results)
    return {node: each for node, each in found.items() if each.isfinite().all()}
