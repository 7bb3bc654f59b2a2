"""What Dynamo runs for real, rather than traces, when it compiles the call of a `Part`."""

import warnings
import weakref
from functools import partial
from typing import Any

import torch

from qops import routes
from qops.quantizer import internals
from qops.quantizer.runtime.functions import runs_kernels
from qops.quantizer.runtime.tokens import OWNERS
from qops.quantizer.warning import QuantizationWarning


@internals.run_while_compiling
def reason_of(token: str) -> str | None:
    """Returns `Part.reason()` at compile time, and guards the compiled code on that answer."""
    reference, then = weakref.ref(part := OWNERS[token]), part.reason()

    def still_holds() -> bool:
        return (part := reference()) is not None and part.reason() == then

    internals.guard_compiled_code(still_holds, f"the quantized model's state: {then}")
    return then


def look_at_call(context: Any) -> None:
    """Checks the real arguments at compile time, and announces the call's route.

    A compile-time callback cannot return a value, so it leaves its result in `Part.findings`
    for `findings_of`.
    """
    token, call, guard = internals.shown(context)
    part = OWNERS[token]
    part.findings = None, bool(call) and not torch.compiler.is_exporting()
    for limit, value in part.limits.paired(part.binder.name(*call)) if call else ():
        is_broken = runs_kernels(value) and guard(value, limit.is_broken_by, limit.fault)
        if is_broken is None:
            part.findings = None, False
        elif is_broken:
            part.findings, in_float = (limit.fault, True), partial(part.in_float, limit.fault)
            escape = torch.compiler.disable(in_float, reason=limit.fault)
            part.escapes.setdefault(limit.fault, escape)
            return
    reason = part.reason()
    found = part.find(call) if reason is None and call else None
    reason = None if found else reason or part.misfit(call)
    if (heard := routes.HEARD.get()) is not None:
        heard[routes.Route(part.path, reason)] = None
    if torch.compiler.is_exporting() and found:
        found[0].prepare_export()
    elif torch.compiler.is_exporting():
        note = f"{reason}, so a strict export has float layers. Pass strict=False."
        warnings.warn(note, QuantizationWarning, stacklevel=2)


@internals.run_while_compiling
def findings_of(token: str) -> tuple[str | None, bool]:
    return OWNERS[token].findings
