"""Detects changes to a module that make its traces invalid."""

from collections.abc import Container

import torch
from torch import Tensor, nn

from qops.quantizer import internals
from qops.quantizer.runtime.variables import variables_of
from qops.quantizer.runtime.weight import QuantizedWeight
from qops.quantizer.runtime.writes import FoldedTensors
from qops.quantizer.tracing.snapshot import ABSENT, Reads, Snapshot, is_same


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
        outside = {each.label: each.value for each in self.variables}
        leaves = snapshot.leaves | outside
        self.folded = FoldedTensors(
            {
                label: leaf
                for label, leaf in leaves.items()
                if type(leaf) in (Tensor, nn.Parameter) and id(leaf) not in live and leaf.numel()
                if leaf.layout == torch.strided and not (leaf.is_meta or leaf.dtype == torch.int8)
            },
            outside,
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
        label = self._changed_attribute() or self._changed_variable() or self.folded.changed()
        return label and f"{label!r} has changed since it was traced"

    def reason(self) -> str | None:
        """Why the traces cannot replace the module's code now (a hook or a change), or None."""
        if any(self.hook_tables):
            return next(f"{path!r} has a hook" for path, hooks in self.hooks if hooks)
        return self.change()
