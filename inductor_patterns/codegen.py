"""Makes Inductor's generated code launch our Triton kernels directly.

Going through PyTorch's dispatcher would double the overhead of each call.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from inductor_patterns import internals
from qops.graphs.nodes import values
from qops.ops.program import PROGRAM
from qops.ops.providers import uses_triton
from qops.ops.schema import OPS
from qops.ops.walk import WALK


def _is_symbolic(value: Any) -> bool:
    leaves = internals.tree_leaves(value)
    return any(isinstance(leaf, torch.SymInt | torch.SymFloat) for leaf in leaves)


def _site(node: Any) -> str:
    """The `.site(...)` suffix that selects the cached launcher for this call's arguments.

    The site's name is a hash of all that is known at compile time. See `qops.ops.replay`.
    """
    given = values(node.fx_node.args)
    # Inductor may have chosen other strides than those of the graph's example values.
    layouts, is_fixed = internals.input_layouts(node)
    facts = internals.tree_map_only(torch.Tensor, lambda _: "tensor", given), layouts
    site = repr(hashlib.sha256(repr(facts).encode()).hexdigest()[:24])
    symbolic = tuple(i for i, argument in enumerate(given) if _is_symbolic(argument))
    return f".site({site}, {symbolic})" if symbolic or not is_fixed else f".site({site})"


def _write_call(node: Any, write: Callable[[Any], None]) -> None:
    if uses_triton(node.get_device()):
        node.python_kernel_name += _site(node)
    write(internals.call_line(node))


def register() -> None:
    """Registers the qops ops with Inductor as opaque calls, and sets how they are emitted."""
    internals.lower_as_call(PROGRAM)
    for op in (WALK, *(each.overload for each in OPS)):
        internals.lower_as_call(op)
        internals.set_python_codegen(op, _write_call)
