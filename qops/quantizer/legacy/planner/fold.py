"""Folds batch norms and other constants into a float graph's weights, as formats 1 and 2 need."""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qops.graphs.nodes import argument, operands, packet, readers, tensor_of
from qops.quantizer.graph import weights as graph_weights
from qops.quantizer.graph.weights import constants
from qops.quantizer.legacy.planner.normalize import is_idle_dropout, overwritten
from qops.quantizer.legacy.planner.rules import CONVS, TRANSPOSED

aten = torch.ops.aten

_LAYERS = (*CONVS, aten.linear, *TRANSPOSED)

# Keys of a node's `meta`.
FOLDED = "qops_folded"  # It is a weight that folding made.
ABSORBED = "qops_absorbed"  # What a layer has absorbed: each node's name and `Affine`.

Affine = tuple[torch.Tensor, torch.Tensor]


def evaluate(module: GraphModule, arg: Any) -> Any:
    return graph_weights.evaluate(arg, lambda name: operator.attrgetter(name)(module))


def _affine(
    module: GraphModule, layer: Node, end: Node, channel: int, fixed: set[Node]
) -> Affine | None:
    """The scale and shift for each channel, if that is all that the reader of `end` does."""
    user = readers(end)[0]
    others = [node for node in user.all_input_nodes if node is not end]
    if not others or not fixed.issuperset(others):
        return None
    result = end.meta["val"]
    trailing = result.ndim - 1 - channel
    ones = torch.ones(int(result.shape[channel]), device=result.device)

    if user.target is aten.batch_norm.default and channel == 1 and not argument(user, 5):
        gain, shift, mean, variance = evaluate(module, user.args[1:5])
        scale = (variance + argument(user, 7)).rsqrt() * (ones if gain is None else gain)
        return scale, (0 if shift is None else shift) - mean * scale
    if user.target in (aten.mul.Tensor, aten.add.Tensor) and not user.kwargs:
        if (like := tensor_of(others[0])) is None or like.dtype != result.dtype:
            return None
        value = evaluate(module, others[0])
        along_channels = value.ndim > trailing and value.shape[-1 - trailing] == len(ones)
        per_channel = value.numel() == 1 or (along_channels and value.numel() == len(ones))
        if per_channel and value.ndim <= result.ndim:
            value = value.flatten() * ones
            return (value, 0 * ones) if user.target is aten.mul.Tensor else (ones, value)
    return None


def store(module: GraphModule, layer: Node, role: str, value: torch.Tensor) -> Node:
    name = f"{layer.name}_{role}"
    while hasattr(module, name):
        name += "_"
    module.register_buffer(name, value)
    with module.graph.inserting_before(layer):
        node = module.graph.get_attr(name)
    node.meta["val"] = layer.meta["val"].fake_mode.from_tensor(value, static_shapes=True)
    node.meta[FOLDED] = True
    return node


def _absorb(
    module: GraphModule,
    layer: Node,
    fixed: set[Node],
    keep: set[Node],
    past_views: bool,
    computed: Container[str],
) -> None:
    weight, bias = evaluate(module, (layer.args[1], argument(layer, 2)))
    # What is computed from other weights is stored, so that no call repeats it.
    given = operands(layer, (1, 2))
    is_computed = [each.op != "get_attr" or each.target in computed for each in given]
    folded = past_views and any(is_computed)
    end = layer
    rank = layer.meta["val"].ndim
    channel = rank - 1 if packet(layer) is aten.linear else rank + 1 - weight.ndim
    while len(users := readers(end)) == 1:
        if past_views and packet(users[0]) is aten.permute:
            end, channel = users[0], [dim % rank for dim in argument(users[0], 1)].index(channel)
            continue
        if past_views and is_idle_dropout(users[0]) and users[0] not in keep:
            end = users[0]
            continue
        if users[0] in keep or (affine := _affine(module, layer, end, channel, fixed)) is None:
            break
        scale, shift = affine
        if packet(layer) in TRANSPOSED:  # [in, out / groups, ...]
            groups = argument(layer, 6)
            rows = scale.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
        else:
            rows = scale
        weight = weight * rows.view(*rows.shape, *[1] * (weight.ndim - rows.ndim))
        bias = shift if bias is None else bias * scale + shift
        layer.meta[ABSORBED].append((users[0].name, affine))
        users[0].replace_all_uses_with(end)
        module.graph.erase_node(users[0])
        folded = True
    if folded:
        named = {"weight": weight, "bias": bias}.items()
        stored = [
            None if t is None else store(module, layer, role, t.detach()) for role, t in named
        ]
        layer.args = (layer.args[0], *stored, *layer.args[3:])
    elif given[0].target in computed:  # So that it comes as late in the graph as its computing did.
        layer.update_arg(1, store(module, layer, "weight", weight.detach()))


@torch.no_grad()
def fold(module: GraphModule, keep: set[Node], past_views: bool, computed: Container[str]) -> None:
    """Folds batch norms and per-channel constants, other than `keep`, into the layer before.

    `computed` names the parameters that the traced model worked out from others in that release.
    """
    graph = module.graph
    fixed = constants(graph, overwritten(graph))
    for layer in [node for node in graph.nodes if packet(node) in _LAYERS]:
        weights = [arg for arg in layer.args[1:3] if arg is not None]
        if layer not in fixed and fixed.issuperset(weights) and weights[0].meta["val"].ndim > 1:
            _absorb(module, layer, fixed, keep, past_views, computed)
    graph.eliminate_dead_code()
    module.recompile()


def respell_norms(module: GraphModule, target: Any) -> None:
    """Sets the target of the batch norms that are left. torchao knows them by overload only."""
    for node in module.graph.nodes:
        if packet(node) is aten.batch_norm:
            node.target = target
    module.recompile()
