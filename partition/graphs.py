"""Reads edge programs, and copies parts of them into graphs that the rewrites can work on."""

import operator
from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from inductor_patterns.chain import Accept, Chain
from inductor_patterns.internals import unwrapped
from inductor_patterns.mutation import Writes
from inductor_patterns.recompose import recompose
from inductor_patterns.regions.encoder import is_constant
from inductor_patterns.regions.links import is_link, source_of
from inductor_patterns.registry import Pattern, apply_patterns
from inductor_patterns.targets import aten, is_fused
from qops.graphs.nodes import is_float32, value
from qops.spec.values import CODE_RANGES

# The key in `meta["custom"]` under which a copied node holds its original and its example value. A
# rewrite passes "custom" on to the node that replaces it.
_ORIGIN = "qops_origin"
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def constant_ancestors(nodes: Collection[Node], constants: Collection[str]) -> list[Node]:
    """The calls on constants, such as a weight's transpose, that only `nodes` depend on."""
    inside = set(nodes)
    pending = [source for node in nodes for source in node.all_input_nodes]
    while pending:
        node = pending.pop()
        private = node.op == "call_function" and node not in inside and inside >= set(node.users)
        if private and is_constant(node, constants):
            inside.add(node)
            pending += node.all_input_nodes
    return sorted(inside - set(nodes))


def _restore_number(copy: Node, constants: dict[str, Tensor]) -> None:
    """Undoes `to_edge` turning the 0.5 in `x * 0.5` into a tensor, as patterns match a number."""
    if copy.target in _ARITHMETIC and isinstance(other := copy.args[1], Node):
        held = constants.get(other.name)
        if held is not None and held.dim() == 0 and is_float32(copy.args[0]) and is_float32(other):
            copy.update_arg(1, held.item())


def aten_copy(
    nodes: Iterable[Node], results: Iterable[Node], constants: dict[str, Tensor]
) -> Graph:
    """Copies `nodes` into a new graph that returns `results`, with ATen ops for edge ops.

    Any other node that they read becomes a placeholder of the same name.
    """
    nodes, results = sorted(nodes), list(results)
    calls = [node for node in nodes if node.op == "call_function"]
    read = {source for node in calls for source in node.all_input_nodes}
    graph, copies = Graph(), {}
    for node in sorted({*nodes, *read, *results} - set(calls)):
        copies[node] = graph.placeholder(node.name)
    for node in calls:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, unwrapped(node.target), args, kwargs, node.name)
    for node, copy in copies.items():
        held = value(node).detach() if is_tensor(node) else value(node)
        custom = {**node.meta.get("custom", {}), _ORIGIN: (node, held)}
        copy.meta = {**node.meta, "val": held, "custom": custom}
        _restore_number(copy, constants)
    graph.output([copies[node] for node in results])
    # The pattern matcher needs an owning module. An empty one saves generating the graph's code.
    graph.owning_module = GraphModule({}, Graph())
    return graph


def fuse_copy(graph: Graph, patterns: list[Pattern], accept: Accept) -> None:
    """Fuses a graph from `aten_copy` in place.

    This is `rewrite` without its steps that add a quantize, a dequantize or a copy, since the
    original graph would have no such nodes to delegate.
    """
    writes = Writes(graph)
    recompose(graph, {target for pattern in patterns for target in pattern.targets}, writes)
    apply_patterns(graph, patterns, lambda core: Chain(core, writes, accept))


def origin(copy: Node) -> Node | None:
    """The original node whose value `copy` holds, or None for a node that a rewrite added."""
    node, held = copy.meta["custom"][_ORIGIN]
    return node if value(copy) is held else None


def is_tensor(node: Node) -> bool:
    return isinstance(value(node), Tensor)


def feeds_only(
    node: Node, is_taken: Callable[[Node], bool], constants: Collection[str] = ()
) -> bool:
    """Whether `node` is a view that only taken ops read, and so costs nothing in their program."""
    held = value(source_of(node)) if node.all_input_nodes else None
    return (
        getattr(held, "dtype", None) in (*CODE_RANGES, torch.float32)
        and is_link(node)
        and not is_constant(node, constants)
        and all(is_taken(user) or feeds_only(user, is_taken) for user in node.users)
    )


def comes_from(node: Node, is_taken: Callable[[Node], bool]) -> bool:
    """Whether `node` is a view or a copy of a taken op's result."""
    if not (is_tensor(node) and is_link(node)) or node.target is operator.getitem:
        return False
    return is_taken(source := source_of(node)) or comes_from(source, is_taken)


def fused_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if is_fused(node)]
