"""The float module behind a quantized one, without the weights that the codes stand for."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from qops.graphs.nodes import packet
from qops.quantizer.copies import duplicate, tensors
from qops.quantizer.gains import times_inputs, times_outputs
from qops.quantizer.nodes import BIAS, DEQUANTIZE_OPS, DIVIDED, LIFTED, WEIGHT


@dataclass(frozen=True)
class Spare:
    """A tensor of the float module that no graph reads: `values` × `scales` × `factor`.

    A string names a tensor that the quantized module holds. `factor` undoes a folded norm. The
    input channels were divided by `gains`, and the output channels multiplied by `lifts`.
    """

    values: str | torch.Tensor
    scales: str | torch.Tensor | None = None
    axis: int = 0
    factor: torch.Tensor | None = None
    gains: str | None = None
    lifts: str | None = None

    @property
    def is_held(self) -> bool:
        """Whether it follows from the state dict."""
        return isinstance(self.values, str) and self.factor is None

    def get(self, owner: nn.Module) -> torch.Tensor:
        def fetch(part: Any) -> Any:
            return operator.attrgetter(part)(owner) if isinstance(part, str) else part

        values, scales = fetch(self.values), fetch(self.scales)
        if scales is None:
            return values if self.lifts is None else values / fetch(self.lifts)
        if self.factor is not None:
            scales = scales * self.factor.to(scales.device)
        if self.lifts is not None:
            scales = scales / fetch(self.lifts)
        weight = (values.movedim(self.axis, -1) * scales).movedim(-1, self.axis).contiguous()
        return weight if self.gains is None else times_inputs(weight, fetch(self.gains))


def _rows(value: torch.Tensor, axis: int) -> torch.Tensor:
    return value.movedim(axis, 0).flatten(1).float()


def _from_codes(weight: torch.Tensor, spare: Spare, held: dict[str, torch.Tensor]) -> Spare | None:
    codes, scales = held[str(spare.values)], held[str(spare.scales)]
    if codes.shape != weight.shape:
        return None
    if spare.gains:
        weight = times_inputs(weight, 1 / held[spare.gains])
    if spare.lifts:
        weight = times_outputs(weight, held[spare.lifts])
    exact, rounded = _rows(weight, spare.axis), _rows(codes, spare.axis) * scales[:, None]
    if ((exact - rounded).abs() <= 1.001 * scales[:, None]).all():
        return spare
    factor = ((exact * rounded).sum(1) / rounded.square().sum(1)).nan_to_num(0, 0, 0)
    return replace(spare, factor=factor)


def _rounded(weight: torch.Tensor) -> Spare:
    scales = (_rows(weight, 0).abs().amax(1) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return Spare((weight.movedim(0, -1) / scales).round().movedim(-1, 0).to(torch.int8), scales)


def find_spares(
    model: nn.Module, graph: Graph, held: dict[str, torch.Tensor], read: set[str]
) -> dict[str, Spare]:
    """`read` names what the float graph read, and `held` is what the int8 `graph` reads."""
    codes = {
        node.meta[WEIGHT]: Spare(
            weight.args[0].target,
            weight.args[1].target,
            weight.args[3],
            gains=node.meta.get(DIVIDED),
            lifts=node.meta.get(LIFTED),
        )
        for node in graph.nodes
        if WEIGHT in node.meta
        for weight in node.all_input_nodes
        if packet(weight) is DEQUANTIZE_OPS[1]
    }
    biases = {
        node.meta[BIAS]: Spare(node.args[2].target, lifts=node.meta[LIFTED])
        for node in graph.nodes
        if BIAS in node.meta
    }
    groups: dict[int, list[str]] = {}
    for name, value in (floats := tensors(model)).items():
        groups.setdefault(id(value), []).append(name)
    spares: dict[str, Spare] = {}
    for aliases in groups.values():
        value = floats[aliases[0]].detach()
        spare = next((Spare(name) for name in aliases if name in held), None)
        spare = spare or next((biases[name] for name in aliases if name in biases), None)
        for name in filter(codes.__contains__, aliases):
            spare = spare or _from_codes(value, codes[name], held)
        is_matrix = value.is_floating_point() and value.ndim > 1 and value.numel() > 0
        if spare is None and is_matrix and read.intersection(aliases):
            spare = _rounded(value)  # Its layer's codes were computed from it, and are held.
        spares |= {name: spare or Spare(value) for name in aliases if name not in held}
    return spares


def _refilled(model: nn.Module, values: dict[str, torch.Tensor]) -> nn.Module:
    swaps = {
        id(old): nn.Parameter(values[name], False)
        if isinstance(old, nn.Parameter)
        else values[name]
        for name, old in tensors(model).items()
    }
    return duplicate(model, swaps)


def skeleton_of(model: nn.Module) -> nn.Module:
    """A copy with no memory behind its parameters and buffers."""
    skeleton = _refilled(model, {name: t.detach().to("meta") for name, t in tensors(model).items()})
    for module in skeleton.modules():
        # The weight that weight_norm and pruning leave, and compute again on each call.
        if module._forward_pre_hooks and torch.is_tensor(vars(module).get("weight")):
            vars(module)["weight"] = vars(module)["weight"].to("meta")
    return skeleton


def rebuilt(
    skeleton: nn.Module, owner: nn.Module, spares: dict[str, Spare], device: torch.device
) -> nn.Module:
    """A float32 module that works, with the weights that `owner`'s codes stand for."""
    values = {
        name: spares.get(name, Spare(name)).get(owner).detach().to(device, copy=True)
        for name in tensors(skeleton)
    }
    return _refilled(skeleton, values)
