"""Finds the ops that other partitioners want to keep from being decomposed.

`to_edge_transform_and_lower` lets each partitioner in turn decompose all that it does not want
itself, so ours would take `linear` and `prelu` apart before XNNPACK saw them. Always keeping them
would fail when no partitioner takes them. ExecuTorch has no hook that lists the other partitioners,
so this module reads them from a local variable on the call stack.
"""

import inspect
from typing import Any

from executorch.exir.program import _program
from torch.export import ExportedProgram

_FUNCTION, _VARIABLE = "_gen_edge_manager_for_partitioners", "partitioners_for_program"


def partitioners_being_asked() -> list[Any]:
    """All partitioners of the method that ExecuTorch is decomposing, or [] at any other time."""
    code = getattr(inspect.unwrap(getattr(_program, _FUNCTION, None)), "__code__", None)  # type: ignore[arg-type]
    if code is None or _VARIABLE not in (*code.co_varnames, *code.co_cellvars):
        raise RuntimeError(
            f"qops does not support this ExecuTorch: it has no {_FUNCTION} with the variable "
            f"{_VARIABLE}, from which qops learns which ops the other partitioners want whole"
        )
    frame = inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame.f_locals[_VARIABLE] if frame else []


def wanted_by_others(program: ExportedProgram, ours: type) -> list[Any]:
    """The ops that partitioners of a class other than `ours` ask not to decompose."""
    others = [each for each in partitioners_being_asked() if not isinstance(each, ours)]
    return [op for other in others for op in other.ops_to_not_decompose(program)[0]]
