"""Reads the arguments, users and example values of FX nodes, from `torch.export` or Dynamo."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

aten = torch.ops.aten

SIZE_OPS = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int)
METADATA_OPS = (*SIZE_OPS, aten._assert_tensor_metadata.default, "size", "dim")


def packet(node: Node) -> Any:
    """The op that `node` calls, whichever overload it is."""
    return getattr(node.target, "overloadpacket", node.target)


def schema_of(node: Node) -> torch.FunctionSchema:
    return node.target._schema  # type: ignore[union-attr]


def argument(node: Node, index: int) -> Any:
    """The argument at a position of the op's schema, however it was passed."""
    if index < len(node.args):
        return node.args[index]
    spec = schema_of(node).arguments[index]
    return node.kwargs.get(spec.name, spec.default_value)


def arguments(node: Node) -> list[Any]:
    """An ATen node's arguments in the order of its schema, with defaults filled in."""
    count = max(len(node.args), len(schema_of(node).arguments))
    return [argument(node, i) for i in range(count)]


def operands(node: Node, positions: tuple[int, ...]) -> list[Node]:
    """The nodes passed at `positions`, including those inside lists."""
    found: list[Node] = []
    map_arg([node.args[i] for i in positions if i < len(node.args)], found.append)
    return found


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def layout_readers(node: Node) -> list[Node]:
    """The users of `node` that look at more than its sizes: at its values, or at its strides."""

    def asks_sizes(user: Node) -> bool:
        if user.target is getattr:
            return bool(user.args[1] == "shape")
        return user.target in ("size", aten.sym_size.int)

    return [user for user in node.users if not asks_sizes(user)]


def readers(node: Node) -> list[Node]:
    """The users of `node` that look at its values."""
    return [user for user in layout_readers(node) if user.target not in METADATA_OPS]


def value_key(node: Node) -> str:
    """Where `meta` holds the example value: Dynamo and export use different keys."""
    return "example_value" if "example_value" in node.meta else "val"


def value(node: Any) -> Any:
    """The example value of `node`: what eager would give, as fake tensors and symbolic numbers."""
    return node.meta.get(value_key(node))


def values(arguments: Any) -> Any:
    return map_arg(arguments, value)


def tensor_of(node: Any) -> torch.Tensor | None:
    """The fake tensor that `node` gave when it was traced, if it gave one."""
    held = value(node) if isinstance(node, Node) else None
    return held if isinstance(held, torch.Tensor) else None


def is_float32(node: Any) -> bool:
    return (held := tensor_of(node)) is not None and held.dtype == torch.float32


def shape_of(node: Any) -> Sequence[Any]:
    found = tensor_of(node)
    return () if found is None else found.shape


def example(size: Any) -> Any:
    """The value that a size, or a node that holds one, had while tracing. It adds no guard."""
    if isinstance(size, Node):
        size = value(size)
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def is_known(condition: Any) -> bool:
    """Whether a condition on symbolic sizes holds for all their values. It adds no guard."""
    # SymPy is slow to import, and loading a model needs none of it.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two shapes are known to be equal. It adds no guard."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(is_known(a == b) for a, b in pairs)


def same_shape(first: torch.Tensor, second: torch.Tensor) -> bool:
    return same_sizes(first.shape, second.shape)


def same_strides(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors of one shape have equal strides, apart from dimensions of size 1."""
    steps = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(is_known(n == 1) or is_known(a == b) for n, a, b in steps)


def dim_order(tensor: torch.Tensor) -> list[int]:
    """Dimensions from the outermost to the innermost, for a dense tensor."""
    hints = [example(stride) for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda dim: -hints[dim])


def has_format(tensor: torch.Tensor, memory_format: torch.memory_format) -> bool:
    """Whether the dimensions lie in the order of `memory_format`, apart from those of size 1."""
    order = [0, 2, 3, 1] if memory_format == torch.channels_last else list(range(tensor.dim()))
    long = [dim for dim in dim_order(tensor) if not is_known(tensor.shape[dim] == 1)]
    return long == [dim for dim in order if dim in long]


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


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


def per_axis(given: Any, rank: int) -> list[Any]:
    """Expands an argument such as a stride, which may be a single number, to `rank` numbers."""
    given = list(given) if isinstance(given, list | tuple) else [given]
    return given * rank if len(given) == 1 else given
