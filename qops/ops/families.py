"""The ATen ops that each qops op replaces.

The quantizer, the graph rewrites, the ExecuTorch delegate and the docs all read these families, so
they agree on what runs in int8. Each op declares its own with `Op.replaces`.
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
    """ATen overloads that the same pattern rewrites and the same rule quantizes.

    Attributes:
        targets: The overloads.
        runs_as: The name of the qops op that replaces them.
        role: The key of their quantization rules in `qops/quantizer/planning/rules.py`. If it is
            empty, the quantizer quantizes nothing for them.
        obstacle: Says why a particular node cannot be replaced.
        coordinates: The indices of arguments that hold positions in an image. 256 levels cannot
            address a large image, so nothing is quantized on the way from a layer to these.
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


# An ATen op that belongs to two families takes the first quantization rule that fits it.
FAMILIES: list[Family] = []


def overloads(names: str) -> tuple[Any, ...]:
    """The ATen overloads for space-separated `names`, such as "conv2d add.Tensor".

    A bare name means its `.default` overload, and `name.*` means both `.default` and `.vec`.
    """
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
    """The reason to refuse a dot product of `length` terms, or None if it cannot overflow."""
    if (terms := example(length)) <= MAX_REDUCTION:
        return None
    return f"it sums {terms} products, and more than {MAX_REDUCTION} could overflow int32"
