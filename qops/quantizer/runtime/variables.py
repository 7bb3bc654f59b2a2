"""Finds the variables outside a model that its code reads, whose values a trace has built in.

Those are globals and the variables of closures, and their settings such as `CONFIG["scale"]` or
`flags.threshold`. They are found in the bytecode, so a loaded model needs no record of them.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from qops.quantizer.tracing.snapshot import ABSENT, Reads, is_value, own_attribute

# Their own variables are no settings of a user's model.
_LIBRARIES = {"torch", "qops", *sys.stdlib_module_names}


class Variable(NamedTuple):
    label: str
    read: Callable[[], Any]
    value: Any


class _Names(NamedTuple):
    """What a function's code mentions, with that of the functions and comprehensions inside it."""

    loaded: frozenset[str]
    assigned: frozenset[str]  # Such a variable is the function's own state, like a cache.
    keys: frozenset[str]  # Attributes and strings, which may pick a setting out of a variable.


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> _Names:
    steps = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    own = _Names(
        frozenset(name for op, name in steps if op == "LOAD_GLOBAL"),
        frozenset(name for op, name in steps if op in ("STORE_GLOBAL", "STORE_DEREF")),
        frozenset(each for each in (*code.co_names, *code.co_consts) if isinstance(each, str)),
    )
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return _Names(*(frozenset().union(*sets) for sets in zip(own, *inner, strict=True)))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has been deleted.
        return ABSENT


def _reads(function: FunctionType) -> Iterator[tuple[str, Callable[[], Any]]]:
    names = _names(function.__code__)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = {
        name: functools.partial(function.__globals__.get, name, ABSENT) for name in names.loaded
    }
    found |= {name: functools.partial(_contents, cell) for name, cell in cells}
    for name in sorted(found.keys() - names.assigned):
        yield name, found[name]
        holder = found[name]()
        settings = holder if isinstance(holder, dict) else getattr(holder, "__dict__", None)
        if isinstance(settings, Mapping) and not isinstance(holder, nn.Module | Tensor):
            for key in sorted(key for key in names.keys if key in settings):
                yield f"{name}.{key}", functools.partial(settings.get, key)


def _methods(model: nn.Module, reads: Reads | None) -> Iterator[Any]:
    """What stands behind the attributes that were read, on each module and on its classes."""
    for path, module in model.named_modules():
        if reads is None or path in reads:
            for name in ("forward", *(reads[path] if reads else ())):
                yield own_attribute(module, name)
                yield from (vars(each).get(name) for each in type(module).__mro__)


def variables_of(model: nn.Module, reads: Reads | None) -> list[Variable]:
    """The numbers, strings and tensors that the methods in `reads`, or what they call, look up."""
    pending, seen, found = list(_methods(model, reads)), set(), []
    while pending:
        if not isinstance(function := pending.pop(), FunctionType | staticmethod | classmethod):
            continue
        function = inspect.unwrap(cast(Any, function))
        home = (getattr(function, "__module__", None) or "").partition(".")[0]
        if not isinstance(function, FunctionType) or function in seen or home in _LIBRARIES:
            continue
        seen.add(function)
        for label, read in _reads(function):
            pending.append(value := read())
            if is_value(value) or isinstance(value, Tensor):
                found.append(Variable(label, read, value))
    return found
