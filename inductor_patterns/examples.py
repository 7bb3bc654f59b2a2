"""Keeps the nodes' example values correct across the passes that run before the rewrites.

The rewrites read shapes, dtypes and aliasing from those values, but other passes do not maintain
them. torchao's pass moves a q above a view and leaves both with their old values, and one of
Inductor's moves a ReLU into the parts of a cat and gives the new nodes no values.
"""

from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from inductor_patterns import internals
from qops.graphs.mutation import reshapes_in_place, storages
from qops.graphs.nodes import value, values

_CALL = "qops_call"  # A key in a node's `meta`.


def _call_of(node: Node) -> str:
    """A fingerprint of everything that determines the example value of `node`."""

    def kind(held: Any) -> Any:
        if not isinstance(held, internals.FakeTensor):
            return type(held)
        return held.dtype, held.shape, held.layout == torch.strided and held.stride()

    def describe(source: Node) -> Any:
        is_alias = not storages(source).isdisjoint(storages(node))
        return list(map(kind, internals.tree_leaves(value(source)))), is_alias

    return repr((node.target, map_arg((node.args, node.kwargs), describe)))


def _calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op in ("call_function", "call_method")]


def note_examples(graph: Graph) -> None:
    """Records each call's fingerprint. Run it before any pass has changed Dynamo's graph."""
    for node in _calls(graph):
        node.meta[_CALL] = _call_of(node)


def refresh_examples(graph: Graph) -> None:
    """Recomputes the example values of the calls that are new or changed since `note_examples`."""
    tracks_gradients = torch.is_grad_enabled()
    for node in _calls(graph):
        if node.target is internals.SET_GRAD_ENABLED:
            tracks_gradients = bool(node.args[0])
        if node.meta.pop(_CALL, None) == _call_of(node) or reshapes_in_place(node):
            continue
        args, kwargs = values((node.args, node.kwargs))
        if not internals.has_fakes((args, kwargs)):
            continue
        # A node may call any Python function, so any exception is possible.
        with suppress(Exception), internals.fake_mode_of((args, kwargs)):
            with torch.set_grad_enabled(tracks_gradients):
                if isinstance(node.target, str):
                    held = getattr(args[0], node.target)(*args[1:], **kwargs)
                else:
                    held = node.target(*args, **kwargs)
            node.meta["example_value"] = held
