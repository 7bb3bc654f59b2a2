"""Spells the nodes around q and dq as ATen overloads, however the user wrote them.

Nodes are traced one at a time, because retracing a whole graph loses custom gradients.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from inductor_patterns import internals
from inductor_patterns.internals import FakeTensor, OpOverload, OpOverloadPacket
from inductor_patterns.nodes import insert, op_name, value, values
from inductor_patterns.targets import aten, is_copy, is_view, namespace


def trace(node: Node) -> Graph | None:
    """What `node` does, as ATen calls on its input nodes, or None if that cannot be told."""
    inputs = node.all_input_nodes
    fakes = values(inputs)
    # Tracing would fix a symbolic float's value, and an exotic input could have real effects.
    traceable = all(
        isinstance(fake, FakeTensor | int | torch.SymInt | torch.Size) for fake in fakes
    )
    if node.op not in ("call_function", "call_method") or not traceable:
        return None

    def call(*given: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: given[inputs.index(each)])
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    try:
        with internals.fake_mode_of(fakes):
            # Stand-ins, since the call may change its arguments' shapes.
            stand_ins = [fake.detach() if isinstance(fake, FakeTensor) else fake for fake in fakes]
            shape_env = torch._guards.detect_fake_mode(fakes).shape_env  # type: ignore[union-attr]
            with shape_env.ignore_fresh_unbacked_symbols():  # type: ignore[union-attr]
                return make_fx(call, pre_dispatch=True)(*stand_ins).graph
    except Exception:  # Any function may stand in a graph, and fail in its own way.
        return None


def out_of_place(target: Any) -> Any:
    """The twin of an in-place ATen overload that returns a new tensor. Others are their own."""
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return target
    name, overload = target.__name__.split(".")
    if not name.endswith("_") or name.endswith("__"):
        return target
    return getattr(getattr(aten, name[:-1], None), overload, target)


def _is_known(node: Node, known: Collection[Any]) -> bool:
    return out_of_place(node.target) in known or is_view(node) or is_copy(node)


def _resolve_overload(node: Node) -> None:
    # By hand, since the scale may be a symbolic float.
    if isinstance(node.target, OpOverloadPacket):
        given = values([*node.args, *node.kwargs.values()])
        tensors = sum(isinstance(each, torch.Tensor) for each in given)
        by_tensors = {3: "tensor", 5: "tensor2"} if op_name(node).endswith("per_tensor") else {}
        overloads = node.target.overloads()
        node.target = getattr(node.target, by_tensors.get(tensors, overloads[0]))


def _respelled(node: Node, known: Collection[Any]) -> Node:
    if isinstance(node.target, OpOverload) or not isinstance(
        value(node), FakeTensor | tuple | list
    ):
        return node
    traced = trace(node)
    if traced is None:
        return node
    nodes = dict(zip(traced.find_nodes(op="placeholder"), node.all_input_nodes, strict=False))
    if len(nodes) != len(traced.find_nodes(op="placeholder")):
        return node
    result = internals.tree_leaves(traced.output_node().args)[0]
    if not isinstance(result, Node):
        return node
    if result in nodes:
        # A call such as `contiguous()` that gave its argument back without doing anything.
        untouched = len(traced.nodes) == len(nodes) + 1 and value(node) is value(nodes[result])
        calls = [insert(node, aten.alias.default, nodes[result], result=value(node))] * untouched
        return _replace(node, calls[0]) if calls else node
    if not isinstance(value(node), FakeTensor):
        result = result.args[0] if result.args and isinstance(result.args[0], Node) else result
    steps = [each for each in traced.nodes if each.op not in ("placeholder", "output")]
    steps = [each for each in steps if each is not result and each not in result.users]
    only_sizes = all(isinstance(value(step), int | torch.SymInt | torch.SymFloat) for step in steps)
    if not only_sizes or not _is_known(result, known):
        return node
    for step in [*steps, result]:
        args, kwargs = map_arg((step.args, step.kwargs), nodes.__getitem__)
        held = value(node if step is result else step)
        nodes[step] = insert(node, step.target, *args, result=held, **kwargs)
    return _replace(node, nodes[result])


def _replace(old: Node, new: Node) -> Node:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    return new


def respell(graph: Graph, known: Collection[Any]) -> list[Node]:
    """Spreads out from q and dq through the `known` ops, and returns those reached, in order."""
    pending = [node for node in graph.nodes if namespace(node.target) == "quantized_decomposed"]
    for node in pending:
        _resolve_overload(node)
    reached, seen = list(pending), set(pending)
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
