"""Notices when a module is no longer as it was when it was traced."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from qops.quantizer import internals
from qops.quantizer.runtime.weight import QuantizedWeight
from qops.quantizer.tracing.snapshot import ABSENT, Reads, Snapshot, is_same

_LARGEST_COMPARED = 2**13  # Of a larger tensor, about `_SAMPLES` values are.
_SAMPLES = 128


def _window(tensor: Tensor) -> Any:
    """Some or all of the memory of `tensor`, as an array that no tracer sees being read."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    flat = tensor.detach().as_strided((span,), (1,)).view(torch.uint8).numpy()
    if span <= _LARGEST_COMPARED:
        return flat
    return flat.reshape(span, -1)[:: span // _SAMPLES | 1]


class _Contents:
    """The values of tensors that a trace has folded into others. A write through `.data` raises no
    version, so on the CPU their memory is compared.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.labels, self.tensors = list(tensors), list(tensors.values())
        self.on_cpu = [(k, t) for k, t in tensors.items() if t.is_cpu]
        self.counted = [
            (k, t)
            for k, t in tensors.items()
            if not t.is_inference() and not (t.is_cpu and t.numel() <= _LARGEST_COMPARED)
        ]
        self.versions = [internals.version_of(t) for _, t in self.counted]
        self._look()
        self.contents = [window.tobytes() for window in self.windows]
        self.joined = self._read()

    def _look(self) -> None:
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self.windows = [_window(t) for _, t in self.on_cpu]
        self.dense = [window.data for window in self.windows if window.ndim == 1]
        self.sparse = [window for window in self.windows if window.ndim > 1]

    def _read(self) -> bytes:
        return b"".join([*self.dense, *(window.tobytes() for window in self.sparse)])

    def changed(self) -> str | None:
        if (addresses := list(map(Tensor.data_ptr, self.tensors))) != self.addresses:
            for label, tensor, new, old in zip(
                self.labels, self.tensors, addresses, self.addresses, strict=True
            ):
                if new != old and (label not in dict(self.on_cpu) or not tensor.is_cpu):
                    return label
            self._look()  # As after `share_memory_`, which changes no value.
        for (label, tensor), version in zip(self.counted, self.versions, strict=True):
            if internals.version_of(tensor) != version:
                return label
        if self._read() == self.joined:
            return None
        now = zip(self.on_cpu, self.windows, self.contents, strict=True)
        return next((label for (label, _), window, old in now if window.tobytes() != old), None)


class Watch:
    """Watches the attributes `reads` of `module`, and its submodules' hooks.

    `live` has the ids of the tensors whose contents the graphs read anew on each call.
    """

    def __init__(self, module: nn.Module, reads: Reads | None, live: Container[int]) -> None:
        self.module, self.reads = module, reads
        self.baseline = snapshot = Snapshot(module, reads)
        inner = [(path, each) for path, each in module.named_modules() if path]
        self.hooks = [(path, hooks) for path, each in inner for hooks in internals.hooks_of(each)]
        self.hooks += [("every module", hooks) for hooks in internals.GLOBAL_HOOKS if inner]
        self.hook_tables = [hooks for _, hooks in self.hooks]
        # A write to a rounded weight puts new codes into its module.
        self.codes = {
            label: (leaf.stored, leaf.stored.codes)
            for label, leaf in snapshot.leaves.items()
            if isinstance(leaf, QuantizedWeight)
        }
        self.contents = _Contents(
            {
                label: leaf
                for label, leaf in snapshot.leaves.items()
                if type(leaf) in (Tensor, nn.Parameter) and id(leaf) not in live and leaf.numel()
                if leaf.layout == torch.strided and not (leaf.is_meta or leaf.dtype == torch.int8)
            }
        )
        self._remember(snapshot, None)

    def _remember(self, snapshot: Snapshot, verdict: str | None) -> None:
        """Until one of the containers changes, comparing them stands for a new snapshot."""
        filled = [each for each in snapshot.containers if each]
        empty = [each for each in snapshot.containers if not each]
        self.known = filled, [each.copy() for each in filled], empty, verdict

    def _changed_attribute(self) -> str | None:
        filled, copies, empty, verdict = self.known
        # While export runs, comparing two tensors would add an op to its graph.
        is_tracing = torch.compiler.is_exporting()
        try:
            if not is_tracing and filled == copies and not any(empty):
                return verdict
        except (RuntimeError, ValueError, TypeError):  # Two tensors or arrays were compared.
            pass
        now = Snapshot(self.module, self.reads)
        pairs = [
            (k, self.baseline.leaves.get(k, ABSENT), now.leaves.get(k, ABSENT))
            for k in self.baseline.changes(now)
        ]
        pairs += [(label, old, stored.codes) for label, (stored, old) in self.codes.items()]
        verdict = next(
            (
                k
                for k, old, new in pairs
                if not (is_same(old, new) or internals.is_fake_of(new, old))
            ),
            None,
        )
        if not is_tracing:
            self._remember(now, verdict)
        return verdict

    def change(self) -> str | None:
        """What has changed, apart from hooks, as a sentence."""
        label = self._changed_attribute() or self.contents.changed()
        return label and f"{label!r} has changed since it was traced"

    def reason(self) -> str | None:
        """Why the traces do not stand for the module's code now, if they do not."""
        if any(self.hook_tables):
            return next(f"{path!r} has a hook" for path, hooks in self.hooks if hooks)
        return self.change()
