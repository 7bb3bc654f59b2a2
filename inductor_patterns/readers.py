"""Moves the q of a layer's input up to the op that produces that input, so that the two fuse.

A layer that is quantized on its own computes `dq(q(x * factors))` for itself, whatever produced `x`
and whoever else reads it. No step here changes a value.
"""

from typing import Any

from torch.fx import Graph, Node

from inductor_patterns.chain import follower
from inductor_patterns.editing import PREPARES, REARRANGED, erase_unused, insert, is_stored
from inductor_patterns.epilogue import ACTIVATIONS, is_channel_factor
from inductor_patterns.mutation import Writes
from inductor_patterns.operands import dequantize_behind
from inductor_patterns.targets import DEQUANTIZE, JOINS, MOVERS, QUANTIZE, aten, fill_of
from qops.graphs.nodes import arguments, is_float32, same_shape, sole_user, value, value_key
from qops.ops.cat import CATS
from qops.ops.conv import CONVOLUTIONS
from qops.ops.pad import PADS
from qops.ops.shuffle import SHUFFLE
from qops.ops.upsample import NEAREST, OTHER_NEAREST

_KEEP_CHANNELS = (*NEAREST.targets, *OTHER_NEAREST.targets)


def _scales_by_stored(node: Node) -> bool:
    """Whether `node` multiplies a float tensor by a stored tensor, and keeps its shape."""
    if node.target is not aten.mul.Tensor or not all(map(is_float32, arguments(node))):
        return False
    return is_stored(arguments(node)[1]) and same_shape(value(arguments(node)[0]), value(node))


def _is_private(node: Node, writes: Writes) -> bool:
    """Whether `node` can merge with a duplicate: only q and dq read it, and no op writes to it."""
    inner = (*QUANTIZE, *DEQUANTIZE)
    return all(user.target in inner for user in node.users) and not writes.is_written(node)


def share_quantizes(graph: Graph, writes: Writes) -> None:
    """Merges duplicate q nodes and their factors, so that the producer can absorb the one left."""
    firsts: dict[str, Node] = {}
    for node in list(graph.nodes):
        if (node.target in QUANTIZE or _scales_by_stored(node)) and _is_private(node, writes):
            # A node prints as its name, which is unique.
            first = firsts.setdefault(repr((node.target, arguments(node))), node)
            is_stale = any(
                writes.is_reshaped(source) or any(writes.writers(source, first, node))
                for source in node.all_input_nodes
            )
            if first is not node and not is_stale:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _factors_before(mover: Node, factors: Node) -> list[Node] | None:
    """For each input of `mover`, the factors that do what `factors` do to its result."""

    def rearranged(target: Any, *args: Any) -> Node:
        # Insert as early as possible: the producer that absorbs it may come long before `mover`.
        place = factors.next
        while place.op in ("placeholder", "get_attr"):
            place = place.next
        node = insert(place, target, factors, *args)
        node.meta[PREPARES] = node.meta[REARRANGED] = True
        return node

    rank, (source, *rest) = value(mover).dim(), arguments(mover)
    axis = value(factors).dim() - (rank - 1)
    if mover.target in _KEEP_CHANNELS or _pads_pixels(mover):
        return [factors]
    if mover.target in SHUFFLE.targets and rank == 4 and isinstance(rest[0], int):
        return [rearranged(aten.repeat_interleave.self_int, rest[0] ** 2, axis)]
    if mover.target not in CATS.targets or not isinstance(rest[0], int):
        return None
    if any(value(part).dim() != rank for part in source):
        return None
    if rest[0] % rank != 1:
        return [factors] * len(source)
    widths = [value(part).shape[1] for part in source]
    if not all(isinstance(width, int) for width in widths):
        return None
    starts = [sum(widths[:i]) for i in range(len(widths))]
    return [rearranged(aten.narrow.default, axis, *at) for at in zip(starts, widths, strict=True)]


def _pads_pixels(node: Node) -> bool:
    """Whether `node` pads only the spatial dimensions, with zeros or with copies of pixels."""
    if node.target not in PADS.targets or fill_of(node) not in (0, None):
        return False
    return len(arguments(node)[1]) <= 2 * (value(node).dim() - 2)


