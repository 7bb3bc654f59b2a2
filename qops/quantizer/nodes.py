"""Questions about the nodes of an exported graph."""

from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Defines the q and dq ops.
from torch.fx import Graph, Node

from qops.graphs.nodes import METADATA_OPS, argument, packet, tensor

aten = torch.ops.aten
_decomposed = torch.ops.quantized_decomposed

_SPANS = ("tensor", "channel", "token")
QUANTIZE_OPS: Any = tuple(getattr(_decomposed, f"quantize_per_{span}") for span in _SPANS)
DEQUANTIZE_OPS: Any = tuple(getattr(_decomposed, f"dequantize_per_{span}") for span in _SPANS)

# Keys of a node's `meta`.
SKIPPED = "qops_skipped"  # It stays in float.
WEIGHT = "qops_weight"  # The parameter that a layer's weight came from.
BIAS = "qops_bias"  # The parameter that its bias came from, before the gains.
FOLDED = "qops_folded"  # It is a weight that folding made.
GAINS = "qops_gains"  # The gains that its channels carry: their name, and the dimensions behind.
DIVIDED = "qops_divided"  # The gains that a layer's weight is divided by.
LIFTED = "qops_lifted"  # The gains that its weight is multiplied by.
EXACT = "qops_exact"  # Its weight before rounding, while an accuracy budget is being met.
INDICES = "qops_indices"  # It is an embedding that dequantizes the rows that it picks.
ROW = "qops_row"  # Its row of the state dict's activation parameters.


def unrounded(value: torch.Tensor, *_: Any) -> torch.Tensor:
    """Stands for a quantize or dequantize that is switched off, and keeps its arguments."""
    return value


def ungained(value: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """Stands for a multiplication by gains that are all 1."""
    return value


def is_observer(node: Any) -> bool:
    """In a prepared graph."""
    return isinstance(node, Node) and node.op == "call_module"


def adds_gains(node: Node) -> bool:
    """Whether `node` is a multiplication that gives a value other gains."""
    factor = node.args[1] if node.target in (aten.mul.Tensor, ungained) else None
    return isinstance(factor, Node) and factor.op == "get_attr" and is_gains(factor.target)


def is_gains(name: Any) -> bool:
    return str(name).startswith(GAINS)


def operands(node: Node, positions: tuple[int, ...]) -> list[Node]:
    """The nodes passed at `positions`, with lists opened."""
    found: list[Node] = []
    torch.fx.map_arg([node.args[i] for i in positions if i < len(node.args)], found.append)
    return found


def traced_shape(node: Node) -> list[int | None] | None:
    """The example's sizes, read without adding a guard, or None if `node` is no tensor."""
    # These were added after tracing.
    if packet(node) in (*QUANTIZE_OPS, *DEQUANTIZE_OPS, unrounded) or adds_gains(node):
        return traced_shape(node.all_input_nodes[0])
    value = tensor(node)
    if value is None:
        return None
    return [n.node.hint if isinstance(n, torch.SymInt) else n for n in value.shape]


def written(node: Node) -> list[Node]:
    """The arguments that `node` changes in place."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    found: list[Node] = []
    for i, spec in enumerate(node.target._schema.arguments):
        if spec.is_write:
            torch.fx.map_arg(argument(node, i), found.append)
    return found


def constants(graph: Graph, changing: set[Node]) -> set[Node]:
    """The nodes that depend on weights alone, given those whose memory is overwritten."""
    found: set[Node] = set()
    for node in graph.nodes:
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node.op not in ("get_attr", "call_function") or random or node in changing:
            continue
        if found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def reading_inputs(graph: Graph) -> set[Node]:
    """The nodes that depend on the inputs' values, and not only on their sizes."""
    found = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        name = getattr(packet(node), "__name__", "")
        blind = node.target in METADATA_OPS or name.endswith("_like") or name.startswith("new_")
        if not blind and found.intersection(node.all_input_nodes):
            found.add(node)
    return found
