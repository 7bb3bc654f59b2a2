"""Removes the batch norms and the constant multiplies and adds that follow a layer.

They become a per-channel scale and shift, which `apply` folds into the layer's scales and bias, so
the weight need not be quantized again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qops.graphs.nodes import argument, packet, readers
from qops.quantizer.graph.marks import stored_shape
from qops.quantizer.graph.ops import CONVS, TRANSPOSED
from qops.quantizer.graph.weights import constants, evaluate

aten = torch.ops.aten

FOLDS_INTO = (*CONVS, aten.linear, *TRANSPOSED)


@dataclass(frozen=True)
class Affine:
    """The per-channel `result × scale + shift` that follows a layer.

    Attributes:
        trailing: How many dimensions of the result follow its channel axis.
        steps: The names of the nodes that it replaces.
    """

    scale: Tensor
    shift: Tensor
    trailing: int
    steps: tuple[str, ...]

    def __call__(self, result: Tensor) -> Tensor:
        shape = [-1] + [1] * self.trailing
        return torch.addcmul(self.shift.view(shape), result, self.scale.view(shape))


def _step(
    user: Node, end: Node, channel: int, fixed: set[Node], fetch: Callable[[str], Any]
) -> tuple[Tensor, Tensor] | None:
    """The per-channel scale and shift that `user` applies to `end`, or None if it does more."""
    others, shape = [node for node in user.all_input_nodes if node is not end], stored_shape(end)
    if not others or not fixed.issuperset(others) or not (count := shape[channel]):
        return None
    if user.target is aten.batch_norm.default and channel == 1 and not argument(user, 5):
        gain, shift, mean, variance = evaluate(user.args[1:5], fetch)
        scale = (variance + argument(user, 7)).rsqrt() * (1 if gain is None else gain)
        return scale, (0 if shift is None else shift) - mean * scale
    if user.target in (aten.mul.Tensor, aten.add.Tensor) and not user.kwargs:
        value, trailing = evaluate(others[0], fetch), len(shape) - 1 - channel
        if not torch.is_tensor(value) or value.dtype != torch.float32 or value.ndim > len(shape):
            return None
        along_channels = value.ndim > trailing and value.shape[-1 - trailing] == count
        if value.numel() == 1 or (along_channels and value.numel() == count):
            value = value.flatten().expand(count)
            if user.target is aten.mul.Tensor:
                return value, torch.zeros_like(value)
            return torch.ones_like(value), value
    return None


def fold(
    graph: Graph, fetch: Callable[[str], Any], stays: Callable[[Node], bool], device: torch.device
) -> dict[Node, Affine]:
    """Erases the foldable nodes from `graph`, and returns the `Affine` that each layer absorbs.

    Args:
        fetch: Returns the value of a `get_attr` target.
        stays: True for a node that must be kept. Folding stops there.
    """
    fixed, found = constants(graph), dict[Node, Affine]()
    for layer in [node for node in graph.nodes if packet(node) in FOLDS_INTO]:
        weights = [arg for arg in layer.args[1:3] if arg is not None]
        if layer in fixed or not fixed.issuperset(weights) or len(stored_shape(weights[0])) < 2:
            continue
        end, rank, trailing = layer, len(stored_shape(layer)), len(stored_shape(weights[0])) - 2
        channel = rank - 1 - trailing
        while len(users := readers(end)) == 1:
            user = users[0]
            if packet(user) is aten.permute and not stays(user):
                end, channel = user, [dim % rank for dim in argument(user, 1)].index(channel)
                continue
            if stays(user) or (step := _step(user, end, channel, fixed, fetch)) is None:
                break
            scale, shift = (each.to(device) for each in step)  # A scalar may lie on the CPU.
            steps: tuple[str, ...] = (user.name,)
            if earlier := found.get(layer):
                scale, shift = earlier.scale * scale, earlier.shift * scale + shift
                steps = earlier.steps + steps
            found[layer] = Affine(scale, shift, trailing, steps)
            user.replace_all_uses_with(end)
            graph.erase_node(user)
    return found
