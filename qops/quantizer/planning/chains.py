"""Finds chains: the runs of ops that fuse into one kernel, so that nothing inside is quantized."""

from collections.abc import Callable, Container

import torch
from torch.fx import Node

from qops.graphs.nodes import packet, readers
from qops.quantizer.graph import ops
from qops.quantizer.graph.marks import traced_shape
from qops.quantizer.planning.rules import has_scalar

aten = torch.ops.aten

# Given the last value of a chain and its reader, says whether the reader can join the chain.
Step = Callable[[Node, Node], bool]


def _one_of(*targets: object) -> Step:
    return lambda value, user: packet(user) in targets and user.args[0] is value


def _scaling(value: Node, user: Node) -> bool:
    return packet(user) is aten.mul and has_scalar(user)


def _residual(value: Node, user: Node) -> bool:
    if packet(user) is not aten.add or user.kwargs.get("alpha", 1) != 1:
        return False
    others = [arg for arg in user.all_input_nodes if arg is not value]
    return len(others) == 1 and traced_shape(others[0]) == traced_shape(value)


def _concatenation(value: Node, user: Node) -> bool:
    return packet(user) in ops.CATS


_norm = _one_of(aten.batch_norm)  # A batch norm that has not been folded into its layer.
_activation = _one_of(*ops.ACTIVATIONS)

_BLENDS = (*ops.BILINEAR, aten.upsample_bicubic2d)

# The ops that start a chain, and the optional steps that may follow them, in order. Where two
# chains meet in one add, the earlier row takes it.
_KINDS: list[tuple[tuple[object, ...], tuple[Step, ...]]] = [
    (_BLENDS, (_concatenation,)),
    ((*_BLENDS, *ops.NEAREST), (_residual,)),
    ((aten.conv1d, aten.conv2d), (_norm, _one_of(aten.pixel_shuffle), _activation)),
    (ops.LAYERS, (_norm, _scaling, _residual, _activation)),
    ((aten.linear,), (_one_of(aten.permute), _residual, _activation)),
    (ops.NORMS, (_residual, _activation)),
]


def _follow(head: Node, steps: tuple[Step, ...], free: Callable[[Node], bool]) -> list[Node]:
    chain = [head]
    for step in steps:
        users = readers(chain[-1])
        if len(users) == 1 and free(users[0]) and step(chain[-1], users[0]):
            chain.append(users[0])
    if len(chain) > 1 and packet(chain[1]) is aten.permute and aten.add not in map(packet, chain):
        return [head]
    if packet(chain[-1]) is aten.pixel_shuffle:
        chain.pop()  # With no activation after it, a shuffle runs on int8 codes as a separate op.
    return chain


def find_chains(heads: list[Node], barred: Container[Node] = ()) -> dict[Node, list[Node]]:
    """Maps each of `heads` that can start a chain to the longest one that avoids `barred`."""
    chains: dict[Node, list[Node]] = {}
    owner: dict[Node, Node] = {}
    for starts, steps in _KINDS:
        for head in reversed(heads):
            if packet(head) not in starts:
                continue

            def free(node: Node, head: Node = head) -> bool:
                unclaimed = owner.get(node, head) is head or packet(node) in ops.CATS
                return unclaimed and node not in barred

            chain = _follow(head, steps, free)
            if len(chain) > len(chains.get(head, ())):
                chains[head] = chain
                owner.update(dict.fromkeys(chain, head))
    return chains
