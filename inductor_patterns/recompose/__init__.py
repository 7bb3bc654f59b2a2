"""Turns decomposed pixel shuffles and interpolations back into single ATen ops.

Only those after a dq or an op that a pattern knows, or before a q, are recomposed.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from torch.fx import Graph

from inductor_patterns.chain import Chain, follower
from inductor_patterns.declining import Declined
from inductor_patterns.editing import insert
from inductor_patterns.mutation import Writes
from inductor_patterns.operands import dequantize_behind, skip_copies
from inductor_patterns.recompose.resize import find_resize
from inductor_patterns.recompose.shuffle import find_shuffle
from inductor_patterns.targets import QUANTIZE
from qops.graphs.nodes import is_float32, value


def recompose(graph: Graph, known: Collection[Any], writes: Writes) -> None:
    for node in reversed(list(graph.nodes)):
        found = is_float32(node) and node.users and (find_shuffle(node) or find_resize(node))
        if not found:
            continue
        target, (source, *parameters), steps = found
        after_known_op = skip_copies(source)[0].target in known
        if not (dequantize_behind(source) or follower(node, QUANTIZE) or after_known_op):
            continue
        chain = Chain(node, writes)
        chain.sources += steps
        with suppress(Declined):
            chain.check_writes()
            # The decomposed form may alias its input and the single op never does, which a later
            # write could reveal.
            if not writes.is_written(node):
                chain.replace_with(insert(node, target, source, *parameters, result=value(node)))
