"""Picks the trace for each call of a quantized module, and makes one when none fits."""

import threading
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch._dynamo.comptime import comptime
from torch.utils import _pytree as pytree

from qops.quantizer import closeness, names, rehearsal
from qops.quantizer.capture import Untraceable, capture, in_float32
from qops.quantizer.copies import duplicate, unseen
from qops.quantizer.finish import tidy
from qops.quantizer.options import Options
from qops.quantizer.places import is_literal
from qops.quantizer.result import clipping, compiling
from qops.quantizer.result.floats import Spare, rebuilt
from qops.quantizer.result.trace import Trace
from qops.quantizer.signature import Binder, Call
from qops.quantizer.transplant import transplant
from qops.quantizer.warning import QuantizationWarning, listed

MOST_TRACES = 32
CHECKS = 4
_LARGEST_CHECKED = 2**21  # The check runs unfused, which a large image may not fit in memory.

_PARTS: weakref.WeakValueDictionary[str, "Part"] = weakref.WeakValueDictionary()
_TRACING = threading.RLock()  # Export patches globals.


@dataclass(eq=False)
class Part:
    """A module that was traced whole: the model, or a piece of one that does not trace.

    Attributes:
        first: The calibrated trace, which defines the state dict.
        held: The names of the tensors that `first` reads.
        stack: The path and type of this module and of each one around it.
        fixed: Whether sizes are built into each trace.
        skeleton: The float module without its weights, where its code is at hand.
        stale: Whether other weights were loaded since the spares were taken.
        version: Of its state dict.
        options: What it was quantized with, to do so again for a state dict of another version.
        checks: At how many more sizes the first call is checked for clipping.
    """

    first: Trace
    binder: Binder
    held: list[str]
    spares: dict[str, Spare]
    stack: list[tuple[str, str]]
    fixed: bool
    device: torch.device
    dtype: torch.dtype = torch.float32
    skeleton: nn.Module | None = None
    stale: bool = False
    version: int = 1
    options: Options | None = None
    checks: int = 0
    checked: set[Any] = field(init=False, default_factory=set)
    owner: nn.Module = field(init=False)
    floats: nn.Module | None = field(init=False, default=None)
    refused: set[str] = field(init=False, default_factory=set)

    def attach(self, owner: nn.Module) -> None:
        self.owner, self.token = owner, uuid.uuid4().hex
        _PARTS[self.token] = self
        for trace in self.traces():
            trace.attach(owner)

    def traces(self) -> Iterator[Trace]:
        trace: Trace | None = self.first
        while trace is not None:
            yield trace
            trace = trace.next

    def relink(self, others: list[Trace]) -> None:
        """Sets the traces that follow the first, of which the latest are kept."""
        chain = [self.first, *others[1 - MOST_TRACES :]]
        for trace, following in zip(chain, [*chain[1:], None], strict=True):
            trace.attach(self.owner)
            trace.next = following

    def find(self, call: Call) -> tuple[Trace, list[Any]] | None:
        named = self.binder.name(*call)
        trace: Trace | None = self.first
        while trace is not None:
            inputs = trace.form.inputs_for(self.binder, named)
            if inputs is not None:
                return trace, inputs
            trace = trace.next
        return None

    def call(self, owner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _prepare_while_compiling(self.token, (args, kwargs))
        found = self.find((args, kwargs))
        if found is None:
            if not self._extend_outside_graph((args, kwargs)):
                return self._run_in_float((args, kwargs))
            found = self.find((args, kwargs))
        assert found is not None
        trace, inputs = found
        if not torch.compiler.is_compiling() and self.checks:
            self._check_ranges(trace, inputs)
        kind = self.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return self._cast(trace.run(owner, inputs))
        return self._cast(trace.run(owner, inputs))

    def _cast(self, result: Any) -> Any:
        if self.dtype == torch.float32:
            return result
        return pytree.tree_map(
            lambda t: t.to(self.dtype) if getattr(t, "dtype", None) == torch.float32 else t, result
        )

    def float_module(self) -> nn.Module:
        assert self.skeleton is not None
        return rebuilt(self.skeleton, self.owner, self.spares, self.device)

    def require_fresh(self, purpose: str) -> None:
        if self.stale:
            raise RuntimeError(
                f"{purpose} needs float weights that a state dict does not hold. "
                "Store the model with qops.save in place of state_dict()."
            )

    def in_float(self) -> nn.Module:
        if not all(spare.is_held for spare in self.spares.values()):
            self.require_fresh("A call that cannot be traced")
        if self.floats is None:
            self.floats = self.float_module().to(self.dtype)
        return self.floats

    @torch.compiler.disable
    def _run_in_float(self, call: Call) -> Any:
        return self.in_float()(*call[0], **call[1])

    @torch.compiler.disable
    def _extend_outside_graph(self, call: Call) -> bool:
        self.binder.signature.bind(*call[0], **call[1])
        if self.skeleton is None or torch.compiler.is_exporting():
            needs = self.first.form.needs(self.binder, self.binder.name(*call))
            remedy = "Call it once on such inputs before exporting it."
            if self.skeleton is None:
                remedy = "To trace others it needs its architecture: qops.load(file, model)."
            raise ValueError(f"the quantized model was traced for inputs with {needs}. {remedy}")
        return self.extend(call)

    @torch.compiler.disable
    def _check_ranges(self, trace: Trace, inputs: list[Any]) -> None:
        tensors = list(filter(torch.is_tensor, inputs))
        if all(map(_holds_values, tensors)) and sum(map(torch.numel, tensors)) <= _LARGEST_CHECKED:
            shapes = tuple(value.shape for value in tensors)
            if shapes not in self.checked:
                self.checks, self.checked = self.checks - 1, {*self.checked, shapes}
                _apart(clipping.findings, trace.module, self.owner, inputs)

    def extend(self, call: Call, genuine: bool = True) -> bool:
        """Makes sure of a trace for `call`, if it traces. Raises what the float module would."""
        _apart(self._extend, call, genuine)
        return self.serves(call)

    def serves(self, call: Call) -> bool:
        return self.find(call) is not None

    def _extend(self, call: Call, genuine: bool) -> list[str]:
        kinds = [getattr(leaf, "shape", type(leaf)) for leaf in pytree.tree_leaves(call)]
        key = repr((list(call[1]), kinds))
        if key in self.refused or self.serves(call):
            return []
        model = self.float_module()
        call = in_float32(
            model, pytree.tree_map_only(torch.Tensor, torch.detach, call), self.dtype
        )[1]
        with unseen(model):
            expected = rehearsal.run(duplicate(model), call)
        try:
            module, form = capture(model, call, False if self.fixed else None, first=False)
        except Untraceable as reason:
            self.refused = {*list(self.refused)[:1000], key}
            return [f"this call of the quantized model runs in float: {reason}"]
        names.nest(module.graph, self.stack)
        own, left = transplant(module, self.first.module.graph, set(self.held).__contains__)
        if not all(map(is_literal, own)):
            self.require_fresh("This call takes a branch that")
        tidy(module.graph, self.device)
        trace = Trace(module.graph, form, own)
        self.relink([*list(self.traces())[1:], trace])

        notes = []
        if left:
            notes.append(f"this call takes a branch on which {listed(left)} stay in float")
        if genuine and not self.stale and self.device.type != "meta":
            with unseen(self.owner):
                found = rehearsal.run(trace.module, (tuple(pytree.tree_leaves(call)), {}))
            faults = closeness.faults([expected], [found])
            notes += [f"on a branch that calibration did not take, {fault}" for fault in faults]
        return notes


def _holds_values(value: torch.Tensor) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value) or torch.jit.is_tracing()
    return type(value) is torch.Tensor and not (value.is_meta or is_wrapped)


def _apart(work: Callable[..., list[str]], *args: Any) -> None:
    """Warns of what `work` finds, in a thread that is free of the caller's and Dynamo's modes."""
    with _TRACING, ThreadPoolExecutor(1) as thread:
        notes = thread.submit(work, *args).result()
    for note in notes:
        warnings.warn(note, QuantizationWarning, stacklevel=3)


def _prepare(context: Any) -> None:
    part = _PARTS[context.get_local("token").as_python_constant()]
    example = compiling.example(context.get_local("call"))
    # Asked here, since in code that PyTorch 2.11's Dynamo traces it is always true.
    if example is None or torch.compiler.is_exporting():
        return
    call, genuine = example
    if not part.serves(call) and part.skeleton is not None:
        with suppress(Exception):  # The graph then breaks, and the real call raises it.
            part.extend(call, genuine)
    if genuine and part.checks and (found := part.find(call)):
        part._check_ranges(*found)


def _prepare_while_compiling(token: str, call: Call) -> None:
    """Traces a new branch while Dynamo traces, so that it is no graph break."""
    comptime(_prepare)
