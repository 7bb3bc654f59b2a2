"""Decides where in a graph gains (per-channel equalization factors) are applied and removed.

A rounding with gains means `dq(q(x × gains)) / gains`. Neither step need cost anything: the
multiplication folds into the scales of the layer that produces x, and the division into the weight
of the layer that reads it. In between, the value keeps its gains through every op that does not mix
channels. Anywhere else, an explicit multiplication is inserted.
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

# `convert(user, value, old, new)` makes `user` read `value` with the gains `new` instead of `old`.
Convert = Callable[[Node, Node, Gains | None, Gains | None], None]


def fits(value: Node, gains: Gains) -> bool:
    """Whether `value` has as many channels as `gains` has factors, on the axis that they name."""
    shape = stored_shape(value)
    return len(shape) > gains.trailing and shape[-1 - gains.trailing] == len(gains.factors)


def _before(user: Node, value: Node, after: Gains | None) -> Gains | None:
    """The gains that `value` needs, for the result of `user` to have the gains `after`."""
    is_sum = packet(user) is aten.add
    # A kernel can rescale a quantized addend to other gains, but not a float one.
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
    """For each value, the gains that all of its readers want on it, or None if they disagree."""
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
    """For an op that is not a layer: the gains of its result, and those that each input needs."""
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
    graph: Graph, needs: Mapping[Node, Gains | None], producers: Container[Node], convert: Convert
) -> None:
    """Sets `meta[GAINS]` on each value that has gains, and converts where a reader needs others.

    Args:
        needs: The gains that each mark and each int8 layer needs on its first argument.
        producers: The layers that can fold gains into their results. The caller must do that for
            each one that gets `meta[GAINS]`.
    """
    wanted = _wanted(graph, needs)
    for node in list(graph.nodes):
        sources = [source for source in node.all_input_nodes if node in readers(source)]
        if node in needs:
            inputs = {node.all_input_nodes[0]: needs[node]}
            gains = needs[node] if is_mark(node) else None
            if (
                node in producers
                and (asked := wanted[node])
                and asked.trailing == TRAILING[packet(node)]
            ):
                gains = asked
        else:
            gains, inputs = _passed(
                node, [s for s in sources if s in tensor_inputs(node)], wanted[node]
            )
        for source in sources:
            if source.meta.get(GAINS) != inputs.get(source):
                convert(node, source, source.meta.get(GAINS), inputs.get(source))
        if gains:
            node.meta[GAINS] = gains
