"""The ATen ops that each qops op takes the place of.

The quantizer, the rewrites, the delegate and the manual all read these families, so they agree on
what runs in int8. Each op declares its own with `Op.replaces`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from qops.graphs.nodes import example
from qops.spec.limits import MAX_REDUCTION

# Gives the reason why a node cannot run in int8, or None if it can.
Obstacle = Callable[[Node], str | None]


@dataclass(frozen=True)
class Family:
    """ATen overloads that share a pattern and a way of rounding.

    Attributes:
        runs_as: The name of the qops op that takes their place.
        role: Which of the quantizer's rules they take, in `planning/rules.py`. Without a role,
            the quantizer rounds nothing for them.
        coordinates: The arguments that hold positions in an image. 256 levels cannot address a
            large image, so the quantizer rounds nothing on the way from a layer to these.
    """

    targets: tuple[Any, ...]
    runs_as: str
    role: str
    obstacle: Obstacle
    coordinates: tuple[int, ...]

    @property
    def packets(self) -> tuple[Any, ...]:
        """The ops without their overloads, such as `aten.conv2d`."""
        return tuple(dict.fromkeys(target.overloadpacket for target in self.targets))


# An op that stands in two families takes the first rule that fits it.
FAMILIES: list[Family] = []


def overloads(names: str) -> tuple[Any, ...]:
    """A name without an overload stands for the default, and `.*` for that and `.vec`."""
    found = []
    for name in names.split():
        op, _, overload = name.partition(".")
        wanted = ["default", "vec"] if overload == "*" else [overload or "default"]
        found += [getattr(getattr(torch.ops.aten, op), each) for each in wanted]
    return tuple(found)


def targets_of(op: str) -> tuple[Any, ...]:
    """The overloads that the qops op of this name can take the place of."""
    return tuple(target for each in FAMILIES if each.runs_as == op for target in each.targets)


def long_sum_obstacle(length: Any) -> str | None:
    if (terms := example(length)) <= MAX_REDUCTION:
        return None
    return f"it sums {terms} products, and more than {MAX_REDUCTION} could overflow int32"
