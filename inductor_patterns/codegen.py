"""Has Inductor's code call the kernels directly, since the dispatcher would double a call."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from inductor_patterns import internals
from inductor_patterns.nodes import values
from qops.ops.schema import OPS


def _write_call(node: Any, write: Callable[[Any], None]) -> None:
    given = values((node.fx_node.args, node.fx_node.kwargs))
    facts = internals.tree_map_only(torch.Tensor, lambda t: [t.dtype, *t.shape], given)
    if any(isinstance(f, torch.SymInt | torch.SymFloat) for f in internals.tree_leaves(facts)):
        node.python_kernel_name += ".direct"
    else:
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()
        node.python_kernel_name += f".site({digest[:24]!r})"
    write(internals.call_line(node))


def register() -> None:
    for op in OPS:
        internals.set_python_codegen(op.overload, _write_call)
