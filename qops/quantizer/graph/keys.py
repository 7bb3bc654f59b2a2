"""Gives each use of a value a stable name, which is its key in a recipe.

A name holds the module and op that read the value, and a hash of where that op's inputs come from,
back to the nearest layer. So it does not depend on the order of the model's lines, on their text or
on sizes. Stored recipes hold these names: if the naming changed, their values would silently stay
in float.
"""

import hashlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from qops.graphs.nodes import packet, tensor_of
from qops.quantizer import internals
from qops.quantizer.graph import names, ops
from qops.quantizer.graph.marks import CHANGING, SHAPE, USES, tensor_inputs
from qops.quantizer.graph.weights import constants

aten = torch.ops.aten

# These ops do not affect the names of the uses after them, since they are not in every trace of a
# model: export sometimes leaves one out, and a model may pad only at some sizes.
_IGNORED = (
    *ops.VIEWS,
    *ops.CASTS,
    aten.alias,
    aten.detach,
    aten.lift_fresh_copy,
    aten.batch_norm,
    aten.pad,
)
_WEIGHT_POSITIONS = dict.fromkeys(ops.LAYERS, 1) | {aten.addmm: 2, aten.embedding: 0}


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def _op(node: Node) -> str:
    return getattr(packet(node), "__name__", str(node.target)).strip("_")


def _holds_tensors(node: Node) -> bool:
    return any(map(torch.is_tensor, internals.pytree.tree_leaves(node.meta.get("val"))))


def _constant(node: Node, origins: dict[Node, str], fetch: Callable[[str], Any]) -> str:
    """The origin of a node that does not depend on the model's input tensors."""
    if node.op == "get_attr":
        # Export names the tensor literals in `forward` by their order, so hash their contents.
        is_literal = "lifted_tensor" in str(node.target)
        return _digest(fetch(str(node.target)).tolist()) if is_literal else str(node.target)
    sources = [origins[source] for source in node.all_input_nodes if source in origins]
    if packet(node) in _IGNORED and len(sources) == 1:
        return sources[0]
    return _digest(_op(node), sources)


def annotate(graph: Graph, changing: set[Node], fetch: Callable[[str], Any]) -> None:
    """Sets `SHAPE`, `CHANGING` and `USES` in the nodes' `meta`, from export's fake tensors."""
    fixed, seen = constants(graph, changing), Counter[str]()
    # A value's origin is a hash of how it is computed from the nearest layer before it.
    origins: dict[Node, str] = {}
    depths: dict[Node, int] = {}  # How many layers lie before each value.

    def numbered(name: str) -> str:
        seen[name] += 1
        return f"{name}.{seen[name] - 1}"

    for node in graph.nodes:
        if (value := tensor_of(node)) is not None:
            node.meta[SHAPE] = [n if isinstance(n, int) else _fixed_size(n) for n in value.shape]
        if node in changing:
            node.meta[CHANGING] = True
        if node.op == "output":
            node.meta[USES] = [numbered(f"output@{origins[n]}") for n in tensor_inputs(node)]
            continue
        if not _holds_tensors(node):
            continue
        sources = [source for source in node.all_input_nodes if source in origins]
        if node in fixed or not sources:
            is_input = node.op == "placeholder"
            origins[node] = node.name if is_input else _constant(node, origins, fetch)
            depths[node] = -1 if node in fixed else 0
            continue
        # Follow only the input with the most layers before it, so that a change in a residual
        # stream does not rename all that comes after it.
        main = max(sources, key=lambda source: (depths[source], origins[source]))
        position = _WEIGHT_POSITIONS.get(packet(node))
        weight = None if position is None else node.args[position]
        numbers = [each for each in node.args if isinstance(each, float)]
        depths[node] = depths[main] + (weight in fixed)
        if weight in fixed:
            stem = origins[node] = _digest(names.kind(node), origins[weight])
        else:
            stem = _digest([origins[source] for source in sources], numbers)
            own = _digest(
                _op(node), origins[main], numbers, [origins[n] for n in sources if n in fixed]
            )
            # A constant factor or shift is ignored too, since it may be folded into the layer.
            is_affine = (
                packet(node) in (aten.mul, aten.add) and len(fixed.intersection(sources)) == 1
            )
            origins[node] = origins[main] if packet(node) in _IGNORED or is_affine else own
        name = numbered(f"{names.module_path(node)}:{_op(node)}@{stem}")
        node.meta[USES] = [f"{name}[{i}]" for i in range(len(tensor_inputs(node)))]


def _fixed_size(size: torch.SymInt) -> int | None:
    return int(size.node.expr) if size.node.expr.is_Integer else None
