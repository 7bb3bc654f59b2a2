"""The one set of rewrites, which compiling, explaining and exporting all run."""

from functools import partial

from torch.fx import Graph

import inductor_patterns.patterns  # noqa: F401
from inductor_patterns.chain import Accept, Chain
from inductor_patterns.layout import choose_layouts
from inductor_patterns.mutation import Writes
from inductor_patterns.normalise import normalise
from inductor_patterns.pixels import spell_pixels
from inductor_patterns.readers import lift_activations, lift_factors, lift_shuffles, share_quantizes
from inductor_patterns.recompose import recompose
from inductor_patterns.registry import PATTERNS, Pattern, Stage, apply_patterns
from inductor_patterns.respell import respell
from inductor_patterns.streams import fuse_streams
from inductor_patterns.strides import correct_strides
from inductor_patterns.targets import CASTS, aten
from inductor_patterns.wide import join_bytes
from inductor_patterns.windows import absorb_windows


def _hoist_attributes(graph: Graph) -> None:
    """Moves `get_attr` nodes to the top, since a fused op may need one before its first use."""
    first = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    for node in list(graph.nodes):
        if node.op == "get_attr" and node > first:
            first.prepend(node)


def rewrite(
    graph: Graph,
    patterns: list[Pattern] = PATTERNS,
    accept: Accept | None = None,
    is_eager: bool = False,
) -> None:
    """Replaces the chains that fit with qops ops. A graph with no q or dq is left as it is.

    Args:
        graph: The graph to change in place. Its nodes must have example values.
        patterns: The patterns to try.
        accept: An ExecuTorch delegate's check of each op, if the graph is lowered for one.
        is_eager: Whether the graph will run eagerly, without Inductor.
    """
    known = {target for pattern in patterns for target in pattern.targets}
    # An epilogue is absorbed even when its own pattern is not among `patterns`.
    wanted = {t for each in PATTERNS for t in (*each.targets, *each.through)}
    reached = respell(graph, {*wanted, *CASTS, aten.type_as.default})
    if not reached:
        return
    _hoist_attributes(graph)
    writes = Writes(graph)
    for node in reached:
        writes.make_out_of_place(node)
    correct_strides(graph)
    recompose(graph, known, writes)
    share_quantizes(graph, writes)
    if accept is None:
        join_bytes(graph, writes)
        spell_pixels(graph, writes)
    lift_activations(graph, writes)
    lift_factors(graph, writes)
    lift_shuffles(graph, writes)
    normalise(graph, known, writes)
    start = partial(Chain, writes=writes, accept=accept, is_eager=is_eager)
    apply_patterns(graph, patterns, start, [each for each in Stage if each is not Stage.BOUNDARY])
    if accept is None:
        fuse_streams(graph, start, is_eager)
    apply_patterns(graph, patterns, start, [Stage.BOUNDARY])
    absorb_windows(graph, writes)
    choose_layouts(graph, writes, is_delegated=accept is not None)
