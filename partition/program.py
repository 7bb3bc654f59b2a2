"""Turns a partition into the blob of a native program."""

from collections.abc import Collection
from typing import Any

from executorch.exir.tensor import dim_order_from_stride
from torch import Tensor
from torch.fx import Graph, Node

from inductor_patterns.chain import Chain
from inductor_patterns.declining import require
from inductor_patterns.operands import result_qparams, skip_copies
from inductor_patterns.regions.encoder import Encoder, is_constant
from inductor_patterns.regions.links import is_link
from inductor_patterns.registry import Pattern, Stage
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE, is_fused
from partition.defaults import default_configs, patterns_of
from partition.graphs import fuse_copy, fused_nodes
from qops.graphs.nodes import value
from qops.ops.pointwise import POINTWISE
from qops.spec.values import NO_EPILOGUE


def _convert(chain: Chain, x: Any, *_: Any) -> None:
    """Fuses a lone quantize or dequantize into a pointwise op, whatever reads it.

    The reader that made it worth taking may lie outside the partition, where patterns cannot see.
    """
    if chain.core.target in QUANTIZE:
        chain.out = result_qparams(chain.core)
    source = chain.operand(x if chain.core.target in QUANTIZE else chain.core, "input")
    chain.fuse(POINTWISE, source, None, NO_EPILOGUE)


_PATTERNS = [
    *(
        each
        for each in patterns_of(default_configs("x86_64"))
        if each.targets not in (QUANTIZE, DEQUANTIZE)
    ),
    Pattern(Stage.REQUANTIZE, QUANTIZE, _convert),
    Pattern(Stage.BOUNDARY, DEQUANTIZE[:3], _convert),
]


def _layout(node: Node) -> tuple[list[int], list[int]]:
    """A node's sizes, with -1 where dynamic, and the dim order that ExecuTorch will give it."""
    held = value(node)
    if not isinstance(held, Tensor):
        return [], []
    sizes = [size if isinstance(size, int) else -1 for size in held.shape]
    return sizes, list(dim_order_from_stride(held.stride()))


def fuse_partition(graph: Graph, constants: Collection[str]) -> None:
    """Fuses the rest of a partition's copy in place. Raises `Declined` if an op stays unfused."""
    fuse_copy(graph, _PATTERNS, lambda *_: None)
    calls = [node for node in graph.nodes if node.op == "call_function" and node.users]
    require(
        all(is_fused(node) or is_link(node) or is_constant(node, constants) for node in calls),
        "its chain does not fuse on its own; lower before decomposing",
    )


def encode(graph: Graph, constants: dict[str, Tensor]) -> bytes:
    """Fuses the copy of a partition in `graph`, and serializes it to a blob."""
    encoder = Encoder(constants)
    # Add the inputs first: fusing may erase a size that no op needs, but the caller still passes
    # it.
    for node in graph.find_nodes(op="placeholder"):
        if node.name not in constants:
            encoder.add_input(node, False, *_layout(node))
    output: Any = graph.output_node()
    layouts = [_layout(node) for node in output.args[0]]
    fuse_partition(graph, constants)
    # Add the ops in the graph's order, which keeps few values alive at once.
    for node in fused_nodes(graph):
        encoder.add(node)
    for node, (sizes, order) in zip(output.args[0], layouts, strict=True):
        # Skip a final copy, since the op before it can write the output's layout directly.
        encoder.add_output(skip_copies(node)[0], order, sizes)
    return encoder.finish()
