"""A layer's codes and scales, as buffers of the module whose weight they stand for."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from qops.quantizer import internals
from qops.quantizer.conversion import spelling
from qops.quantizer.recipe import Layer, times_inputs

ROLES = ("codes", "scales", "zeros", "gains")


def _now(op: Any, *args: Any) -> Any:
    return op(*args)


class Stored:
    """The buffers `<name>_codes`, `_scales`, `_zeros` and `_gains` of `home`.

    They are looked up on each use, since moving a module and exporting it put others there.
    """

    def __init__(self, home: nn.Module, name: str, layer: Layer) -> None:
        self.home, self.name, self.buffers = home, name, internals.buffers_of(home)
        self.names = [f"{name}_{role}" for role in ROLES]
        self.put(layer)

    def put(self, layer: Layer) -> None:
        self.axis, self.groups, self.bits = layer.axis, layer.groups, layer.bits
        self.input, self.has_gains = layer.input, layer.gains is not None
        self.bytes = layer.input.bytes if layer.input else ()
        self.shape, self.largest = layer.shape, layer.largest
        self.terms = math.prod(layer.codes.shape) // max(len(layer.scales), 1)
        self.blobs: dict[Any, Tensor] = {}  # Its programs on the CPU, which hold its rounding.
        self.limit: Any = None  # A `Limit`, if the layer reads the model's input.
        self.buffers.pop(self.names[-1], None)
        zeros = torch.zeros_like(layer.scales, dtype=torch.int32)
        gains = [layer.gains.tensor(layer.codes.device)] if layer.gains else []
        self.buffers.update(
            zip(self.names, (layer.codes, layer.scales, zeros, *gains), strict=False)
        )

    def _buffer(self, role: int) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It freezes only what it reads from a module.
            return getattr(self.home, self.names[role])
        return self.buffers[self.names[role]]

    @property
    def codes(self) -> Tensor:
        return self._buffer(0)

    @property
    def scales(self) -> Tensor:
        return self._buffer(1)

    @property
    def zeros(self) -> Tensor:
        return self._buffer(2)

    @property
    def gains(self) -> Tensor | None:
        return self._buffer(3) if self.has_gains else None

    def layer(self) -> Layer:
        return Layer(self.codes, self.scales, self.axis, self.groups, self.bits, self.input)

    def dequantized(self, is_flipped: bool = False) -> Tensor:
        """The weight divided by its gains, as dq gives it."""
        codes, axis = (self.codes.T, 1 - self.axis) if is_flipped else (self.codes, self.axis)
        stored = codes, self.scales, self.zeros
        return spelling.weight(_now, stored, axis, self.largest, self.groups, self.shape)

    def values(self) -> Tensor:
        weight = self.dequantized()
        return (weight if self.gains is None else times_inputs(weight, self.gains)).contiguous()

    def assign(self, weight: Tensor) -> None:
        """Rounds new values. The fitted codes stay if they are a rounding of those too."""
        if tuple(weight.shape) != self.shape or not weight.isfinite().all():
            raise ValueError(
                f"the rounded {self.name} takes finite values of shape {list(self.shape)}: assign "
                "a Parameter to the module to put a float weight in its place"
            )
        with torch.inference_mode(False):
            if not (layer := self.layer()).holds(weight := weight.to(self.codes.device)):
                self.put(layer.rounding(weight))


def stored_in(weight: Any) -> tuple[Stored | None, bool]:
    """What stands behind a rounded weight, and whether it is the transpose of that."""
    if isinstance(weight, RoundedTensor):
        return weight.stored, weight.is_flipped
    return None, False


def values_of(value: Any) -> Any:
    """`value` with float tensors in place of the rounded weights in it."""
    if isinstance(value, RoundedTensor):
        values = value.stored.values().to(value.float_dtype)
        return values.T if value.is_flipped else values
    if type(value) in (list, tuple):
        return type(value)([values_of(each) for each in value])
    return value


class RoundedTensor(Tensor):
    """The data of a `QuantizedWeight`, apart from what it does, which builds on `functions`."""

    stored: Stored
    is_flipped: bool
    float_dtype: torch.dtype
