"""Detects writes to the tensors whose values a trace has folded into its constants.

A write through `.data` does not bump a tensor's version counter, so the memory itself is compared.
"""

import warnings

import torch
from torch import Tensor

from qops.quantizer import internals
from qops.quantizer.runtime import checks
from qops.quantizer.warning import QuantizationWarning


def _bytes(tensor: Tensor) -> Tensor:
    """The memory that `tensor` spans, with no copy."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8)


class _Compared:
    """Memory on the host, by label, and what it held at first. Tracers do not see it being read."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.look()
        self.contents = list(map(bytes, self.memory))

    def look(self) -> None:
        self.memory = [_bytes(each).numpy().data for each in self.tensors.values()]

    def changed(self) -> str | None:
        # Unlike `==`, this compares a view's bytes at the speed of memory.
        same = list(map(bytes.startswith, self.contents, self.memory))
        return None if all(same) else list(self.tensors)[same.index(False)]


def _is_idle(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.current_stream(device).query()


class _Mirrored:
    """Tensors on one GPU. An ordinary write shows in a version counter, and any other in a copy.

    A call waits for that copy only if the GPU has nothing else to do. Otherwise a later call
    compares it.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        counted = {label: each for label, each in tensors.items() if not each.is_inference()}
        self.versions = [(label, t, internals.version_of(t)) for label, t in counted.items()]
        self.sources = list(map(_bytes, tensors.values()))
        self.verdict: str | None = None
        self.device = self.sources[0].device
        with torch.inference_mode(False):
            mirror = torch.cat(self.sources).cpu()
            self.mirror = mirror.pin_memory() if self.device.type == "cuda" else mirror
        parts = self.mirror.split(list(map(len, self.sources)))
        self.arrived = _Compared(dict(zip(tensors, parts, strict=True)))

    def changed(self) -> str | None:
        for label, tensor, version in self.versions:
            if internals.version_of(tensor) != version:
                return label
        is_capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if self.verdict or is_capturing or torch.compiler.is_exporting():
            return self.verdict
        if missed := self.arrived.changed():
            self.verdict, note = missed, f"a recent call missed a write through {missed}.data"
            warnings.warn(note, QuantizationWarning, stacklevel=2)
        elif _is_idle(self.device):
            self.mirror.copy_(torch.cat(self.sources))
            self.verdict = self.arrived.changed()
        else:
            self.mirror.copy_(torch.cat(self.sources), non_blocking=True)
        return self.verdict


class FoldedTensors:
    """Watches `tensors`, by their labels, on any devices."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors, self.addresses = tensors, list(map(Tensor.data_ptr, tensors.values()))
        devices: dict[torch.device | None, dict[str, Tensor]] = {None: {}}
        for label, tensor in tensors.items():
            is_here = tensor.is_cpu and "cpu" not in checks.ASYNCHRONOUS
            devices.setdefault(None if is_here else tensor.device, {})[label] = tensor
        self.on_host = _Compared(devices.pop(None))
        self.on_devices = list(map(_Mirrored, devices.values()))

    def changed(self) -> str | None:
        """The label of a tensor that has changed, or None."""
        if (addresses := list(map(Tensor.data_ptr, self.tensors.values()))) != self.addresses:
            for (label, tensor), new, old in zip(
                self.tensors.items(), addresses, self.addresses, strict=True
            ):
                if new != old and not (label in self.on_host.tensors and tensor.is_cpu):
                    return label
            # The memory may have moved with its values intact, as in `share_memory_`.
            self.addresses = addresses
            self.on_host.look()
        on_devices = filter(None, map(_Mirrored.changed, self.on_devices))
        return self.on_host.changed() or next(on_devices, None)
