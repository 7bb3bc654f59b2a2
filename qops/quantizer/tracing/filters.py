"""Packs and sums all the weights of a GPU's program together, at the start of each call.

PyTorch cannot tell that a tensor was written through `.data`, so each call makes its copies
again. One launch for all layers keeps that cheap.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from qops.ops.prepared import MOST_REFRESHED, pack_filters, refresh, sum_codes
from qops.quantizer.graph.weights import constants, evaluate

# A weight, the node that holds its packed filters, and the one that holds its sums.
_Job = tuple[Node, Node | None, Node | None]


def _launch(jobs: list[_Job], before: Node) -> None:
    with before.graph.inserting_before(before):
        before.graph.call_function(refresh, tuple(map(list, zip(*jobs, strict=True))))


def refresh_on_each_call(graph: Graph, given: Mapping[str, Any]) -> dict[str, Tensor]:
    """Replaces the nodes that pack and sum the `given` weights by buffers, which launches fill.

    Returns the buffers, by the attribute names under which `graph` now reads them.
    """
    nodes = [node for node in graph.nodes if node.target in (pack_filters, sum_codes)]
    buffers: dict[str, Tensor] = {}
    ops = (node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    start = next(node for node in ops if node not in nodes)
    found = defaultdict[Node, dict[Any, Node]](dict)
    for node in sorted(constants(graph).intersection(nodes)) if nodes else ():
        forms, form = found[node.all_input_nodes[0]], (node.target, node.args[1:])
        if form not in forms:
            buffers[name := f"qops_prepared_{node.name}"] = evaluate(node, given.__getitem__)
            with graph.inserting_before(start):
                forms[form] = graph.create_node("get_attr", name)
        node.replace_all_uses_with(forms[form])
        graph.erase_node(node)
    together: list[_Job] = []
    for weight, forms in found.items():
        sums = forms.pop((sum_codes, ()), None)
        packs: list[Node | None] = [*forms.values()] or [None]
        jobs = [(weight, each, None if i else sums) for i, each in enumerate(packs)]
        if weight.op == "get_attr":
            start.prepend(weight)
            together += jobs
        else:  # The graph computes it, so it is not there at the start.
            _launch(jobs, weight.next)
    for first in range(0, len(together), MOST_REFRESHED):
        _launch(together[first : first + MOST_REFRESHED], start)
    return buffers
