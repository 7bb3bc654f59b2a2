"""Detects writes to the tensors whose values a trace has folded into its constants.

A write through `.data` does not bump a tensor's version counter, so the memory itself is watched.
"""

import functools
import weakref
from collections.abc import Container
from typing import ClassVar

import torch
from torch import Tensor

from qops.quantizer import internals
from qops.quantizer.messages import LOGGER
from qops.quantizer.process import TRACING
from qops.quantizer.runtime import checks
from qops.spec import gpus


def _bytes(tensor: Tensor) -> Tensor:
    """The memory that `tensor` spans, with no copy."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8)


class _OnHost:
    """Tensors whose memory each call compares. Tracers do not see it being read."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self._look()
        self.contents = list(map(bytes, self.memory))

    def _look(self) -> None:
        self.addresses = list(map(Tensor.data_ptr, self.tensors.values()))
        self.memory = [_bytes(each).numpy().data for each in self.tensors.values()]

    def changed(self) -> str | None:
        if list(map(Tensor.data_ptr, self.tensors.values())) != self.addresses:
            if gone := [label for label, each in self.tensors.items() if not each.is_cpu]:
                return gone[0]
            self._look()  # The memory may have moved with its values intact, as in `share_memory_`.
        # Unlike `==`, this compares a view's bytes at the speed of memory.
        same = list(map(bytes.startswith, self.contents, self.memory))
        return None if all(same) else list(self.tensors)[same.index(False)]


@functools.cache
def _say_once(message: str) -> None:
    LOGGER.warning(message)


_EXPOSED = (
    "Something took the address of a quantized model's tensor, as torch.save does. Each call "
    "now waits for the GPU, to see whether that tensor has changed. A deepcopy does not wait."
)
_OUTSIDE = (
    "A quantized model reads {!r} from outside itself, so each call waits for the GPU, to see "
    "whether that tensor has changed. As a buffer of the model, it would need no wait."
)
_CAPTURED = (
    "A CUDA graph capture cannot wait to see whether {!r} has changed, so it takes the quantized "
    "model's own code in place of its trace."
)


class _OnGpu:
    """Tensors on one GPU, where a comparison has to wait for all earlier work.

    So their memory is marked, and compared only once a mark has gone. No call renews a mark, since
    that is unsafe while another thread uses the tensor. The tensors labelled `outside` get no mark,
    since another library may already hold their addresses.
    """

    living: ClassVar[weakref.WeakSet["_OnGpu"]] = weakref.WeakSet()

    def __init__(self, tensors: dict[str, Tensor], outside: Container[str]) -> None:
        self.tensors, self.sources = tensors, list(map(_bytes, tensors.values()))
        self.addresses = list(map(internals.address_of, tensors.values()))
        self.contents = torch.cat(self.sources)
        self.outside = next((label for label in tensors if label in outside), None)
        self.verdict: str | None = None
        self.suspect: str | None = None  # It has lost a mark since the last comparison.
        with TRACING:
            for other in _OnGpu.living:  # It may share a tensor whose mark is about to be renewed.
                other.suspect = other.doubt()
            _OnGpu.living.add(self)
        for each in self.sources if self.outside is None else ():
            internals.mark_memory(each)

    def _unmarked(self) -> str | None:
        marks = list(map(internals.is_memory_marked, self.sources))
        return None if all(marks) else list(self.tensors)[marks.index(False)]

    def doubt(self) -> str | None:
        """The label of a tensor that only a comparison can clear, or None."""
        return self.outside or self.suspect or self._unmarked()

    def _compare(self) -> str | None:
        with internals.unseen_by_tracers():
            if torch.equal(now := torch.cat(self.sources), self.contents):
                return None
            parts = (now != self.contents).split(list(map(len, self.sources)))
            return next(k for k, part in zip(self.tensors, parts, strict=True) if part.any())

    def changed(self) -> str | None:
        for (label, tensor), address in zip(self.tensors.items(), self.addresses, strict=True):
            if internals.address_of(tensor) != address:
                return label
        if self.verdict or (doubt := self.doubt()) is None:
            return self.verdict
        if gpus.is_capturing(self.contents):
            _say_once(_CAPTURED.format(doubt))
            return doubt
        self.verdict, self.suspect = self._compare(), None
        if self.verdict is None and self.doubt():
            _say_once(_OUTSIDE.format(self.outside) if self.outside else _EXPOSED)
        return self.verdict


class FoldedTensors:
    """Watches `tensors`, by their labels, on any devices. `outside` labels those of no model."""

    def __init__(self, tensors: dict[str, Tensor], outside: Container[str] = ()) -> None:
        devices: dict[torch.device | None, dict[str, Tensor]] = {None: {}}
        for label, tensor in tensors.items():
            is_here = tensor.is_cpu and "cpu" not in checks.ASYNCHRONOUS
            devices.setdefault(None if is_here else tensor.device, {})[label] = tensor
        self.on_host = _OnHost(devices.pop(None))
        self.on_gpus = [_OnGpu(each, outside) for each in devices.values()]

    def changed(self) -> str | None:
        """The label of a tensor that has changed, or None."""
        return self.on_host.changed() or next(filter(None, map(_OnGpu.changed, self.on_gpus)), None)
