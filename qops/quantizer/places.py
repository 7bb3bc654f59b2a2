"""Identifies an op across traces of one model that took different branches."""

import hashlib
import operator
from collections import Counter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qops.quantizer import names
from qops.quantizer.nodes import constants
from qops.quantizer.normalize import overwritten

PLACE = "qops_place"


def is_literal(target: Any) -> bool:
    """Whether export named this attribute itself, for a tensor that `forward` makes."""
    return "lifted_tensor" in str(target)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def mark(module: GraphModule) -> None:
    """A place is a module, an op and either its weights or its source text, and then a count.

    Line numbers and file names are left out, since they differ between installations.
    """
    graph = module.graph
    fixed = constants(graph, overwritten(graph))
    digests: dict[Node, str] = {}
    seen = Counter[str]()
    for node in graph.nodes:
        if node.op == "get_attr" and is_literal(node.target):
            digests[node] = _digest(operator.attrgetter(node.target)(module).tolist())
        elif node in fixed:
            arguments = torch.fx.map_arg((node.args, node.kwargs), digests.__getitem__)
            digests[node] = _digest(str(node.target), arguments)
        elif isinstance(node.target, torch._ops.OpOverload):
            weights = [digests[arg] for arg in node.all_input_nodes if arg in fixed]
            line = (node.meta.get("stack_trace") or "").strip().rpartition("\n")[2].strip()
            place = _digest(names.kind(node), weights or line)
            node.meta[PLACE] = f"{place}.{seen[place]}"
            seen[place] += 1


def merge(layer: Node, folded: Node) -> None:
    """A layer that has absorbed an op matches only one that has absorbed the same."""
    layer.meta[PLACE] = f"{layer.meta.get(PLACE)}+{folded.meta.get(PLACE)}"
