"""Decides which nodes can be members of a walk, and what resources each needs."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node

from inductor_patterns import internals
from inductor_patterns.declining import Declined, require
from inductor_patterns.epilogue import ACTIVATIONS, activation_of
from inductor_patterns.internals import OpOverload, statically_known_true
from inductor_patterns.mutation import Writes
from inductor_patterns.targets import CASTS, aten, decomposed, is_copy
from qops.graphs.nodes import arguments, has_format, same_shape, value
from qops.ops.cat import CAT, CATS
from qops.ops.conv import CONV2D
from qops.ops.layout import format_of
from qops.ops.lookup import LOOKUP
from qops.ops.pointwise import POINTWISE
from qops.ops.providers import uses_triton
from qops.ops.schema import OPS, Op
from qops.ops.shuffle import PIXEL_SHUFFLE
from qops.routes import SYMMETRIC
from qops.spec.gpus import has_kernels
from qops.spec.kernels import Window
from qops.spec.values import BYTES, HALVES
from qops.spec.walk import DEPTH, Frame, Product

_OPS: dict[Any, Op] = {op.overload: op for op in (CONV2D, POINTWISE, CAT, LOOKUP, PIXEL_SHUFFLE)}
_BY_OVERLOAD = {op.overload: op for op in OPS}
ARITHMETIC = {
    getattr(getattr(aten, name), overload): name
    for name in ("add", "sub", "mul", "div")
    for overload in ("Tensor", "Scalar")
}
QUANTIZE = decomposed.quantize_per_tensor.default
DEQUANTIZE = decomposed.dequantize_per_tensor.default
TARGETS = {
    *(*ARITHMETIC, *CASTS, *ACTIVATIONS, *CATS.targets, aten.round.default, QUANTIZE, DEQUANTIZE),
    *(aten.pixel_shuffle.default, *_OPS),
}
JOINS = (*CATS.targets, CAT.overload)
SHUFFLES = (aten.pixel_shuffle.default, PIXEL_SHUFFLE.overload)

_MOST_CHANNELS = 128
# The most tensor-core steps ("chunks") in a convolution's window. Each chunk's codes take four
# registers, and 18 chunks hold 3×3 over 64 channels.
_MOST_CHUNKS = 18


@dataclass
class Member:
    """What a node needs from the walk that it joins.

    Attributes:
        operands: The inputs that it can take from registers.
        frame: The tile layout of its result, or None if that follows from its operands.
        vectors: How many values it holds for each channel, by the node that they belong to.
        weights: The bytes of shared memory that it needs, by weight node.
    """

    operands: list[Node]
    frame: Frame | None = None
    vectors: dict[Node, int] = field(default_factory=dict)
    weights: dict[Node, int] = field(default_factory=dict)


def is_noted(node: Node, note: str) -> bool:
    """Whether the quantizer annotated `node` with `note`, one of the keys in `qops.routes`."""
    return bool(node.meta.get("custom", {}).get(note))


def named(node: Node) -> Any:
    """The arguments of the fused op `node`, as attributes with the names in its schema."""
    op = _BY_OVERLOAD[node.target]
    given = dict(zip(op.names, arguments(node), strict=True))
    if op is CONV2D and is_noted(node, SYMMETRIC):
        given["weight_zero_point_tensor"] = None
    return SimpleNamespace(**given)


def is_vector(node: Node) -> bool:
    """Whether `node` has size 1 in every dimension but an image's channels."""
    sizes = list(value(node).shape)
    others = [size for dim, size in enumerate(sizes) if dim != len(sizes) - 3]
    return all(statically_known_true(size == 1) for size in others)


def is_one_pixel(given: Any) -> bool:
    """Whether a convolution with the `named` arguments `given` is 1×1, unstrided and unpadded."""
    taps = value(given.weight).shape[2:]
    return max(*taps, *given.stride) == 1 and not any(given.padding)


def product_of(given: Any, source: Frame | None = None, zero_points: int = -1) -> Product:
    """Describes a convolution's integer product for the plan, from its `named` arguments."""
    codes = value(given.weight)
    pairs: Any = map(tuple, (codes.shape[2:], given.stride, given.padding[:2], given.dilation))
    middle = 0 if codes.dtype.is_signed else 128
    return Product(
        Window(*pairs), tuple(given.padding[2:]), codes.shape[1], source, zero_points, middle
    )


def eager_format(node: Node) -> torch.memory_format | None:
    """The memory format of the example value of `node`, or None if its strides fit none."""
    formats = format_of(value(node)), torch.channels_last, torch.contiguous_format
    return next((each for each in formats if has_format(value(node), each)), None)


def _elementwise(node: Node, *given: Any) -> Member:
    tensors = [each for each in given if isinstance(each, Node)]
    whole = [each for each in tensors if same_shape(value(each), value(node))]
    vectors = {each: 1 for each in tensors if each not in whole and is_vector(each)}
    return Member(whole, None, vectors)


