"""Finds groups of elementwise ops that are a function of one tensor, and so one lookup table."""

from collections.abc import Collection, Iterable

from torch.fx import Node

from qops.graphs.nodes import readers, tensor_of
from qops.ops.lookup import ELEMENTWISE


def inner_values(nodes: Iterable[Node], barred: Collection[Node]) -> set[Node]:
    """The intermediate values of such functions, which need no quantization of their own.

    `nodes` must be in graph order. The nodes in `barred` cannot be part of a function.
    """
    steps = [
        node
        for node in nodes
        if node.target in ELEMENTWISE and node not in barred
        if all(tensor_of(each) is not None for each in node.all_input_nodes)
    ]
    inner = set(steps)
    while True:
        # A value that is read outside its function is quantized, and becomes the input (the root)
        # of the functions after it. That can split those too, so repeat until nothing changes.
        roots: dict[Node, Node] = {}
        for node in steps:
            found = {roots.get(n, n) if n in inner else n for n in node.all_input_nodes}
            if len(found) == 1:
                roots[node] = found.pop()
        kept = {
            node
            for node in inner & roots.keys()
            if readers(node) and all(roots.get(user) is roots[node] for user in readers(node))
        }
        if kept == inner:
            return inner
        inner = kept
