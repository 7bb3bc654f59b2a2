"""Makes a traced graph refuse inputs for which the model would have run other code.

torch.export's own checks live in a closure that cannot be pickled, and in a hook that
torchao's passes drop. These are plain nodes, which torch.compile turns into its guards.
"""

import operator
from pathlib import Path
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

_TORCH = Path(torch.__file__).parent


def _binds(guard: Any) -> bool:
    """False where an op only asked whether a size is 1 to choose strides, as it will again."""
    file = Path(getattr(guard.sloc.framework_loc, "filename", ""))
    if not file.is_relative_to(_TORCH) or file.is_relative_to(_TORCH / "nn"):
        return True
    above_one = isinstance(guard.expr, sympy.Lt | sympy.Gt) and guard.expr.lts == 1
    return not (above_one or isinstance(guard.expr, sympy.Ne))


def add_guards(graph: Graph) -> None:
    """Checks the sizes and plain arguments that tracing made assumptions about."""
    inputs = graph.find_nodes(op="placeholder")
    tracer = GraphAppendingTracer(graph)
    symbols: dict[Any, Any] = {}
    labels: dict[Any, Any] = {}
    conditions: list[Any] = []

    def require(holds: Any, condition: object) -> None:
        message = f"the quantized model was traced for inputs with {condition}"
        graph.call_function(torch._assert, (holds.node, message))

    with graph.inserting_before(inputs[-1].next):
        for node in inputs:
            value, proxy = node.meta.get("val"), Proxy(node, tracer)
            if isinstance(value, int | float | str):
                require(operator.eq(proxy, value), f"{node.name} == {value!r}")
            elif isinstance(value, torch.Tensor):
                shape_env = value.fake_mode.shape_env  # type: ignore[attr-defined]
                require(proxy.dim() == value.ndim, f"{node.name}.ndim == {value.ndim}")
                for dim, size in enumerate(value.shape):
                    traced = size.node.expr if isinstance(size, torch.SymInt) else size
                    is_new = isinstance(traced, sympy.Symbol) and traced not in symbols
                    symbol = traced if is_new else sympy.Dummy(integer=True)
                    symbols[symbol] = proxy.size(dim)
                    labels[symbol] = sympy.Symbol(f"{node.name}.shape[{dim}]", integer=True)
                    conditions.append(sympy.Eq(symbol, traced))
        conditions += [shape_env.replace(guard.expr) for guard in shape_env.guards if _binds(guard)]
        for condition in dict.fromkeys(conditions):
            # What is left out is settled, or concerns strides or values rather than sizes.
            if condition.free_symbols and condition.free_symbols <= symbols.keys():
                holds = sympy_interp(PythonReferenceAnalysis, symbols, condition)
                require(holds, _spell(condition.xreplace(labels)))


def _spell(condition: Any) -> str:
    if isinstance(condition, sympy.Rel):
        return f"{condition.lhs} {condition.rel_op} {condition.rhs}"
    return str(condition)
