"""Allocates results in the right memory format, and reshapes epilogues for the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from qops.ops.checks import check_qparams
from qops.spec.values import Epilogue, QParams, whole_words


def format_of(*tensors: Tensor) -> torch.memory_format:
    """Channels-last if eager would treat any of `tensors` as channels-last, or else contiguous."""
    if any(t.dim() == 4 and suggest_memory_format(t) == torch.channels_last for t in tensors):
        return torch.channels_last
    return torch.contiguous_format


def new_result(
    like: Tensor, shape: Sequence[int], out: QParams, memory_format: torch.memory_format
) -> Tensor:
    """Checks `out` and `memory_format`, and returns an empty result on the device of `like`."""
    check_qparams("out", out, like.device)
    if memory_format != torch.contiguous_format and (
        memory_format != torch.channels_last or len(shape) != 4
    ):
        raise ValueError(f"memory_format {memory_format} does not fit the shape {list(shape)}")
    return torch.empty(shape, dtype=out.dtype, device=like.device, memory_format=memory_format)


def with_padding(result: Tensor, word: int) -> tuple[Tensor, Tensor]:
    """An empty `result` with its channels padded to a multiple of `word`, and its unpadded view."""
    if word == 1:
        return result, result
    batch, channels, *sizes = result.shape
    shape = batch, whole_words(channels, word), *sizes
    whole = torch.empty(
        shape, dtype=result.dtype, device=result.device, memory_format=torch.channels_last
    )
    return whole, whole[:, :channels]


def expand_epilogue(epilogue: Epilogue, shape: Sequence[int], channels: int) -> Epilogue:
    """Broadcasts the residual to `shape` and the slope to `channels`, with no copy."""
    if epilogue.slope is not None:
        epilogue = replace(epilogue, slope=epilogue.slope.reshape(-1).expand(channels))
    return map_residual(epilogue, lambda residual: residual.expand(shape))


def map_residual(epilogue: Epilogue, view: Callable[[Tensor], Tensor]) -> Epilogue:
    """`epilogue`, with `view` applied to the data of its residual if it has one."""
    if epilogue.residual is None:
        return epilogue
    return replace(epilogue, residual=epilogue.residual.with_data(view(epilogue.residual.data)))


def pair(value: int | Sequence[int]) -> Sequence[int]:
    return value if isinstance(value, Sequence) else (value, value)
