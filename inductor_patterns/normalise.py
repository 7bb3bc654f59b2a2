"""Puts a dq before and a q after each op that only moves data, where the graph implies them.

Quantizers disagree on where they put q and dq around such ops. Rounding twice to the same grid
changes nothing, so the pairs added here leave every value as it was.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_patterns.chain import Chain, follower
from inductor_patterns.declining import Declined
from inductor_patterns.editing import insert
from inductor_patterns.mutation import Writes
from inductor_patterns.operands import dequantize_behind, keeps_codes, result_qparams
from inductor_patterns.targets import (
    DEQUANTIZE,
    JOINS,
    MOVERS,
    QUANTIZE,
    RESHAPES,
    TRANSPOSES,
    aten,
    decomposed,
    fill_of,
    is_copy,
    is_view,
)
from qops.graphs.nodes import arguments, is_float32, sole_user, value
from qops.ops.checks import check_qparams
from qops.ops.lookup import ELEMENTWISE
from qops.spec.values import QParams

_REARRANGES = (*RESHAPES, *TRANSPOSES)


def _round_trip(source: Node, qparams: QParams, before: Node) -> Node:
    """Inserts q → dq of `source`, and returns the dq."""
    parameters = qparams.scale, qparams.zero_point, *qparams.bounds, qparams.dtype
    codes = insert(before, decomposed.quantize_per_tensor.default, source, *parameters)
    return insert(before, decomposed.dequantize_per_tensor.default, codes, *parameters)


def _is_plain(qparams: QParams) -> bool:
    """Whether the parameters are numbers for which a round trip keeps every code."""
    if isinstance(qparams.scale, Node) or isinstance(qparams.zero_point, Node):
        return False
    try:
        check_qparams("", qparams, torch.device("cpu"))
    except ValueError:
        return False
    return 1e-30 < float(qparams.scale) < 1e30


def _inputs(node: Node) -> list[Any]:
    source = arguments(node)[0]
    return list(source) if node.target in JOINS else [source]


def _leads_back_to(node: Node, known: Collection[Any]) -> bool:
    """Whether `node` is a `known` op's result, through single-use rearrangements or copies."""
    while sole_user(node) and (is_copy(node) or node.target in _REARRANGES):
        node = node.all_input_nodes[0]
    return sole_user(node) is not None and node.target in known


def _slide_quantize_up(node: Node, known: Collection[Any]) -> None:
    """If a q follows `node`, rounds the float inputs of `node` with the same parameters."""
    path = follower(node, QUANTIZE)
    if not path or (node.target in _REARRANGES and not _leads_back_to(node, known)):
        return
    qparams = result_qparams(path[-1])
    for source in dict.fromkeys(_inputs(node)):
        if _is_plain(qparams) and is_float32(source) and dequantize_behind(source) is None:
            node.replace_input_with(source, _round_trip(source, qparams, node))


def _needs_codes(node: Node, known: Collection[Any]) -> bool:
    """Whether `node` is, or is a view that leads to, a `known` op that wants a quantized input."""
    if is_copy(node) or is_view(node):
        return any(_needs_codes(user, known) for user in node.users)
    takes_floats = node.target in (*ELEMENTWISE, *JOINS, *QUANTIZE)
    return node.target in known and not takes_floats


def _slide_dequantize_down(node: Node, known: Collection[Any], writes: Writes) -> None:
    """If all inputs of `node` are dequantized alike, adds a matching q → dq after it."""
    if not any(_needs_codes(user, known) for user in node.users) or writes.is_written(node):
        return
    probe = Chain(node, writes)
    try:
        first, *rest = (probe.codes(source, "input").qparams for source in _inputs(node))
        probe.check_writes()
    finally:
        probe.abandon("")
    if _is_plain(first) and all(keeps_codes(first, other) for other in rest):
        users = list(node.users)
        rounded = _round_trip(node, first, node.next)
        for user in users:
            user.replace_input_with(node, rounded)


def _read_sizes_from_codes(graph: Graph, writes: Writes) -> None:
    """Reads sizes from a dq's input, so that no dq stays in the graph only for its size."""
    for size in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        source = size.all_input_nodes[0]
        if source.target in DEQUANTIZE and not any(
            map(writes.is_reshaped, (source, arguments(source)[0]))
        ):
            size.replace_input_with(source, arguments(source)[0])


def normalise(graph: Graph, known: Collection[Any], writes: Writes) -> None:
    """Adds the implied q → dq pairs. `known` holds the ops that the enabled patterns match."""
    _read_sizes_from_codes(graph, writes)
    candidates = [n for n in graph.nodes if n.target in (*MOVERS, *_REARRANGES) and is_float32(n)]
    candidates = [node for node in candidates if not (writes.is_reshaped(node) or is_copy(node))]
    for node in candidates:
        if node.target in MOVERS and not (value(node).requires_grad or fill_of(node)):
            with suppress(Declined):
                _slide_dequantize_down(node, known, writes)
    for node in reversed(candidates):
        with suppress(Declined):
            _slide_quantize_up(node, known)
