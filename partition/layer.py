"""Turns a partition into the one fused op that a blob holds."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from inductor_patterns.chain import Accept
from inductor_patterns.internals import statically_known_true
from inductor_patterns.nodes import Declined, require, value, values
from inductor_patterns.operands import skip_copies
from inductor_patterns.registry import PATTERNS, Pattern
from partition import blob
from partition.configs import QopsConfig, default_configs
from partition.graphs import fuse_copy, fused_nodes, is_constant, is_tensor
from qops.ops.layout import format_of
from qops.ops.schema import Op

OPS = {config.op.overload: config.op for config in default_configs()}


def patterns_of(configs: Iterable[QopsConfig]) -> list[Pattern]:
    wanted = {target for config in configs for target in config.replaces}
    return [pattern for pattern in PATTERNS if wanted.intersection(pattern.targets)]


def _evaluate(node: Node, constants: dict[str, Tensor]) -> Any:
    if node.op == "placeholder":
        return constants[node.name]
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: _evaluate(each, constants))
    target: Any = node.target
    return target(*args, **kwargs)


def _locate(node: Node, inputs: list[Node], constants: Collection[str]) -> Any:
    """The `Argument` that `node` stands for, or `node` itself if it is a constant."""
    if is_constant(node, constants):
        return node
    source, copies = skip_copies(node)
    # A pattern adds a copy where the layout decides which pixels an upsample reads.
    require(
        not copies or format_of(value(source)) == format_of(value(node)),
        "its input changes layout inside the chain; lower before decomposing",
    )
    for position, each in enumerate(inputs):
        sizes = isinstance(value(each), torch.SymInt) and not is_tensor(node)
        if each is source or (sizes and statically_known_true(value(each) == value(node))):
            return blob.Argument(position, value(each))
    raise Declined("an operand is reshaped or computed inside the chain; lower before decomposing")


@dataclass(frozen=True)
class Layer:
    """A call of `op`, in which each node is a constant that has yet to be evaluated."""

    op: Op
    arguments: Any
    result: blob.Argument

    @classmethod
    def of(cls, graph: Graph, constants: Collection[str], accept: Accept = blob.check) -> "Layer":
        """Fuses `graph`, which must then be one op, or else raises `Declined`."""
        results = graph.output_node().all_input_nodes
        require(len(results) == 1, "a value inside the chain has another reader")
        result = value(results[0])
        # Fusing may erase a size that the op does not need, but the caller still passes it.
        inputs = [each for each in graph.find_nodes(op="placeholder") if each.name not in constants]
        fuse_copy(graph, patterns_of(default_configs()), blob.check)
        node = skip_copies(graph.output_node().all_input_nodes[0])[0]
        require(
            fused_nodes(graph) == [node] and node.target in OPS,
            "its chain does not fuse on its own; lower before decomposing",
        )
        op = OPS[node.target]
        accept(op, op.unpack(values(node.args)))
        require(len(inputs) < blob.MAX_ARGUMENTS, "its chain has too many inputs")
        arguments = map_arg(node.args, lambda each: _locate(each, inputs, constants))
        return cls(op, arguments, blob.Argument(len(inputs), result))

    def encode(self, constants: dict[str, Tensor]) -> bytes:
        arguments = map_arg(self.arguments, lambda node: _evaluate(node, constants))
        return blob.encode(self.op, self.op.unpack(arguments), self.result)
