"""Inlines the subgraphs that export makes of `no_grad` and `autocast(enabled=False)` blocks."""

import operator

import torch
from torch.fx import GraphModule, Node

from qops.graphs.nodes import packet
from qops.quantizer.graph import ops
from qops.quantizer.graph.marks import SKIPPED, traced_shape

_NO_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast


def _body(module: GraphModule, arg: object) -> GraphModule | None:
    is_attribute = isinstance(arg, Node) and arg.op == "get_attr"
    found = operator.attrgetter(str(arg.target))(module) if is_attribute else None  # type: ignore[attr-defined]
    return found if isinstance(found, GraphModule) else None


def _has_layers(body: GraphModule) -> bool:
    """Whether `body` holds a convolution, a linear layer or an LSTM.

    Plain matrix products do not count: a block with only those exists to keep them precise.
    """
    layers = {*ops.LAYERS, torch.ops.aten.lstm} - {*ops.PRODUCTS}
    graphs = (each.graph for each in body.modules() if isinstance(each, GraphModule))
    return any(packet(node) in layers for graph in graphs for node in graph.nodes)


def _inline(module: GraphModule, call: Node, position: int, body: GraphModule) -> None:
    """Replaces `call` by the nodes of `body`. Without layers or weights, they stay in float."""
    graph, holder = module.graph, call.args[position]
    assert isinstance(holder, Node)
    copies = dict(
        zip(body.graph.find_nodes(op="placeholder"), call.args[position + 1 :], strict=True)
    )
    with graph.inserting_before(call):
        results = graph.graph_copy(body.graph, copies)  # type: ignore[arg-type]
    matrices = (a for a in call.all_input_nodes if a.op == "get_attr" and a is not holder)
    exact = not (_has_layers(body) or any(len(traced_shape(a) or ()) > 1 for a in matrices))
    for original, node in copies.items():
        if isinstance(node, Node) and original.op != "placeholder":
            if node.op == "get_attr":
                node.target = f"{holder.target}.{node.target}"
            if exact:
                node.meta[SKIPPED] = True
    for user in list(call.users):
        if user.target is operator.getitem and isinstance(results, list | tuple):
            user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
            graph.erase_node(user)
    if isinstance(results, Node):
        call.replace_all_uses_with(results)
    graph.erase_node(call)
    if not holder.users:
        graph.erase_node(holder)


def inline(module: GraphModule) -> None:
    """Inlines all such blocks. Raises if any other subgraph has layers, which we cannot reach."""
    for node in module.graph.nodes:
        bodies = {i: body for i, arg in enumerate(node.args) if (body := _body(module, arg))}
        if node.target is _NO_GRAD or (node.target is _AUTOCAST and not node.args[2]):
            _inline(module, node, *bodies.popitem())
            return inline(module)
        if any(map(_has_layers, bodies.values())):
            name = node.target.__name__.removeprefix("wrap_with_")
            raise NotImplementedError(f"it runs layers inside torch.{name}")
    return None
