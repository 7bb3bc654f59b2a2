"""Detects changes to a module that make its traces invalid."""

from collections.abc import Container

import torch
from torch import Tensor, nn

from qops.quantizer import internals
from qops.quantizer.runtime.variables import variables_of
from qops.quantizer.runtime.weight import QuantizedWeight
from qops.quantizer.tracing.snapshot import ABSENT, Reads, Snapshot, is_same


def _memory(tensor: Tensor) -> memoryview:
    """The bytes of `tensor`, with no copy. Tracers do not see them being read."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8).numpy().data


class _Contents:
    """Detects writes to tensors whose values a trace has folded into its constants.

    A write through `.data` does not bump the version counter, so on the CPU the memory itself is
    compared.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.labels, self.tensors = list(tensors), list(tensors.values())
        self.on_cpu = [(k, t) for k, t in tensors.items() if t.is_cpu]
        self.counted = [(k, t) for k, t in tensors.items() if not (t.is_cpu or t.is_inference())]
        self.versions = [internals.version_of(t) for _, t in self.counted]
        self._look()
        self.contents = list(map(bytes, self.memory))

    def _look(self) -> None:
        """Records the tensors' addresses, and takes new views of their memory."""
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self.memory = [_memory(t) for _, t in self.on_cpu]

    def changed(self) -> str | None:
        """The label of a tensor that has changed, or None."""
        if (addresses := list(map(Tensor.data_ptr, self.tensors))) != self.addresses:
            for label, tensor, new, old in zip(
                self.labels, self.tensors, addresses, self.addresses, strict=True
            ):
                if new != old and (label not in dict(self.on_cpu) or not tensor.is_cpu):
                    return label
            self._look()  # The memory may have moved with its values intact, as in `share_memory_`.
        for (label, tensor), version in zip(self.counted, self.versions, strict=True):
            if internals.version_of(tensor) != version:
                return label
        # Unlike `==`, this compares a view's bytes at the speed of memory.
        same = list(map(bytes.startswith, self.contents, self.memory))
        return None if all(same) else self.on_cpu[same.index(False)][0]


class Watch:
    """Watches the attributes `reads` of `module` for changes, and its submodules for hooks.

    `live` has the ids of the tensors that the graphs read on each call. Writing to those is
    harmless.
    """

    def __init__(self, module: nn.Module, reads: Reads | None, live: Container[int]) -> None:
        self.module, self.reads = module, reads
        self.baseline = snapshot = Snapshot(module, reads)
        inner = [(path, each) for path, each in module.named_modules() if path]
        self.hooks = [(path, hooks) for path, each in inner for hooks in internals.hooks_of(each)]
        self.hooks += [("every module", hooks) for hooks in internals.GLOBAL_HOOKS if inner]
        self.hook_tables = [hooks for _, hooks in self.hooks]
        # A write to a quantized weight shows as a new codes tensor in its module.
        self.codes = {
            label: (leaf.stored, leaf.stored.codes)
            for label, leaf in snapshot.leaves.items()
            if isinstance(leaf, QuantizedWeight)
        }
        self.variables = variables_of(module, reads)
        leaves = snapshot.leaves | {each.label: each.value for each in self.variables}
        self.contents = _Contents(
            {
                label: leaf
                for label, leaf in leaves.items()
                if type(leaf) in (Tensor, nn.Parameter) and id(leaf) not in live and leaf.numel()
                if leaf.layout == torch.strided and not (leaf.is_meta or leaf.dtype == torch.int8)
            }
        )
        self._remember(snapshot, None)

    def _remember(self, snapshot: Snapshot, verdict: str | None) -> None:
        """Caches `verdict` with shallow copies of the module's dicts and lists.

        While those compare equal the verdict holds, which is much cheaper than a new snapshot.
        """
        filled = [each for each in snapshot.containers if each]
        empty = [each for each in snapshot.containers if not each]
        self.known = filled, [each.copy() for each in filled], empty, verdict

    def _changed_attribute(self) -> str | None:
        """The label of an attribute that is not what it was when traced, or None."""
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

    def _changed_variable(self) -> str | None:
        for label, read, value in self.variables:
            if not is_same(value, read()):
                return label
        return None

    def change(self) -> str | None:
        """A sentence that says what has changed, or None. Hooks do not count."""
        label = self._changed_attribute() or self._changed_variable() or self.contents.changed()
        return label and f"{label!r} has changed since it was traced"

    def reason(self) -> str | None:
        """Why the traces cannot replace the module's code now (a hook or a change), or None."""
        if any(self.hook_tables):
            return next(f"{path!r} has a hook" for path, hooks in self.hooks if hooks)
        return self.change()
