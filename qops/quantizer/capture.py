"""Traces a float model into a graph that takes any size the model allows."""

import copy
import warnings
from collections.abc import Iterator
from itertools import combinations, islice
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from qops.quantizer import recurrent
from qops.quantizer.batches import Call
from qops.quantizer.guards import add_guards

_MOST_TRIALS = 64


def _eval_copy(model: torch.nn.Module) -> torch.nn.Module:
    # deepcopy refuses computed tensors, such as the weight that weight_norm leaves on a module.
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach().clone() for t in attributes if torch.is_tensor(t) and not t.is_leaf}
    duplicate = copy.deepcopy(model, memo).requires_grad_(False)
    for module in duplicate.modules():
        module.training = False  # Exported modules refuse eval().
    return duplicate


def _widened(call: Call) -> Iterator[Call]:
    """Variants of `call` with leading dimensions of size 1 doubled, as many as possible first."""
    tensors = filter(torch.is_tensor, pytree.tree_leaves(call))
    units = {(t.shape, d): None for t in tensors for d in range(min(t.ndim, 2)) if t.shape[d] == 1}
    subsets = (chosen for n in range(len(units), 0, -1) for chosen in combinations(units, n))
    for chosen in islice(subsets, _MOST_TRIALS):

        def widen(t: torch.Tensor, chosen: tuple[Any, ...] = chosen) -> torch.Tensor:
            return t.repeat([1 + ((t.shape, d) in chosen) for d in range(t.ndim)])

        yield pytree.tree_map_only(torch.Tensor, widen, call)


@torch.no_grad()
def _runs(model: torch.nn.Module, call: Call) -> bool:
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, call)
    try:
        _eval_copy(model)(*args, **kwargs)
    except Exception:  # Models refuse a shape with every kind of error.
        return False
    return True


def capture(model: torch.nn.Module, call: Call) -> GraphModule:
    """Exports an eval-mode copy of `model`. The graph checks the sizes that it depends on."""
    for name, value in model.named_parameters():
        if value.is_floating_point() and value.dtype != torch.float32:
            raise TypeError(f"model must be float32, but {name} is {value.dtype}: call float()")
    # Tracing can pin a batch size of 1, and only the model knows which dimension is the batch.
    for wide in _widened(call):
        if _runs(model, wide) and _runs(module := _export(model, wide), call):
            return module
    return _export(model, call)


def _export(model: torch.nn.Module, call: Call) -> GraphModule:
    # Separate tensors, or one that is passed twice would be traced as a single input.
    call = pytree.tree_map_only(
        torch.Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), call
    )
    shapes = torch.export.ShapesCollection()
    for value in filter(torch.is_tensor, pytree.tree_leaves(call)):
        shapes[value] = [Dim.AUTO] * value.ndim
    with (
        # Inner sizes of 1 are not special.
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        recurrent.StandIns(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
        program = torch.export.export(_eval_copy(model), *call, dynamic_shapes=shapes)
    module = program.module(check_guards=False)
    module._forward_pre_hooks.clear()  # Export's checks, which add_guards replaces.
    recurrent.restore(module.graph)
    add_guards(module.graph)
    module.recompile()
    return module


def flat_inputs(module: GraphModule, call: Call) -> list[Any]:
    """The values of the placeholders of a captured graph."""
    return torch.fx._pytree.tree_flatten_spec(call, module._in_spec)