def _lift(product: Node, writes: Writes) -> None:
    """Rewrites `mover(x) * factors` as `mover(x * factors)`, and repeats that further up."""
    mover, factors = arguments(product)
    if mover.target not in MOVERS or not sole_user(mover) or value(mover).dim() < 3:
        return
    parts = arguments(mover)[0] if mover.target in JOINS else [arguments(mover)[0]]
    fits = is_channel_factor(product, factors, 1) and all(map(is_float32, parts))
    # If all parts are codes already, moving those is cheaper than moving their float products.
    if not fits or all(map(dequantize_behind, parts)) or value(product).requires_grad:
        return
    if writes.is_written(factors) or writes.is_written(product):
        return
    if any(map(writes.is_reshaped, (factors, mover, *parts))):
        return
    if (earlier := _factors_before(mover, factors)) is None:
        return
    scaled = [insert(mover, aten.mul.Tensor, *pair) for pair in zip(parts, earlier, strict=True)]
    mover.update_arg(0, scaled if mover.target in JOINS else scaled[0])
    product.replace_all_uses_with(mover)
    erase_unused([product])
    for each in scaled:
        _lift(each, writes)


def lift_activations(graph: Graph, writes: Writes) -> None:
    """Moves an activation into the parts of a cat, where it stands between that cat and a q."""
    for cat in [node for node in graph.nodes if node.target in CATS.targets and is_float32(node)]:
        activation = sole_user(cat)
        if activation is None or activation.target not in ACTIVATIONS:
            continue
        parts, reader = arguments(cat)[0], sole_user(activation)
        last = reader if reader and _scales_by_stored(reader) else activation
        if activation.all_input_nodes != [cat] or not follower(last, QUANTIZE):
            continue
        if not all(map(is_float32, parts)) or any(map(dequantize_behind, parts)):
            continue
        if value(cat).requires_grad or writes.is_written(activation):
            continue
        if any(map(writes.is_reshaped, (cat, *parts))):
            continue
        target: Any = activation.target
        cat.update_arg(
            0,
            [
                insert(cat, target, part, *activation.args[1:], **activation.kwargs)
                for part in parts
            ],
        )
        activation.replace_all_uses_with(cat)
        graph.erase_node(activation)


def lift_shuffles(graph: Graph, writes: Writes) -> None:
    """Rewrites `pixel_shuffle(conv + conv)` to shuffle each term, which the kernels do for free.

    Such a sum is a skip connection, or a layer applied to both bytes of a 16-bit input. An
    activation may stand between the sum and the shuffle.
    """
    for shuffle in graph.find_nodes(op="call_function", target=aten.pixel_shuffle.default):
        last, factor = arguments(shuffle)
        is_activated = last.target in ACTIVATIONS and len(last.all_input_nodes) == 1
        total = last.all_input_nodes[0] if is_activated else last
        if total.target is not aten.add.Tensor or value(total).requires_grad:
            continue
        terms = total.all_input_nodes
        are_layers = len(terms) == 2 and all(
            each.target in CONVOLUTIONS.targets
            and same_shape(value(each), value(total))
            and dequantize_behind(each.args[0])
            for each in terms
        )
        is_private = all(map(sole_user, (*terms, total, last))) and not writes.is_written(shuffle)
        if are_layers and is_private and isinstance(factor, int):
            for each in terms:
                total.replace_input_with(each, insert(each.next, shuffle.target, each, factor))
            total.meta[value_key(total)] = last.meta[value_key(last)] = value(shuffle)
            shuffle.replace_all_uses_with(last)
            graph.erase_node(shuffle)


def lift_factors(graph: Graph, writes: Writes) -> None:
    """Moves per-channel factors above ops that only move data, so that their q can move up too.

    A max pool is not such an op here, since a negative factor would turn it into a minimum.
    """
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if _scales_by_stored(node) and follower(node, QUANTIZE):
            _lift(node, writes)
