"""Questions about the nodes of an exported graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from qops.graphs.nodes import METADATA_OPS, argument, packet, readers, tensor
from qops.quantizer import internals

aten = torch.ops.aten

# Keys of a node's `meta` that a trace keeps. They are plain data, unlike export's fake tensors.
MODULES = "nn_module_stack"
SHAPE = "qops_shape"  # The sizes of the tensor that it gives, with None for those that are free.
USES = "qops_uses"  # The recipe's name for its use of each of its `tensor_inputs`.
CHANGING = "qops_changing"  # Its memory is overwritten, or it overwrites some.
KEPT_META = (MODULES, SHAPE, USES, CHANGING)

# Keys that planning and conversion add.
SKIPPED = "qops_skipped"  # It stays in float.
GAINS = "qops_gains"  # The `Gains` that its channels have been multiplied by.
STANDS_FOR = "qops_stands_for"  # The name of the float graph's node whose value it gives.
LOW_BYTE = "qops_low_byte"  # It finds, multiplies or adds the low byte of a 16-bit value.
ROUNDS = "qops_rounds"  # On a mark or a q: the names of the uses that it rounds.


def mark(value: torch.Tensor) -> torch.Tensor:
    """Stands in a graph where a value is rounded, until an observer or q and dq take its place."""
    return value


def is_mark(node: Any) -> bool:
    return isinstance(node, Node) and node.target is mark


def add_mark(value: Node, users: Iterable[Node]) -> Node:
    """Puts a mark between `value` and `users`."""
    graph, place = value.graph, value
    while place.next.op == "placeholder":
        place = place.next
    with graph.inserting_after(place):
        node = graph.call_function(mark, (value,))
    node.meta = {key: value.meta[key] for key in (MODULES, SHAPE) if key in value.meta}
    for user in users:
        user.replace_input_with(value, node)
    if readers(value) == [node]:  # So that no size keeps the unrounded value alive.
        for user in [user for user in value.users if user > node]:
            user.replace_input_with(value, node)
    return node


def adds_gains(node: Node) -> bool:
    """Whether `node` is a multiplication that gives a value other gains."""
    factor = node.args[1] if node.target is aten.mul.Tensor else None
    return isinstance(factor, Node) and factor.op == "get_attr" and GAINS in str(factor.target)


def shape_of(node: Node) -> list[int | None]:
    return node.meta.get(SHAPE, [])


def tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if SHAPE in source.meta]


def uses_of(node: Node) -> dict[Node, str]:
    """The recipe's name for each input of `node`. It is empty where a graph has none."""
    return dict(zip(tensor_inputs(node), node.meta.get(USES, ()), strict=False))


def input_of(layer: Node) -> Any:
    """What a convolution or a product multiplies its weight by."""
    return layer.args[1] if packet(layer) is aten.addmm else layer.args[0]


def operands(node: Node, positions: tuple[int, ...]) -> list[Node]:
    """The nodes passed at `positions`, with lists opened."""
    found: list[Node] = []
    torch.fx.map_arg([node.args[i] for i in positions if i < len(node.args)], found.append)
    return found


def traced_shape(node: Node) -> list[int | None] | None:
    """The example's sizes, read without adding a guard, or None if `node` is no tensor."""
    if (value := tensor(node)) is None:
        return node.meta.get(SHAPE)
    return [n.node.hint if isinstance(n, torch.SymInt) else n for n in value.shape]


def stored_weight(weight: Node) -> tuple[Node, bool]:
    """The node that `weight` is, or is a matrix transpose of, and which of the two."""
    is_flipped, flips = False, (aten.t, aten.mT, aten.numpy_T, aten.transpose)
    while packet(weight) in flips and len(shape_of(weight)) == 2:
        is_flipped ^= len({dim % 2 for dim in weight.args[1:]}) != 1  # type: ignore[operator]
        weight = weight.all_input_nodes[0]
    return weight, is_flipped


def written(node: Node) -> list[Node]:
    """The arguments that `node` changes in place."""
    if not isinstance(node.target, internals.OpOverload):
        return []
    found: list[Node] = []
    for i, spec in enumerate(internals.schema_of(node.target).arguments):
        if spec.is_write:
            torch.fx.map_arg(argument(node, i), found.append)
    return found


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def constants(graph: Graph, changing: set[Node] | None = None) -> set[Node]:
    """The nodes that depend on weights alone, given those whose memory is overwritten."""
    found: set[Node] = set()
    for node in graph.nodes:
        changes = CHANGING in node.meta if changing is None else node in changing
        is_fixed = node.op in ("get_attr", "call_function") and not (changes or is_random(node))
        if is_fixed and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def evaluate(arguments: Any, fetch: Callable[[str], Any]) -> Any:
    """The values of constant nodes. `fetch` gives an attribute by its name."""

    def run(node: Any) -> Any:
        if node.op == "get_attr":
            return fetch(node.target)
        return node.target(*evaluate(node.args, fetch), **evaluate(node.kwargs, fetch))

    return torch.fx.map_arg(arguments, run)


def reading_inputs(graph: Graph) -> set[Node]:
    """The nodes that depend on the inputs' values, and not only on their sizes."""
    found = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        name = getattr(packet(node), "__name__", "")
        blind = node.target in METADATA_OPS or name.endswith("_like") or name.startswith("new_")
        if not blind and found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def copy_graph(graph: Graph, kept: Iterable[str] = KEPT_META) -> Graph:
    """A copy whose nodes have the same names, and only the `kept` keys of their `meta`."""
    twin, made = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), made.__getitem__)
        made[node] = twin.create_node(node.op, node.target, args, kwargs, node.name)
        made[node].name = node.name
        made[node].meta = {key: node.meta[key] for key in kept if key in node.meta}
    return twin
