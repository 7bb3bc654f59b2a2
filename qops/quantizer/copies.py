"""Copies and inspects models. The quantizer never runs or changes the user's own instance."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from qops.quantizer import internals
from qops.quantizer.internals import pytree
from qops.quantizer.recipe import joined

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`'s and the data-parallel wrappers."""
    inner = model.module if isinstance(model, _PARALLEL) else internals.compiled_original(model)
    return model if inner is None else unwrapped(inner)


def duplicate(model: nn.Module, swaps: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, in which the objects whose ids are in `swaps` are replaced."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        # deepcopy refuses computed tensors, such as the weight that weight_norm leaves.
        for value in chain(vars(module).values(), internals.buffers_of(module).values()):
            if torch.is_tensor(value) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo | (swaps or {}))


def sharing_weights(model: nn.Module) -> nn.Module:
    """A copy that shares the parameters of `model`, for callers that do not write to them."""
    return duplicate(model, {id(each): each for each in model.parameters()})


def eval_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode, with frozen parameters and without compile or data-parallel wrappers."""
    twin = duplicate(unwrapped(model))
    # Some models merge weights or clear caches in eval(). Exported models refuse the call.
    with suppress(NotImplementedError):
        twin.eval()
    for module in twin.modules():
        module.training = False
        internals.undo_compile(module)
        for name, child in (children := internals.children_of(module)).items():
            if child is not None and internals.compiled_original(child) is not None:
                children[name] = unwrapped(child)
    for parameter in twin.parameters():
        # The parameters of a copied TorchScript module are not leaf tensors.
        parameter.requires_grad_(False) if parameter.is_leaf else parameter.detach_()
    return twin


def store_computed_weights(model: nn.Module) -> set[str]:
    """Bakes parametrizations, weight norm, spectral norm and pruning into plain parameters.

    Returns the names of those parameters.
    """
    found = set()
    for path, module in list(model.named_modules()):
        names = []
        if parametrize.is_parametrized(module):
            # PyTorch's own removal edits a class that the user's model shares with this copy.
            values = {name: getattr(module, name) for name in module.parametrizations}
            module.__class__ = parametrize.type_before_parametrizations(module)
            del module.parametrizations
            for name, value in values.items():
                module.register_parameter(name, nn.Parameter(value.detach(), False))
                names.append(name)
        before, _ = internals.hooks_of(module)
        for key, hook in list(before.items()):
            if isinstance(hook, WeightNorm | SpectralNorm | prune.BasePruningMethod):
                is_pruning = isinstance(hook, prune.BasePruningMethod)
                names.append(internals.pruned_name(hook) if is_pruning else hook.name)  # type: ignore[union-attr]
                hook.remove(module)
                del before[key]
        if names:
            module.requires_grad_(False)
            internals.drop_hooks_of_norms(module)
        found |= {joined(path, name) for name in names}
    return found


def tensors(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, under each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict(chain(parameters, model.named_buffers(remove_duplicate=False)))


def home_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the tensor `name`, and the tensor's name in it."""
    path, _, last = name.rpartition(".")
    return model.get_submodule(path), last


def device_of_model(model: nn.Module) -> torch.device:
    return next((t.device for t in tensors(model).values()), torch.device("cpu"))


def precision(model: nn.Module) -> torch.dtype:
    """The dtype of the model's first float tensor, or float32 if it has none."""
    found = (t.dtype for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
    return next(found, torch.float32)


def checksums(model: nn.Module) -> dict[str, float]:
    """The sum of each parameter, as a cheap way to notice that its values have changed."""
    return {name: float(t.float().sum().nan_to_num()) for name, t in model.named_parameters()}


def cloned(value: Any) -> Any:
    return pytree.tree_map_only(Tensor, torch.clone, value)


@contextmanager
def unseen(model: nn.Module) -> Iterator[None]:
    """Runs a block without gradients, then restores the model's buffers and the random state."""
    # Do not copy int8 weights: they are the bulk of a quantized model, and no call writes to them.
    saved = [(t, t.clone()) for t in model.buffers() if t.dtype != torch.int8]
    devices = {t.device for t in tensors(model).values() if t.is_cuda}
    try:
        with torch.random.fork_rng(devices), torch.no_grad():
            yield
    finally:
        with torch.no_grad():
            for buffer, values in saved:
                if not torch.equal(buffer, values):
                    buffer.copy_(values)
