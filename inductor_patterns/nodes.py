"""Reading and adding graph nodes, the same way in Dynamo's graphs and in exported ones."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from inductor_patterns import internals
from inductor_patterns.internals import OpOverload, statically_known_true, traced_value
from qops.ops.layout import format_of

# Keys in a node's `meta`.
PREPARES = "qops_prepares"  # A rewrite added it to work out an argument, so it is no model's op.
REARRANGED = "qops_rearranged"  # It holds elements of one of the graph's inputs.


class Declined(Exception):
    """A pattern does not fit. The message is the reason that the user reads."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def value_key(node: Node) -> str:
    return "example_value" if "example_value" in node.meta else "val"


def value(node: Any) -> Any:
    """What eager would hold here, as fake tensors and symbolic numbers."""
    return node.meta.get(value_key(node))


def values(arguments: Any) -> Any:
    return map_arg(arguments, value)


def is_float32(argument: Any) -> bool:
    held = value(argument) if isinstance(argument, Node) else None
    return isinstance(held, torch.Tensor) and held.dtype == torch.float32


def is_stored(node: Node) -> bool:
    """Whether `node` is one of the graph's inputs, or was rearranged from one by a rewrite."""
    return node.op in ("placeholder", "get_attr") or REARRANGED in node.meta


def same_shape(first: torch.Tensor, second: torch.Tensor) -> bool:
    pairs = zip(first.shape, second.shape, strict=False)
    return first.dim() == second.dim() and all(statically_known_true(a == b) for a, b in pairs)


def same_strides(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Of two tensors of one shape, wherever a stride is stepped along."""
    steps = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(statically_known_true(n == 1) or statically_known_true(a == b) for n, a, b in steps)


def dim_order(tensor: torch.Tensor) -> list[int]:
    """Dimensions from the outermost to the innermost, for a dense tensor."""
    hints = [traced_value(stride) for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda dim: -hints[dim])


def has_format(tensor: torch.Tensor, memory_format: torch.memory_format) -> bool:
    order = [0, 2, 3, 1] if memory_format == torch.channels_last else list(range(tensor.dim()))
    long = [dim for dim in dim_order(tensor) if not statically_known_true(tensor.shape[dim] == 1)]
    return long == [dim for dim in order if dim in long]


def arguments(node: Node) -> list[Any]:
    """An ATen node's arguments in the order of its schema, with defaults filled in."""
    assert isinstance(node.target, OpOverload)
    rest = internals.schema_of(node.target).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def set_argument(node: Node, name: str, given: Any) -> None:
    assert isinstance(node.target, OpOverload)
    names = [each.name for each in internals.schema_of(node.target).arguments]
    node.update_arg(names.index(name), given)


def constant(argument: Any, name: str) -> Any:
    """A number or a list of numbers that is fixed when the graph is compiled."""
    if isinstance(argument, list | tuple):
        return [constant(element, name) for element in argument]
    if not isinstance(argument, Node):
        return argument
    held = value(argument)
    require(
        isinstance(held, int | torch.SymInt) and not internals.depends_on_data(held),
        f"its {name} is computed at run time; pass a constant",
    )
    return int(held)


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def data_readers(node: Node) -> list[Node]:
    """The users of `node`, but for those that only ask for its sizes."""

    def asks_sizes(user: Node) -> bool:
        if user.target is getattr:
            return bool(user.args[1] == "shape")
        return user.target in ("size", torch.ops.aten.sym_size.int)

    return [user for user in node.users if not asks_sizes(user)]


def insert(
    before: Node, target: Callable[..., Any], *args: Any, result: Any = None, **kwargs: Any
) -> Node:
    """Adds a call that belongs to the same module as `before`. `result` is its example value."""
    if result is None:
        fakes = values((args, kwargs))
        with internals.fake_mode_of(fakes):
            result = target(*fakes[0], **fakes[1])
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    for key in ("nn_module_stack", "stack_trace", "torch_fn", "custom"):
        if key in before.meta:
            node.meta[key] = before.meta[key]
    sources = node.all_input_nodes or [before]
    node.meta[value_key(sources[0])] = result
    return node


def with_strides_of(eager: torch.Tensor, node: Node, before: Node) -> Node:
    """A copy of `node`. These are ATen ops, so that Inductor can fuse them into their reader."""
    aten = torch.ops.aten
    if has_format(eager, format_of(eager)):
        return insert(before, aten.clone.default, node, memory_format=format_of(eager))
    order = dim_order(eager)
    if order == [0, 2, 3, 4, 1]:
        return insert(before, aten.clone.default, node, memory_format=torch.channels_last_3d)
    permuted = insert(before, aten.permute.default, node, order)
    dense = insert(before, aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return insert(before, aten.permute.default, dense, [order.index(i) for i in range(len(order))])


def erase_unused(nodes: Iterable[Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users and not internals.is_erased(node):
            node.graph.erase_node(node)


def op_name(node: Node) -> str:
    name = node.target if isinstance(node.target, str) else node.target.__name__
    return name.split(".")[0]


def module_name(node: Node) -> str:
    """The path of the module that made `node`, as `named_modules` spells it."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path = stack[-1][0] if stack else ""
    # Dynamo gives source text, such as L['self']._modules['body']._modules['0'].
    path = re.sub(r"^[LG]\['\w+'\]|\._modules(?=[.\[])", "", path)
    # A quantized model that runs its own code is reached through that bound method.
    path = path.replace(".own_code.__self__", "")
    return re.sub(r"\['?([^]']+)'?\]", r".\1", path).strip(".")
