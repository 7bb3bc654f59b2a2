"""Finds the chains of an edge program that would fuse, since a partitioner may not change it."""

from collections.abc import Collection

import torch
from torch.fx import Node

from inductor_patterns.declining import require
from inductor_patterns.targets import is_copy
from partition.graphs import constant_ancestors, origin
from qops.graphs.nodes import sole_user, value


def _boundary(copy: Node) -> set[Node]:
    """The original nodes whose values `copy` reads, perhaps through nodes that were added."""
    boundary = set()
    for source in copy.all_input_nodes:
        original = origin(source)
        boundary |= {original} if original else _boundary(source)
    return boundary


def chain_of(fused: Node, constants: Collection[str], taken: Collection[Node]) -> list[Node]:
    """The original nodes that `fused` replaced in a copy of their graph, or else `Declined`."""
    boundary, end = _boundary(fused), fused
    while not origin(end):  # A view gives the op's result its shape.
        (end,) = end.users
    # The op can write any layout, so a copy of its result is free.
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
