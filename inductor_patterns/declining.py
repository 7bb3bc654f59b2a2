"""How a pattern refuses a chain, with a reason that `explain` shows to the user."""

from typing import Any

import torch
from torch.fx import Node

from inductor_patterns import internals
from qops.graphs.nodes import value


class Declined(Exception):
    """A pattern does not fit. The message is the reason that the user reads."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def constant(argument: Any, name: str) -> Any:
    """Returns `argument` as a compile-time number or list of numbers, or raises `Declined`.

    A symbolic integer is specialized to its traced value.
    """
    if isinstance(argument, list | tuple):
        return [constant(element, name) for element in argument]
    if not isinstance(argument, Node):
        return argument
    held = value(argument)
    require(
        isinstance(held, int | torch.SymInt) and not internals.depends_on_data(held),
        f"its {name} is computed at run time; pass a constant",
    )
    return int(held)
