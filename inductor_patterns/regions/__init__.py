"""The last step on the CPU: each region of fused ops becomes one call of a native program.

A native program is a list of ops that the C++ library runs in one call. It is serialized into a
byte tensor, its "blob". Its "layers" are the fused ops, and its "links" the views and copies
between them.
"""

import operator
from collections.abc import Callable

from torch import Tensor
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.editing import erase_unused, insert
from inductor_patterns.regions.convex import Region, find_regions, is_layer
from inductor_patterns.regions.encoder import Encoder
from inductor_patterns.regions.links import is_link
from inductor_patterns.regions.sizes import Sizes
from qops.graphs.nodes import dim_order, value
from qops.native.blob import as_tensor
from qops.ops.program import PROGRAM, layout_of

# Stores a blob, and returns a node that reads it, placed somewhere before the given node.
Hold = Callable[[Tensor, Node], Node]


def _replace(region: Region, encoder: Encoder, sizes: Sizes, hold: Hold, frozen: bool) -> None:
    """Encodes `region` as a blob, and replaces its nodes with one call of that program."""
    inside = {*region.layers, *region.links}
    # A program never returns a view. A view that is read outside stays in the graph, and the
    # program returns its base.
    kept: set[Node] = set()
    for link in reversed(region.links):
        if any(user in kept or user not in inside for user in link.users):
            kept.add(link)
    values = [node for node in sorted(inside - kept) if isinstance(value(node), Tensor)]
    results = [n for n in values if any(user in kept or user not in inside for user in n.users)]

    read = {source: None for node in sorted(inside) for source in node.all_input_nodes}
    given = [node for node in read if node not in inside and not encoder.is_constant(node)]
    tensors = [node for node in given if isinstance(value(node), Tensor)]
    numbers = [node for node in given if not isinstance(value(node), Tensor)]
    if not (tensors and results):  # AOTInductor cannot pass an empty list.
        return
    for node in (*tensors, *numbers):
        encoder.add_input(node, frozen and node.op == "get_attr")
    for node in region.layers:
        encoder.add(node)
    for node in results:
        encoder.add_output(node, dim_order(value(node)))
    with internals.real_tensors():
        blob = as_tensor(encoder.finish())

    after = region.layers[-1].next
    layouts = [sizes.node(each) for node in results for each in layout_of(value(node))]
    arguments = hold(blob, after), tensors, numbers or None, layouts
    call = insert(after, PROGRAM, *arguments, result=[value(node) for node in results])
    for i, node in enumerate(results):
        node.replace_all_uses_with(insert(after, operator.getitem, call, i, result=value(node)))
    erase_unused(inside)
    for node in region.readers:
        if not internals.is_erased(node) and node < call:
            after.prepend(node)


def group(
    graph: Graph, hold: Hold, constants: dict[str, Tensor] | None = None, frozen: bool = False
) -> None:
    """Replaces each region of the CPU's fused ops in `graph` with a call of a native program.

    Args:
        graph: The graph to change in place.
        hold: Stores each program's blob.
        constants: The values of the placeholders that are to be embedded in the blobs, by name.
        frozen: Whether the programs may assume that `get_attr` tensors never change.
    """
    if not any(map(is_layer, graph.nodes)):
        return
    sizes = Sizes(graph)
    sizes.read_from_inputs()
    erase_unused(filter(is_link, graph.nodes))
    for region in find_regions(graph, lambda node: is_layer(node) and sizes.knows(value(node))):
        _replace(region, Encoder(constants or {}), sizes, hold, frozen)
