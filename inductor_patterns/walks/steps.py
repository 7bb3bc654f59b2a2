"""Translates a group's nodes into the steps of a walk's `Plan`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from inductor_patterns.epilogue import ACTIVATIONS, activation_of
from inductor_patterns.targets import CASTS, aten, is_copy
from inductor_patterns.walks.members import (
    ARITHMETIC,
    DEQUANTIZE,
    QUANTIZE,
    is_vector,
    named,
    product_of,
)
from qops.graphs.nodes import arguments, same_shape, value
from qops.ops.cat import CAT, CATS
from qops.ops.conv import CONV2D
from qops.ops.lookup import LOOKUP
from qops.ops.pointwise import POINTWISE
from qops.ops.shuffle import PIXEL_SHUFFLE
from qops.spec.values import CODE_RANGES, HALVES, Epilogue
from qops.spec.walk import Frame, Plan, Result, Step

# Given a weight, returns the nodes of its packed filters and of each filter's sum of codes.
Prepare = Callable[[Node], tuple[Node, Node]]

# The ops whose value is the same for every pixel.
_FIXED = ("number", "vector", "filters", "table")
# The ops that sum over pixels, and so need not round exactly as eager does.
_SUMS = ("product", "resize")
# Near this number float32 values are 1 apart, so adding it rounds to an integer.
_MAGIC = 1.5 * 2**23
_NO_FRAME = Frame(())
# The arguments in which the convolutions of a high and a low byte agree.
_LAYER = (
    *("weight", "weight_scale", "weight_scale_tensor", "weight_zero_point_tensor"),
    *("stride", "padding", "dilation", "shuffle"),
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _rounding(given: Any) -> tuple[Any, ...]:
    return given.out_scale, given.out_zero_point, given.out_qmin, given.out_qmax, given.out_dtype


def _shift(given: Any) -> int:
    """The zero point of a convolution's input, once its codes are made signed."""
    return given.x_zero_point - (0 if value(given.x).dtype.is_signed else 128)