def given_as_tensors(given: Any) -> set[str]:
    """The names of the scales and zero points that are given as tensors, not as numbers."""
    return {name for name, each in vars(given).items() if name.endswith("_tensor") and each}


def _with_epilogue(node: Node, given: Any, *operands: Any) -> Member:
    member = _elementwise(node, *operands, given.residual)
    tensors = given_as_tensors(given)
    if (gains := given.residual_scale_tensor) and node.target is CONV2D.overload:
        require(value(gains).numel() > 1, "its residual's scale is a tensor")
        tensors.remove("residual_scale_tensor")
    require(all(name.startswith("weight") for name in tensors), "a scale is a tensor")
    member.vectors |= {each: 1 for each in (given.slope, gains) if each}
    return member


def _convolution(node: Node) -> Member:
    given = named(node)
    require(all(isinstance(size, int) for size in value(given.weight).shape), "its weight varies")
    product, frame = product_of(given), Frame.of(len(value(given.weight)), given.shuffle)
    chunks = product.window.size[0] * product.chunks
    require(given.groups == 1 and chunks <= _MOST_CHUNKS, "its window is too large")
    require(frame.channels <= _MOST_CHANNELS, "it has too many filters")
    is_centred = given.weight_zero_point == product.middle
    require(given.weight_zero_point_tensor or is_centred, "its weight is shifted")
    member = _with_epilogue(node, given)
    member.operands += [given.x] if is_one_pixel(given) else []
    member.frame, member.weights = frame, {given.weight: chunks * DEPTH * frame.columns}
    member.vectors[given.weight] = 2  # A scale and a bias.
    return member


def _describe(node: Node) -> Member:
    """What `node` needs from a walk. Raises `Declined` if no walk can compute it."""
    first, *rest = arguments(node)
    dtypes = {value(each).dtype for each in (node, *node.all_input_nodes)}
    if node.target is CONV2D.overload:
        require(torch.int16 not in dtypes, "it has 16-bit codes")
        return _convolution(node)
    require(dtypes <= {torch.float32, *HALVES, *BYTES}, "it has another dtype")
    if node.target is POINTWISE.overload:
        return _with_epilogue(node, given := named(node), given.x, given.factor)
    if node.target is LOOKUP.overload:
        return _elementwise(node, first)
    require(node.target not in _OPS or not given_as_tensors(named(node)), "a scale is a tensor")
    if node.target in SHUFFLES:
        return Member([first])
    if node.target in JOINS:
        if node.target is CAT.overload:
            require({*named(node).modes} == {"none"}, "it resizes")
        dim = named(node).dim if node.target is CAT.overload else rest[0]
        require(dim in (1, -3) and (len(dtypes) == 1 or node.target in _OPS), "it joins others")
        sizes = [value(each).shape for each in first]
        require(all(len(s) == 4 and isinstance(s[1], int) and s[1] for s in sizes), "a part varies")
        return Member(list(first))
    if node.target in CASTS and not is_copy(node):
        require(value(node).dtype != torch.int8, "it wraps")
        require(value(node).is_floating_point() or value(first).is_floating_point(), "it wraps")
    elif node.target is QUANTIZE:
        require(value(first).dtype == torch.float32, "it computes in half precision")
    elif not is_copy(node):
        require(value(node).dtype == torch.float32, "it computes in another dtype")
    if node.target in ACTIVATIONS:
        require(activation := activation_of(node), "its bounds vary")
        member = _elementwise(node, first)
        member.vectors |= {each: 1 for each in [getattr(activation, "slope", None)] if each}
        return member
    if node.target in ARITHMETIC:
        numbers = (each for each in (first, *rest) if not isinstance(each, Node))
        require(all(isinstance(each, int | float) for each in numbers), "a number is complex")
        require(not (ARITHMETIC[node.target] == "div" and rest[0] == 0), "it divides by zero")
        return _elementwise(node, first, rest[0])
    return _elementwise(node, first)


def member_of(node: Node, writes: Writes) -> Member | None:
    """What `node` needs from a walk, or None if it cannot join one."""
    if not (isinstance(node.target, OpOverload) and (node.target in TARGETS or is_copy(node))):
        return None
    result, nodes = value(node), [node, *node.all_input_nodes]
    held = [value(each) for each in nodes]
    if not all(isinstance(t, torch.Tensor) and t.device == result.device for t in held):
        return None
    if result.dim() != 4 or not (uses_triton(result.device) and has_kernels(result.device)):
        return None
    if not isinstance(result.shape[1], int) or not 0 < result.shape[1] <= _MOST_CHANNELS:
        return None
    if result.requires_grad or internals.depends_on_data(held) or eager_format(node) is None:
        return None
    # A walk runs at its last member's position, so an in-place write could change what it reads.
    if any(writes.is_written(each) or writes.is_reshaped(each) for each in nodes):
        return None
    try:
        member = _describe(node)
    except Declined:
        return None
    return member if member.frame or member.operands else None
