"""Has Inductor's code call the kernels directly, since the dispatcher would double a call."""

from collections.abc import Callable
from typing import Any

from inductor_patterns import internals
from qops.ops.schema import OPS


def _write_call(node: Any, write: Callable[[Any], None]) -> None:
    node.python_kernel_name += ".direct"
    write(internals.call_line(node))


def register() -> None:
    for op in OPS:
        internals.set_python_codegen(op.overload, _write_call)
