"""Serializes FX nodes into the blob of a native program."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from inductor_patterns import internals
from inductor_patterns.chain import FUSED
from inductor_patterns.regions.links import source_of, spell
from inductor_patterns.targets import is_fused
from qops.graphs.nodes import arguments, dim_order, module_name, value
from qops.native.blob import Value, Writer
from qops.spec.values import NATIVE_DTYPES


def is_constant(node: Node, constants: Collection[str]) -> bool:
    """Whether `node` can be worked out from the placeholders named in `constants`."""
    if node.op == "placeholder":
        return node.name in constants
    target = internals.unwrapped(node.target)
    is_op = isinstance(target, internals.OpOverload) and target.namespace != "qops"
    is_fixed = is_op and torch.Tag.nondeterministic_seeded not in target.tags
    return (
        bool(constants)
        and (is_fixed or target is operator.getitem)
        and all(is_constant(source, constants) for source in node.all_input_nodes)
    )


def layer_name(node: Node) -> str:
    """The module name under which a profile shows `node`.

    The partitioner saves it in `meta["custom"]`, the only key that survives decomposition.
    """
    return node.meta.get("custom", {}).get(FUSED, [module_name(node)])[0]


class Encoder:
    """Writes one program. What depends only on `constants` is evaluated and stored in the blob."""

    def __init__(self, constants: dict[str, Tensor]) -> None:
        self._constants = constants
        self._writer = Writer()
        self._values: dict[Node, Any] = {}
        self.finish = self._writer.finish

    def is_constant(self, node: Node) -> bool:
        return is_constant(node, self._constants)

    def add_input(self, node: Node, *checks: Any) -> None:
        """Declares `node` as an input. A tensor's `checks` are `frozen`, `sizes`, `dim_order`."""
        held = value(node)
        if isinstance(held, Tensor) and held.dtype in NATIVE_DTYPES:
            self._values[node] = self._writer.add("input", held.dtype, *checks)
        else:
            self._values[node] = self._writer.add("number")

    def add_output(self, node: Node, *checks: Any) -> None:
        """Declares `node` as an output. Its `checks` are `dim_order` and `sizes`."""
        self._writer.add("output", self.add(node), *checks, results=0)

    def add(self, node: Node) -> Any:
        """Returns the program's value for `node`, writing the node and its inputs on first use.

        Raises `Declined` for an op that a program cannot hold.
        """
        if node not in self._values:
            self._values[node] = self._write(node)
        return self._values[node]

    def _evaluate(self, node: Node) -> Any:
        if node.op == "placeholder":
            return self._constants[node.name]
        args, kwargs = map_arg((node.args, node.kwargs), self._evaluate)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _write(self, node: Node) -> Any:
        if self.is_constant(node):
            held = self._evaluate(node)
            return self._writer.constant(held, dim_order(held)) if torch.is_tensor(held) else held
        if is_fused(node):
            given = map_arg(arguments(node), self.add)
            return self._writer.add_op(node.target, given, layer_name(node))
        if node.target is operator.getitem and is_fused(layer := node.all_input_nodes[0]):
            return Value(self.add(layer).index + node.args[1])
        links, result = spell(node), self.add(source_of(node))
        for op, *rest in links:
            result = self._writer.add(
                op, result, *map_arg(rest, self.add), module=module_name(node)
            )
        return result
