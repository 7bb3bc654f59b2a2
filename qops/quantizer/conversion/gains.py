"""Decides where the gains of a graph's roundings are put on, and where they are taken off.

A rounding with gains means `dq(q(x × gains)) / gains`. The multiplication is free in the scales of
the layer that writes x, and the division is in the codes of one that reads it. Between the two the
gains stay on the value for as long as the ops keep its channels apart.
"""

from collections.abc import Callable, Container, Mapping

import torch
from torch.fx import Graph, Node

from qops.graphs.nodes import packet, readers
from qops.quantizer.conversion.channels import carried
from qops.quantizer.graph.marks import GAINS, is_mark, stored_shape, tensor_inputs
from qops.quantizer.graph.ops import TRAILING
from qops.quantizer.recipe import Gains

aten = torch.ops.aten

# Has a user read a value through a multiplication, from the gains that it has to those it needs.
Convert = Callable[[Node, Node, Gains | None, Gains | None], None]


def fits(value: Node, gains: Gains) -> bool:
    shape = stored_shape(value)
    return len(shape) > gains.trailing and shape[-1 - gains.trailing] == len(gains.factors)


def _before(user: Node, value: Node, after: Gains | None) -> Gains | None:
    """The gains that `value` needs, for the result of `user` to have the gains `after`."""
    is_sum = packet(user) is aten.add
    # A kernel can bring codes that it adds to other gains, but not floats.
    if after is None or (is_sum and not any(map(is_mark, tensor_inputs(user)))):
        return None
    candidates = (Gains(after.factors, trailing) for trailing in range(len(stored_shape(value))))
    return next(
        (
            g
            for g in candidates
            if fits(value, g) and carried(user, value, g.trailing) == after.trailing
        ),
        None,
    )


def _wanted(graph: Graph, needs: Mapping[Node, Gains | None]) -> dict[Node, Gains | None]:
    """For each value, the gains that all of its readers would have on it."""
    wanted: dict[Node, Gains | None] = {}
    for node in reversed(graph.nodes):
        found = [
            needs[user] if user in needs else _before(user, node, wanted.get(user))
            for user in readers(node)
        ]
        wanted[node] = found[0] if found and all(each == found[0] for each in found) else None
    return wanted


def _passed(
    node: Node, sources: list[Node], wanted: Gains | None
) -> tuple[Gains | None, dict[Node, Gains | None]]:
    """The gains of the result of an op that is no layer, and those that each input needs."""
    gained = [source for source in sources if GAINS in source.meta]
    if packet(node) is aten.add:
        is_kept = len(sources) == 2 and any(
            each.meta[GAINS] == wanted
            and carried(node, each, each.meta[GAINS].trailing) is not None
            for each in gained
        )
        return (wanted, dict.fromkeys(sources, wanted)) if is_kept else (None, {})
    if len(gained) == 1:
        gains = gained[0].meta[GAINS]
        if (trailing := carried(node, gained[0], gains.trailing)) is not None:
            return Gains(gains.factors, trailing), {gained[0]: gains}
    return None, {}


def place(
    graph: Graph, needs: Mapping[Node, Gains | None], lifts: Container[Node], convert: Convert
) -> None:
    """Notes the `GAINS` of each value, and converts them where a reader needs others.

    Args:
        needs: The gains that each mark and each int8 layer needs on its first argument.
        lifts: The layers that can multiply their results by gains. Those that get `GAINS` must.
    """
    wanted = _wanted(graph, needs)
    for node in list(graph.nodes):
        sources = [source for source in node.all_input_nodes if node in readers(source)]
        if node in needs:
            inputs = {node.all_input_nodes[0]: needs[node]}
            gains = needs[node] if is_mark(node) else None
            if node in lifts and (lift := wanted[node]) and lift.trailing == TRAILING[packet(node)]:
                gains = lift
        else:
            gains, inputs = _passed(
                node, [s for s in sources if s in tensor_inputs(node)], wanted[node]
            )
        for source in sources:
            if source.meta.get(GAINS) != inputs.get(source):
                convert(node, source, source.meta.get(GAINS), inputs.get(source))
        if gains:
            node.meta[GAINS] = gains
