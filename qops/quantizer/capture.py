"""Traces a float model into a graph that takes any size the model allows."""

import copy
import warnings
from typing import Any

import torch
from torch.export import Dim, _patches
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from qops.quantizer.batches import Call


def _eval_copy(model: torch.nn.Module) -> torch.nn.Module:
    # deepcopy refuses computed tensors, such as the weight that weight_norm leaves on a module.
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach().clone() for t in attributes if torch.is_tensor(t) and not t.is_leaf}
    duplicate = copy.deepcopy(model, memo).requires_grad_(False)
    for module in duplicate.modules():
        module.training = False  # Exported modules refuse eval().
    return duplicate


def capture(model: torch.nn.Module, call: Call) -> GraphModule:
    """Exports an eval-mode copy of `model`. The graph checks the sizes that it depends on."""
    for name, value in model.named_parameters():
        if value.is_floating_point() and value.dtype != torch.float32:
            raise TypeError(
                f"model must be float32, but {name} is {value.dtype}: use model.float()"
            )
    model = _eval_copy(model)
    shapes = torch.export.ShapesCollection()
    for value in filter(torch.is_tensor, pytree.tree_leaves(call)):
        shapes[value] = [Dim.AUTO] * value.ndim
    with (
        shape_config.patch(backed_size_oblivious=True),  # A size of 1 is not special.
        _patches.register_lstm_while_loop_decomposition(),  # Nor is a sequence's length.
        _patches.register_gru_while_loop_decomposition(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
        return torch.export.export(model, *call, dynamic_shapes=shapes).module()


def flat_inputs(module: GraphModule, call: Call) -> list[Any]:
    """The values of the placeholders of a captured graph."""
    return torch.fx._pytree.tree_flatten_spec(call, module._in_spec)  # type: ignore[arg-type]
