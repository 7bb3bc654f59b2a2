"""Maps each fused op back to its chain: the nodes of the edge program that it replaces.

A partitioner may not change the program, so fusion is tried on a copy of the graph.
"""

from collections.abc import Collection

import torch
from torch.fx import Node

from inductor_patterns.declining import require
from inductor_patterns.targets import is_copy
from partition.graphs import constant_ancestors, origin
from qops.graphs.nodes import sole_user, value


def _boundary(copy: Node) -> set[Node]:
    """The original nodes whose values `copy` reads, looking through nodes that rewrites added."""
    boundary = set()
    for source in copy.all_input_nodes:
        original = origin(source)
        boundary |= {original} if original else _boundary(source)
    return boundary


def chain_of(fused: Node, constants: Collection[str], taken: Collection[Node]) -> list[Node]:
    """The original nodes that `fused` replaced in a copy of their graph.

    Raises `Declined` if one of them is already `taken`, or has its value read outside the chain.
    """
    boundary, end = _boundary(fused), fused
    while not origin(end):  # Skip the views that were added to restore the result's shape.
        (end,) = end.users
    # Also take the copies that follow. They cost nothing, since the op can write any layout.
    while (user := sole_user(end)) is not None and is_copy(user) and origin(user):
        end = user
    last = origin(end)
    assert last is not None
    chain, pending = {last}, [last]
    while pending:
        for source in pending.pop().all_input_nodes:
            is_input = source in boundary or isinstance(value(source), int | torch.SymInt)
            if source.op == "call_function" and not is_input and source not in chain:
                chain.add(source)
                pending.append(source)
    shared = not chain.isdisjoint(taken) or any(set(n.users) - chain for n in chain - {last})
    require(not shared, "a value inside its chain has another reader; lower before decomposing")
    return [*chain, *constant_ancestors(chain, constants)]
