"""Rewrites ("respells") the Python-level calls around q and dq as ATen overloads.

Dynamo's graph may hold `x.relu()`, `F.relu(x)` or `torch.relu(x)`, and the patterns match only
`aten.relu.default`. Nodes are traced one at a time, because retracing a whole graph loses custom
gradients.
"""

import functools
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from inductor_patterns import internals
from inductor_patterns.editing import insert
from inductor_patterns.internals import FakeTensor, OpOverload, OpOverloadPacket
from inductor_patterns.targets import SPLITS, aten, is_copy, is_view, namespace
from qops.graphs.mutation import out_of_place
from qops.graphs.nodes import op_name, value, values


def _flat_inputs(node: Node) -> list[tuple[Node, int | None]]:
    """The input nodes, with one entry for each element of those that hold a `torch.Size`."""
    return [
        (source, index)
        for source in node.all_input_nodes
        for index in (
            range(len(value(source))) if isinstance(value(source), torch.Size) else [None]
        )
    ]


def trace(node: Node) -> Graph | None:
    """Traces `node` into ATen calls on its `_flat_inputs`, or returns None if that fails."""
    inputs = _flat_inputs(node)
    fakes = [value(source) if index is None else value(source)[index] for source, index in inputs]
    # Tracing would specialize a symbolic float, and other kinds of input could have side effects.
    traceable = all(isinstance(fake, FakeTensor | int | torch.SymInt) for fake in fakes)
    if node.op not in ("call_function", "call_method") or not traceable:
        return None

    def call(*given: Any) -> Any:
        def argument(source: Node) -> Any:
            own = tuple(each for (n, _), each in zip(inputs, given, strict=True) if n is source)
            return own if isinstance(value(source), torch.Size) else own[0]

        args, kwargs = map_arg((node.args, node.kwargs), argument)
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    try:
        with internals.fake_mode_of(fakes):
            # Trace on detached aliases, since the call may reshape its arguments in place.
            stand_ins = [fake.detach() if isinstance(fake, FakeTensor) else fake for fake in fakes]
            return make_fx(call, pre_dispatch=True)(*stand_ins).graph
    except Exception:  # A node may call any Python function, so any exception is possible.
        return None


def _is_known(node: Node, known: Collection[Any]) -> bool:
    return out_of_place(node.target) in known or is_view(node) or is_copy(node)


def _resolve_overload(node: Node) -> None:
    """Replaces the overload packet of a `quantized_decomposed` call with the right overload."""
    # `trace` cannot do this, since the scale may be a symbolic float.
    if isinstance(node.target, OpOverloadPacket):
        given = values([*node.args, *node.kwargs.values()])
        tensors = sum(isinstance(each, torch.Tensor) for each in given)
        by_tensors = {3: "tensor", 5: "tensor2"} if op_name(node).endswith("per_tensor") else {}
        overloads = node.target.overloads()
        node.target = getattr(node.target, by_tensors.get(tensors, overloads[0]))


def _sole_call(traced: Graph) -> Node | None:
    """The one node of `traced` that gives its result, if the others only work out sizes."""
    result = internals.tree_leaves(traced.output_node().args)[0]
    if not isinstance(result, Node):
        return None
    if result.target is operator.getitem and result.all_input_nodes[0].target in SPLITS:
        result = result.all_input_nodes[0]
    calls = [each for each in traced.nodes if each.op not in ("placeholder", "output")]
    others = [each for each in calls if each is not result and each not in result.users]
    only_sizes = all(isinstance(value(n), int | torch.SymInt | torch.SymFloat) for n in others)
    return result if only_sizes and (result.op != "placeholder" or not calls) else None


def _respelled(node: Node, known: Collection[Any]) -> Node:
    """Replaces `node` with the one known ATen call that it traces to, or returns it unchanged."""
    held = value(node)
    if isinstance(node.target, OpOverload) or not isinstance(held, FakeTensor | tuple | list):
        return node
    traced = trace(node)
    result = traced and _sole_call(traced)
    if not traced or not result or isinstance(held, FakeTensor) == (result.target in SPLITS):
        return node
    inputs = dict(zip(traced.find_nodes(op="placeholder"), _flat_inputs(node), strict=True))
    if result in inputs:
        # A call such as `contiguous()` that gave its argument back.
        source = inputs[result][0]
        if held is not value(source) or op_name(node) not in ("contiguous", "float", "to"):
            return node
        if op_name(node) == "contiguous" and len(node.args) == 1:
            # Keep the call, since `correct_strides` may find that its input is not contiguous.
            same = insert(node, aten.contiguous.default, source, result=held, **node.kwargs)
            return _replace(node, same)
        return _replace(node, insert(node, aten.alias.default, source, result=held))
    if not _is_known(result, known):
        return node

    @functools.cache
    def copy(step: Node) -> Node:
        if step in inputs:
            source, index = inputs[step]
            if index is None:
                return source
            return insert(node, operator.getitem, source, index, result=value(source)[index])
        args, kwargs = map_arg((step.args, step.kwargs), copy)
        target: Any = step.target
        return insert(node, target, *args, result=held if step is result else value(step), **kwargs)

    return _replace(node, copy(result))


def _replace(old: Node, new: Node) -> Node:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    return new


def respell(graph: Graph, known: Collection[Any]) -> list[Node]:
    """Respells outwards from each q and dq, passing through views, copies and the `known` ops.

    Returns the nodes that it reached, in graph order.
    """
    pending = [node for node in graph.nodes if namespace(node.target) == "quantized_decomposed"]
    for node in pending:
        _resolve_overload(node)
    return spread(pending, known)


def respell_around(graph: Graph, cores: Collection[Any], known: Collection[Any]) -> list[Node]:
    """Like `respell`, but spreads out from the ops `cores`."""
    names = {core.__name__.split(".")[0] for core in cores}
    calls = [node for node in graph.nodes if node.op.startswith("call") and op_name(node) in names]
    respelled = [_respelled(node, known) for node in calls]
    return spread([node for node in respelled if node.target in cores], known)


def spread(starts: list[Node], known: Collection[Any]) -> list[Node]:
    """Like `respell`, but spreads out from the nodes `starts`."""
    pending, reached, seen = list(starts), list(starts), set(starts)
    while pending:
        current = pending.pop()
        for neighbour in [*current.users, *current.all_input_nodes]:
            if neighbour in seen or internals.is_erased(neighbour):
                continue
            node = _respelled(neighbour, known)
            seen.add(node)
            if _is_known(node, known):
                pending.append(node)
                reached.append(node)
    return sorted(reached)
