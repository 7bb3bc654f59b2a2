"""Copies of the user's model, which is itself never run or changed."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.utils import _pytree as pytree

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`'s and the data-parallel wrappers."""
    while isinstance(model, (*_PARALLEL, OptimizedModule)):
        model = model._orig_mod if isinstance(model, OptimizedModule) else model.module
    return model


def duplicate(model: nn.Module, swaps: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, in which the objects whose ids are in `swaps` are replaced."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        # deepcopy refuses computed tensors, such as the weight that weight_norm leaves.
        for value in chain(vars(module).values(), module._buffers.values()):
            if torch.is_tensor(value) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo | (swaps or {}))


def eval_copy(model: nn.Module) -> nn.Module:
    twin = duplicate(unwrapped(model))
    # Models merge weights and clear caches in eval(). Exported ones refuse the call.
    with suppress(NotImplementedError):
        twin.eval()
    for module in twin.modules():
        module.training = False
        module._compiled_call_impl = None
        for name, child in module._modules.items():
            if isinstance(child, OptimizedModule):
                module._modules[name] = unwrapped(child)
    for parameter in twin.parameters():
        # A copy of TorchScript has parameters that are no leaves.
        parameter.requires_grad_(False) if parameter.is_leaf else parameter.detach_()
    return twin


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer, under each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict(chain(parameters, model.named_buffers(remove_duplicate=False)))


def precision(model: nn.Module) -> torch.dtype:
    found = (t.dtype for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
    return next(found, torch.float32)


def cloned(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


@contextmanager
def unseen(model: nn.Module) -> Iterator[None]:
    """Puts back the model's buffers and the random state, so that calls leave no mark."""
    # Codes are the bulk of a quantized model, and nothing writes to them.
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