class Steps:
    """Builds a walk's plan. A value is the index of its step, and nodes are translated on demand.

    Attributes:
        frames: The group's nodes, each with the tile layout of its result.
        padded: Maps an earlier walk's result to the tensor that holds it with padded channels.
        resizes: The resizes that the walk computes in place of loading their results.
        prepare: Gives a weight's prepared forms. If it is None, each call prepares the weights.
        steps: The steps so far.
        tensors: The walk's tensor arguments, which steps refer to by slot.
        numbers: The walk's scalar arguments, likewise.
    """

    def __init__(
        self,
        frames: dict[Node, Frame],
        padded: dict[Node, Node],
        resizes: set[Node],
        prepare: Prepare | None,
    ):
        self.frames, self.padded, self.prepare = frames, padded, prepare
        self.resizes = resizes
        self.steps: list[Step] = []
        self.tensors: list[Node] = []
        self.numbers: list[float] = []
        self._known: dict[Any, int] = {}
        self._fixed: set[int] = set()  # The steps that do not depend on the pixel.
        # The steps that depend on a convolution or a resize, and have not been rounded since.
        self._after_product: set[int] = set()
        self._measures: list[int] = []  # The steps from which the walk's image size can be read.

    def _add(self, op: str, frame: Frame, *reads: int, **more: Any) -> int:
        index = len(self.steps)
        if op in _FIXED or (reads and op not in _SUMS and self._fixed.issuperset(reads)):
            self._fixed.add(index)
        if op in _SUMS or (op != "saturate" and not self._after_product.isdisjoint(reads)):
            self._after_product.add(index)
        self.steps.append(Step(op, frame, reads, **more))
        return index

    def _slot(self, tensor: Node) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _once(self, key: Any, make: Callable[[], int]) -> int:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _number(self, number: float) -> int:
        self.numbers.append(float(number))
        return self._add("number", _NO_FRAME, slot=len(self.numbers) - 1)

    def _vector(self, node: Node, frame: Frame, size: int = 1) -> int:
        """The step that loads a per-channel vector. Each element serves `size` channels."""
        return self._once(
            (node, frame, size),
            lambda: self._add("vector", frame, slot=self._slot(node), size=size),
        )

    def _load(self, node: Node, frame: Frame) -> int:
        size = frame.channels // frame.shuffle**2
        if frame.shuffle == 1 and node in self.padded and value(node).shape[1] == size:
            node, size = self.padded[node], value(self.padded[node]).shape[1]
        return self._add("load", frame, slot=self._slot(node), size=size)

    def _resized(self, node: Node, frame: Frame) -> int:
        given = named(node)
        source = self.padded.get(given.x, given.x) if frame.shuffle == 1 else given.x
        numbers = map(self._number, (*(given.scale_factors or (0, 0)), given.x_zero_point))
        rule = "corners" if given.align_corners else "bilinear"
        slot, size = self._slot(source), value(source).shape[1]
        found = self._add("resize", frame, *numbers, slot=slot, name=rule, size=size)
        return self._times(found, given.x_scale, frame)

    def of(self, given: Any, frame: Frame, whole: Node | None = None) -> int:
        """The step that gives `given`, which is a number or a node of floats or codes.

        An outside tensor with the shape of the node `whole` is loaded as an image, even if it could
        pass for a per-channel vector.
        """
        if not isinstance(given, Node):
            return self._number(given)
        if given in self.frames:
            return self._once(given, lambda: self._spell(given, self.frames[given]))
        if given in self.resizes:
            return self._once((given, frame), lambda: self._resized(given, frame))
        is_whole = whole is not None and same_shape(value(given), value(whole))
        if is_vector(given) and value(given).is_floating_point() and not is_whole:
            return self._vector(given, frame, frame.shuffle**2)
        loaded = self._once((given, frame), lambda: self._load(given, frame))
        if is_whole and frame.shuffle == 1:
            self._measures.append(loaded)
        if value(given).dtype in HALVES:
            return self._add("cast", frame, loaded, name="float32")
        return loaded

    def _real(self, given: Any, node: Node) -> int:
        """The step that gives the operand `given` of `node` as floats."""
        found = self.of(given, frame := self.frames[node], node)
        if isinstance(given, Node) and not value(given).is_floating_point():
            return self._add("cast", frame, found, name="float32")
        return found

    def _times(self, x: int, number: float, frame: Frame) -> int:
        return x if number == 1 else self._add("mul", frame, x, self._number(number))

    def _dequantized(
        self, codes: Node, scale: float, zero_point: int, frame: Frame, whole: Node
    ) -> int:
        found = self.of(codes, frame, whole)
        if value(codes).is_floating_point():
            return found
        return self._times(
            self._add("centre", frame, found, self._number(zero_point)), scale, frame
        )

    def _quantized(self, x: int, frame: Frame, scale: float, zero_point: int, *rest: Any) -> int:
        *bounds, dtype = rest
        if dtype.is_floating_point:
            return self._add("cast", frame, x, name=dtype_name(dtype)) if dtype in HALVES else x
        inverse = self._number(1 / scale)
        if x in self._after_product:  # Ties may round either way here, so one fma will do.
            x = self._add("fma", frame, x, inverse, self._number(zero_point))
        else:
            # Round before adding the zero point, so that ties fall as they do in eager.
            x = self._add("add", frame, self._add("mul", frame, x, inverse), self._number(_MAGIC))
            x = self._add("add", frame, x, self._number(zero_point - _MAGIC))
        if tuple(bounds) != CODE_RANGES[dtype]:
            x = self._activated(x, frame, Epilogue("hardtanh", alpha=bounds[0], beta=bounds[1]), 1)
        return self._add("saturate", frame, x, name=dtype_name(dtype))

    def _activated(self, x: int, frame: Frame, given: Any, size: int) -> int:
        """Applies the activation in `given`. Each element of its slope serves `size` channels."""
        slope = given.slope and self._vector(given.slope, frame, size)
        name, ends = given.activation, (given.alpha, given.beta)
        if name == "prelu":
            return self._add("activation", frame, x, slope, slope, name=name)
        if name != "none" and (name, *ends) != ("hardtanh", -torch.inf, torch.inf):
            x = self._add("activation", frame, x, *map(self._number, ends), name=name)
        return x if slope is None else self._add("mul", frame, x, slope)

    def _finished(self, x: int, node: Node, given: Any, size: int) -> int:
        """Applies a fused op's residual, activation and output quantization to `x`."""
        frame = self.frames[node]
        if given.residual:
            affine = given.residual_scale, given.residual_zero_point
            residual = self._dequantized(given.residual, *affine, frame, node)
            if gains := given.residual_scale_tensor:
                residual = self._add("mul", frame, residual, self._vector(gains, frame))
            x = self._add("add", frame, x, residual)
        return self._quantized(self._activated(x, frame, given, size), frame, *_rounding(given))

    def _sums(self, given: Any, low: Any, frame: Frame) -> tuple[int, float]:
        """The step for a convolution's integer sums, and the zero point that they include.

        `low` is None, or the same layer on a low byte, whose sums are added in units of these.
        """
        zero_points = given.weight_zero_point_tensor
        slot = self.steps[self._vector(zero_points, frame)].slot if zero_points else -1
        packed = self.prepare(given.weight)[0] if self.prepare else given.weight

        def multiply(each: Any, *reads: int, **slots: int) -> int:
            product = product_of(each, self.frames.get(each.x), slot)
            filters = self._once(
                (packed, frame, product),
                lambda: self._add("filters", frame, slot=self._slot(packed), product=product),
            )
            if product.source:
                return self._add("product", frame, filters, self.of(each.x, frame), product=product)
            reads, own = (filters, self._number(_shift(each)), *reads), self._source(each)
            self._measures.append(
                self._add("product", frame, *reads, slot=own, product=product, **slots)
            )
            return self._measures[-1]

        if low is None:
            return multiply(given), _shift(given)
        ratio = low.x_scale * low.gain / (given.x_scale * given.gain)
        if given.x in self.frames or low.x in self.frames:
            sums = self._add("fma", frame, multiply(low), self._number(ratio), multiply(given))
        else:
            numbers = self._number(_shift(low)), self._number(ratio)
            sums = multiply(given, *numbers, low_slot=self._source(low))
        return sums, _shift(given) + ratio * _shift(low)

    def _source(self, given: Any) -> int:
        return self._slot(self.padded.get(given.x, given.x))

    def _low_byte(self, given: Any) -> Any:
        """The residual's arguments, if it is this same layer on other codes, with no epilogue.

        That is the low byte of a 16-bit input. Its sums can be added before the scale is applied.
        """
        low = given.residual
        if low not in self.frames or low.target is not CONV2D.overload or len(low.users) > 1:
            return None
        other = named(low)
        is_bare = not (other.bias or other.residual) and other.activation == "none"
        is_same = all(getattr(given, name) == getattr(other, name) for name in _LAYER)
        is_same = is_same and same_shape(value(given.x), value(other.x))
        is_float = other.out_dtype == torch.float32 and given.gain == 1
        return other if is_bare and is_same and is_float else None

    def _convolution(self, node: Node, frame: Frame) -> int:
        low = self._low_byte(given := named(node))
        sums, shifts = self._sums(given, low, frame)
        if low:
            given.residual = None
        factor, scales = given.x_scale * given.gain, given.weight_scale_tensor
        if scales:
            scale = self._add("mul", frame, self._vector(scales, frame), self._number(factor))
        else:
            scale = self._number(factor * given.weight_scale)
        bias = self._vector(given.bias, frame) if given.bias else self._number(0)
        # Fold the input's zero point into the bias: subtract it times each filter's sum of codes,
        # where the weight's own zero point is taken off each code.
        zero_points, count = given.weight_zero_point_tensor, value(given.weight)[0].numel()
        middle = self._vector(zero_points, frame) if zero_points else None
        middle = self._number(given.weight_zero_point) if middle is None else middle
        summed = self.prepare(given.weight)[1] if self.prepare else given.weight
        totals = self._add("vector", frame, slot=self._slot(summed), name="sums")
        totals = self._add("fma", frame, middle, self._number(-count), totals)
        excess = self._add("mul", frame, totals, self._number(-shifts))
        bias = self._add("fma", frame, excess, scale, self._times(bias, given.gain, frame))
        return self._finished(self._add("fma", frame, sums, scale, bias), node, given, 1)

    def _pointwise(self, node: Node, frame: Frame) -> int:
        given = named(node)
        x = self._dequantized(given.x, given.x_scale, given.x_zero_point, frame, node)
        if given.factor:
            affine = given.factor_scale, given.factor_zero_point
            x = self._add("mul", frame, x, self._dequantized(given.factor, *affine, frame, node))
        return self._finished(self._times(x, given.gain, frame), node, given, frame.shuffle**2)

    def _moved(self, x: Node, scale: float, zero_point: int, given: Any) -> int:
        """Requantizes a part of a cat, or a shuffle's input, to the result's parameters."""
        frame, dtype = self.frames.get(x, Frame.of(value(x).shape[1])), value(x).dtype
        if (scale, zero_point, *CODE_RANGES.get(dtype, (0, 0)), dtype) == _rounding(given):
            return self.of(x, frame, x)
        values = self._dequantized(x, scale, zero_point, frame, x)
        return self._quantized(values, frame, *_rounding(given))

    def _looked_up(self, node: Node, frame: Frame) -> int:
        """Adds a table lookup. Two byte entries are packed into each of the table's numbers."""
        given = named(node)
        table = self._add("table", _NO_FRAME, slot=len(self.numbers))
        pairs = zip(given.table[::2], given.table[1::2], strict=True)
        self.numbers += [float(low % 256 + high % 256 * 256) for low, high in pairs]
        codes = self.of(given.codes, frame, node)
        return self._add("lookup", frame, codes, table, name=dtype_name(given.out_dtype))

    def _spell(self, node: Node, frame: Frame) -> int:
        """Adds the steps that compute the member `node`, and returns the one with its value."""
        x, *rest = arguments(node)
        if node.target is CONV2D.overload:
            return self._convolution(node, frame)
        if node.target is POINTWISE.overload:
            return self._pointwise(node, frame)
        if node.target is LOOKUP.overload:
            return self._looked_up(node, frame)
        if node.target is PIXEL_SHUFFLE.overload:
            return self._moved(x, rest[0], rest[1], named(node))
        if node.target is CAT.overload:
            parts = zip(x, *rest[:2], strict=True)
            return self._add(
                "cat", frame, *(self._moved(n, s, z, named(node)) for n, s, z in parts)
            )
        if is_copy(node) or node.target is aten.pixel_shuffle.default:
            return self.of(x, frame, node)
        if node.target in CATS.targets:
            return self._add("cat", frame, *(self.of(n, Frame.of(value(n).shape[1]), n) for n in x))
        if node.target is DEQUANTIZE:
            return self._dequantized(x, rest[0], rest[1], frame, node)
        x = self._real(x, node)
        if node.target is QUANTIZE:
            return self._quantized(x, frame, *rest)
        if node.target in CASTS:
            return self._add("cast", frame, x, name=dtype_name(value(node).dtype))
        if node.target in ACTIVATIONS:
            return self._activated(x, frame, activation_of(node), frame.shuffle**2)
        if node.target is aten.round.default:
            return self._add("round", frame, x)
        op, (other, alpha, *_) = ARITHMETIC[node.target], (*rest, 1)
        if op == "div" and not isinstance(other, Node):
            op, other = "mul", 1 / other  # As PyTorch does on a GPU.
        return self._add(op, frame, x, self._times(self._real(other, node), alpha, frame))

    def store(self, node: Node, channels: int) -> None:
        frame = self.frames[node]
        self._add("store", frame, self.of(node, frame), size=channels)

    def finish(self, results: list[Result], colours_last: bool) -> Plan:
        """Returns the plan, ordered as pixel-independent steps, then loads, then the rest.

        Loads go early because the compiler could not move one above a store.
        """

        def rank(index: int) -> int:
            is_load = self.steps[index].op in ("load", "resize")
            return 0 if index in self._fixed else 1 if is_load else 2

        order = sorted(range(len(self.steps)), key=rank)
        place, slots = {old: new for new, old in enumerate(order)}, len(self.tensors)
        steps = []
        for step in map(self.steps.__getitem__, order):
            if step.op == "store":
                step, slots = replace(step, slot=slots), slots + 1
            frame = replace(step.frame, colours_last=colours_last and step.frame.shuffle > 1)
            steps.append(replace(step, frame=frame, reads=tuple(place[i] for i in step.reads)))
        return Plan(
            tuple(steps),
            len(self._fixed),
            place[self._measures[0]],
            tuple(results),
            bool(self.prepare),
        )
