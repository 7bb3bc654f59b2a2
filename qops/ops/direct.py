"""A fast path for repeated calls of an op on the CPU.

PyTorch takes about 0.3 µs to parse each argument of an op, and ours have up to 35. So a call's
non-tensor arguments are serialized once into a blob, a native program of one node. A call that
repeats them passes only that blob and its tensors.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack

from qops.native.blob import Writer, as_tensor
from qops.ops.replay import PLAIN_TENSORS, PLAIN_VALUES, Replay, is_watched

_MAX_BLOBS = 512  # For each op.

_LIBRARY = torch.library.Library("qops", "FRAGMENT")
_LIBRARY.define("_call(Tensor blob, Tensor[] tensors) -> Tensor")
_LIBRARY.impl("_call", torch.library.fallthrough_kernel, "Autograd")
CALL = torch.ops.qops._call.default._op


def must_see_ops() -> bool:
    """Whether a profiler, a mode or a tracer would miss an op that is called by its blob."""
    is_traced = _is_tracing() or _are_functorch_transforms_active()
    return bool(is_watched() or _len_torch_dispatch_stack() or is_traced)


def _blob(op: Any, replay: Replay, arguments: tuple[Any, ...]) -> Tensor:
    """Serializes a call of `op` as a program whose inputs are the call's tensors."""
    writer, given = Writer(), list(arguments)
    for i in replay.tensor_lists:
        given[i] = [writer.add("input", tensor.dtype) for tensor in given[i]]
    for i in replay.singles:
        given[i] = None if given[i] is None else writer.add("input", given[i].dtype)
    writer.add("output", writer.add_op(op, given), results=0)
    return as_tensor(writer.finish())


def shortcut(op: Any, replay: Replay, slowly: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A function that calls `op` by a cached blob, once it has seen the same arguments twice.

    It falls back to `slowly`, which dispatches `op` itself, for new arguments, for errors, and
    under modes, tracers and the profiler.
    """
    blobs: dict[Hashable, Tensor | None] = {}

    def call(arguments: tuple[Any, ...]) -> Tensor:
        if must_see_ops():
            return slowly(arguments)
        try:
            values, types, tensors = replay.split(arguments)
            key = values, types, *[tensor.dtype for tensor in tensors]
            if (blob := blobs.get(key)) is not None:
                return CALL(blob, tensors)
        except (TypeError, ValueError, AttributeError, NotImplementedError):
            key = None
        result = slowly(arguments)
        if key and all(each in PLAIN_TENSORS or each in PLAIN_VALUES for each in types):
            if len(blobs) >= _MAX_BLOBS:
                blobs.clear()
            # The first call only notes its key. So arguments that never repeat, such as a scale
            # computed from each image, do not pay for a blob.
            blobs[key] = _blob(op, replay, arguments) if key in blobs else None
        return result

    return call
