"""Detects writes to the tensors whose values a trace has folded into its constants.

A write through `.data` does not bump a tensor's version counter, so the memory itself is watched.
"""

import functools

import torch
from torch import Tensor

from qops.quantizer import internals
from qops.quantizer.messages import LOGGER
from qops.quantizer.runtime import checks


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
def _say_that_calls_wait() -> None:
    LOGGER.warning(
        "Something took the address of a quantized model's tensor, as torch.save does. Each call "
        "now waits for the GPU, to see whether that tensor has changed. A deepcopy does not wait."
    )


class _OnGpu:
    """Tensors on one GPU, where a comparison has to wait for all earlier work.

    So their memory is marked, and compared only once a mark has gone. No call renews a mark, since
    that is unsafe while another thread uses the tensor.
    """

    # Counts the instances. A new one may have renewed the mark of a tensor that an old one shares.
    made = 0

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        counted = {label: each for label, each in tensors.items() if not each.is_inference()}
        self.versions = [(label, t, internals.version_of(t)) for label, t in counted.items()]
        self.tensors, self.sources = tensors, list(map(_bytes, tensors.values()))
        self.addresses = list(map(internals.address_of, tensors.values()))
        self.contents = torch.cat(self.sources)
        self.verdict: str | None = None
        for each in self.sources:
            internals.mark_memory(each)
        _OnGpu.made = self.made_when_compared = _OnGpu.made + 1

    def changed(self) -> str | None:
        for (label, tensor), address in zip(self.tensors.items(), self.addresses, strict=True):
            if internals.address_of(tensor) != address:
                return label
        is_marked = all(map(internals.is_memory_marked, self.sources))
        if self.verdict or (is_marked and self.made_when_compared == _OnGpu.made):
            return self.verdict
        is_capturing = self.contents.is_cuda and torch.cuda.is_current_stream_capturing()
        if is_capturing or torch.compiler.is_exporting():  # Neither can read a result.
            return next((k for k, t, old in self.versions if internals.version_of(t) != old), None)
        if not torch.equal(now := torch.cat(self.sources), self.contents):
            parts = (now != self.contents).split(list(map(len, self.sources)))
            self.verdict = next(k for k, p in zip(self.tensors, parts, strict=True) if p.any())
        elif not is_marked:
            _say_that_calls_wait()
        self.made_when_compared = _OnGpu.made
        return self.verdict


class FoldedTensors:
    """Watches `tensors`, by their labels, on any devices."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        devices: dict[torch.device | None, dict[str, Tensor]] = {None: {}}
        for label, tensor in tensors.items():
            is_here = tensor.is_cpu and "cpu" not in checks.ASYNCHRONOUS
            devices.setdefault(None if is_here else tensor.device, {})[label] = tensor
        self.on_host = _OnHost(devices.pop(None))
        self.on_gpus = list(map(_OnGpu, devices.values()))

    def changed(self) -> str | None:
        """The label of a tensor that has changed, or None."""
        return self.on_host.changed() or next(filter(None, map(_OnGpu.changed, self.on_gpus)), None)
