"""Finds the runs of ops that fuse into one kernel, whose inner values are not quantized."""

from collections.abc import Callable, Container

import torch
from torch.fx import Node

from qops.graphs.nodes import packet, readers
from qops.quantizer.graph.marks import traced_shape
from qops.quantizer.legacy.planner import rules

aten = torch.ops.aten

Step = Callable[[Node, Node], bool]


def _one_of(*ops: object) -> Step:
    return lambda value, user: packet(user) in ops and user.args[0] is value


def _scaling(value: Node, user: Node) -> bool:
    return packet(user) is aten.mul and rules.has_scalar(user)


def _residual(value: Node, user: Node) -> bool:
    if packet(user) is not aten.add or user.kwargs.get("alpha", 1) != 1:
        return False
    others = [arg for arg in user.all_input_nodes if arg is not value]
    return len(others) == 1 and traced_shape(others[0]) == traced_shape(value)


def _concatenation(value: Node, user: Node) -> bool:
    return packet(user) in rules.CATS


_norm = _one_of(aten.batch_norm)  # Left in for quantization-aware training.
_activation = _one_of(*rules.ACTIVATIONS)


def _kinds(version: int) -> list[tuple[tuple[object, ...], tuple[Step, ...]]]:
    """The ops that start a chain, and the optional steps that may follow them, in order.

    Where two chains meet in one add, the earlier row takes it.
    """
    is_later = version > 1
    blends = (*rules.BILINEAR, *[aten.upsample_bicubic2d] * is_later)
    return [
        (blends, (_concatenation,)),
        ((*blends, *rules.NEAREST), (_residual,)),
        ((aten.conv1d, aten.conv2d), (_norm, _one_of(aten.pixel_shuffle), _activation)),
        (
            rules.LAYERS if is_later else rules.FIRST_LAYERS,
            (_norm, _scaling, _residual, _activation),
        ),
        ((aten.linear,) * is_later, (_one_of(aten.permute), _residual, _activation)),
        (rules.NORMS * is_later, (_residual, _activation)),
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
        chain.pop()  # With no activation behind it, a shuffle moves int8 codes by itself.
    return chain


def find_chains(heads: list[Node], barred: Container[Node], version: int) -> dict[Node, list[Node]]:
    """Maps each of `heads` that can start a chain to the longest one that avoids `barred`."""
    chains: dict[Node, list[Node]] = {}
    owner: dict[Node, Node] = {}
    for ops, steps in _kinds(version):
        for head in reversed(heads):
            if packet(head) not in ops:
                continue

            def free(node: Node, head: Node = head) -> bool:
                unclaimed = owner.get(node, head) is head or packet(node) in rules.CATS
                return unclaimed and node not in barred

            chain = _follow(head, steps, free)
            if len(chain) > len(chains.get(head, ())):
                chains[head] = chain
                owner.update(dict.fromkeys(chain, head))
    return chains
