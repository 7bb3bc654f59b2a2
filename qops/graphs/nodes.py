"""Questions about a node, in an exported graph or in one of Dynamo's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten

SIZE_OPS = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int)
METADATA_OPS = (*SIZE_OPS, aten._assert_tensor_metadata.default, "size", "dim")


def packet(node: Node) -> Any:
    """The op that `node` calls, whichever overload it is."""
    return getattr(node.target, "overloadpacket", node.target)


def argument(node: Node, index: int) -> Any:
    """The argument at a position of the op's schema, however it was passed."""
    if index < len(node.args):
        return node.args[index]
    spec = node.target._schema.arguments[index]  # type: ignore[union-attr]
    return node.kwargs.get(spec.name, spec.default_value)


def readers(node: Node) -> list[Node]:
    """The users of `node` that look at its values."""
    return [user for user in node.users if user.target not in METADATA_OPS]


def tensor(node: Any) -> torch.Tensor | None:
    """The fake tensor that `node` gave when it was traced, if it gave one."""
    meta = node.meta if isinstance(node, Node) else {}
    value = meta.get("example_value", meta.get("val"))
    return value if isinstance(value, torch.Tensor) else None


def shape(node: Any) -> Sequence[Any]:
    found = tensor(node)
    return () if found is None else found.shape


def example(size: Any) -> Any:
    """The value that a size, or a node that holds one, had while tracing. It adds no guard."""
    if isinstance(size, Node):
        size = size.meta.get("example_value", size.meta.get("val"))
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    # SymPy is slow to import, and loading a model needs none of it.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def per_axis(given: Any, rank: int) -> list[Any]:
    """An argument such as a stride, of which one number may stand for all axes."""
    given = list(given) if isinstance(given, list | tuple) else [given]
    return given * rank if len(given) == 1 else given
