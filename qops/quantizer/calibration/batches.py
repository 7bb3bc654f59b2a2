"""Turns the user's example data, in any of its accepted forms, into calls of a model."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from qops.quantizer.copies import precision
from qops.quantizer.internals import pytree
from qops.quantizer.tracing.signature import Call
from qops.quantizer.tracing.stand_ins import PACKED
from qops.quantizer.watching import Visit, tensors_in


def _accepts(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(model.forward).bind_partial(*args, **kwargs)
    except TypeError:
        return False
    return True


def batches(model: torch.nn.Module, data: Any, name: str) -> Iterable[Any]:
    """`data` as an iterable of batches, even if it is a single one. `name` is for messages."""
    if isinstance(data, torch.Tensor | Mapping | PackedSequence):
        return [data]
    if isinstance(data, tuple) and data and torch.is_tensor(data[0]) and _accepts(model, *data):
        return [data]
    if isinstance(data, str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"{name} must be an iterable of batches, not {type(data).__name__}")
    return data


def _call(model: torch.nn.Module, batch: Any, name: str) -> Call:
    """A batch as arguments of `forward`, less the items it has no parameter for, such as labels."""
    if isinstance(batch, PackedSequence):
        raise ValueError(PACKED)
    if isinstance(batch, Mapping):
        call: Call = (), {k: v for k, v in batch.items() if _accepts(model, **{k: v})}
    else:
        args = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        while args and not _accepts(model, *args):
            args = args[:-1]
        call = args, {}
    try:
        inspect.signature(model.forward).bind(*call[0], **call[1])
    except TypeError as error:
        raise TypeError(f"{name} does not fit the model's forward: {error}") from None
    if not list(tensors_in(call)):
        raise TypeError(f"{name} holds no tensor: it is a {type(batch).__name__}")
    return call


def visits(model: torch.nn.Module, data: Iterable[Any], name: str) -> Iterator[Visit]:
    """Each batch as a call on the model's device. Raises if there is none, or on NaN."""
    weight = next(chain(model.parameters(), model.buffers()), None)
    dtype, empty = precision(model), True

    def fitted(value: torch.Tensor) -> torch.Tensor:
        cast = value.dtype in (torch.float32, torch.float16, torch.bfloat16)
        device = value.device if weight is None else weight.device
        return value.detach().to(device, dtype if cast else value.dtype, copy=True)

    for index, batch in enumerate(data):
        call = _call(model, batch, f"{name} batch {index}")
        tensors = list(tensors_in(call))
        if not any(value.numel() for value in tensors):
            continue
        empty = False
        for value in tensors:
            # Allow -inf, which attention masks hold. It is refused only if an observer sees it.
            if value.is_floating_point() and not (value < torch.inf).all():
                raise ValueError(f"{name} batch {index} holds NaN or inf")
        # The tensors are copied, since the model may write to its input.
        yield Visit("", pytree.tree_map_only(torch.Tensor, fitted, call))
    if empty:
        raise ValueError(f"{name} is empty: it needs at least one batch of the model's inputs")
