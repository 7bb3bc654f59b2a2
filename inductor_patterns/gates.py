"""Simplifies the gates with which an exported quantized model checks its inputs.

A gate multiplies an input by a 1 that cannot be computed if the input is out of range. That is for
runtimes that drop the assertion beside it: see `qops.quantizer.runtime.checks`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.editing import erase_unused, insert
from inductor_patterns.targets import aten
from qops.graphs.nodes import value
from qops.routes import LIMIT


@torch.library.custom_op("qops_delegate::checked", mutates_args=())
def _checked(x: Tensor, low: float, high: float, fault: str) -> Tensor:
    """Stands for a native program's node of the same name, until its partition is serialized."""
    if not ((low <= x) & (x <= high)).all():
        raise RuntimeError(fault)
    return x.clone()


_checked.register_fake(lambda x, *_: torch.empty_like(x))
CHECKED = torch.ops.qops_delegate.checked.default


def _limit(node: Node) -> Any:
    return node.meta.get("custom", {}).get(LIMIT)


def _gates(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """The last node of each gate that is not in place, with the input that it passes on."""
    for node in [each for each in graph.nodes if _limit(each)]:
        is_read = any(_limit(user) != _limit(node) for user in node.users)
        if is_read and node.target in (aten.mul.Tensor, aten.contiguous.default):
            x = node
            while _limit(x) == _limit(node):
                x = x.all_input_nodes[0]
            yield node, x


def open_gates(graph: Graph) -> None:
    """Removes the gates and keeps their assertions, for a program that PyTorch will run."""
    for gate, x in _gates(graph):
        gate.replace_all_uses_with(x)
    erase_unused(n for n in graph.nodes if _limit(n) and n.target is not internals.ASSERT)


def delegate_gates(graph: Graph) -> None:
    """Replaces each gate on floats or bytes, and its assertion, by the delegate's own check."""
    replaced = []
    for gate, x in _gates(graph):
        if value(gate).dtype in (torch.float32, torch.uint8):
            checked = insert(gate, CHECKED, x, *_limit(gate))
            checked.meta["custom"] = {}
            gate.replace_all_uses_with(checked)
            replaced.append(_limit(gate))
    erase_unused(node for node in graph.nodes if _limit(node) in replaced)
