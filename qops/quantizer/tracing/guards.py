"""Turns export's shape guards into Python expressions over the sizes of a graph's inputs."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph

from qops.quantizer import internals

_TORCH = Path(torch.__file__).parent


class _Printer(internals.python_printer()):  # type: ignore[misc]
    """Prints each size symbol as its entry in `sources`, such as `x.shape[0]`."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[Any, str] = {}

    def _print_Symbol(self, symbol: Any) -> str:
        return self.sources[symbol]

    _print_Dummy = _print_Symbol

    def _print_Not(self, condition: Any) -> str:
        return f"(not ({self._print(condition.args[0])}))"


def _binds(guard: Any, idle: Container[str]) -> bool:
    """Whether `guard` limits the inputs that the graph is valid for.

    It does not if an op only tested a size against 1 to choose strides, since the op decides that
    again at run time.
    """
    file = Path(getattr(guard.sloc.framework_loc, "filename", ""))
    if not file.is_relative_to(_TORCH) or file.is_relative_to(_TORCH / "nn"):
        return True
    # PyTorch 2.11's pools ask whether a division is exact, and give the same size either way.
    if (function := guard.sloc.framework_loc.name) == "div_rtn" or function in idle:
        return False
    above_one = isinstance(guard.expr, sympy.Lt | sympy.Gt) and guard.expr.lts == 1
    return not (above_one or isinstance(guard.expr, sympy.Ne))


def conditions(graph: Graph, ranges: dict[Any, Any], idle: Container[str] = ()) -> list[str]:
    """The assumptions that tracing made about sizes. Each may rely on those before it.

    Args:
        ranges: The bounds on sizes that come from the user's `dynamic_shapes`.
        idle: The names of PyTorch functions whose guards do not matter, and are left out.
    """
    printer, found = _Printer(), []
    sizes: list[tuple[str, Any]] = [
        (f"{node.name}.shape[{dim}]", size.node.expr if isinstance(size, torch.SymInt) else size)
        for node in graph.find_nodes(op="placeholder")
        if isinstance(value := node.meta.get("val"), torch.Tensor)
        and (shape_env := value.fake_mode.shape_env)  # type: ignore[attr-defined]
        for dim, size in enumerate(value.shape)
    ]
    for source, size in sorted(sizes, key=lambda pair: not isinstance(pair[1], sympy.Symbol)):
        given = sympy.Dummy(integer=True)
        printer.sources[given] = source
        unknown = list(sympy.sympify(size).free_symbols - printer.sources.keys())
        if unknown == [size]:
            printer.sources[size] = source
            continue
        if len(unknown) == 1 and (step := size.coeff(unknown[0])).is_Integer and step:
            # Solve a size such as 8 * s for s. The user or the model asked for a multiple.
            start = printer.doprint(size - step * unknown[0])
            printer.sources[unknown[0]] = f"(({source} - ({start})) // {step})"
        found.append(sympy.Eq(given, size, evaluate=False))
    for size, bounds in ranges.items():
        found += [sympy.Ge(size, bounds.lower, evaluate=False)] if bounds.lower > 2 else []
        found += [sympy.Le(size, bounds.upper, evaluate=False)] if bounds.upper.is_Integer else []
    found += [shape_env.replace(guard.expr) for guard in shape_env.guards if _binds(guard, idle)]
    # Leave out conditions that are constant, or that are about strides or tensor values.
    kept = (c for c in found if c.free_symbols and c.free_symbols <= printer.sources.keys())
    return list(dict.fromkeys(map(printer.doprint, kept)))
