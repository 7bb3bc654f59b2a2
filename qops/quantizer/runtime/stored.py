"""Keeps a quantized weight's codes and scales as buffers of the module that owns the weight."""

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
    """One quantized weight, as the buffers `<name>_codes`, `_scales`, `_zeros` and `_gains`.

    The buffers are looked up in the module `home` on each use, since `.to()` and export replace
    them. The other attributes mirror those of `Layer`.
    """

    def __init__(self, home: nn.Module, name: str, layer: Layer) -> None:
        self.home, self.name, self.buffers = home, name, internals.buffers_of(home)
        self.names = [f"{name}_{role}" for role in ROLES]
        self.limit: Any = None  # A `Limit`, if the layer reads the model's input.
        self.put(layer)

    def put(self, layer: Layer) -> None:
        """Replaces the buffers and the settings by those of `layer`."""
        self.axis, self.groups, self.bits = layer.axis, layer.groups, layer.bits
        self.input, self.has_gains = layer.input, layer.gains is not None
        self.bytes = layer.input.bytes if layer.input else ()
        self.shape, self.largest = layer.shape, layer.largest
        # The length of the reduction: how many products are summed for each output.
        self.terms = math.prod(layer.codes.shape) // max(len(layer.scales), 1)
        # Cached native programs, which have the input's scale and zero point built in.
        self.blobs: dict[Any, Tensor] = {}
        self.buffers.pop(self.names[-1], None)
        zeros = torch.zeros_like(layer.scales, dtype=torch.int32)
        gains = [layer.gains.tensor(layer.codes.device)] if layer.gains else []
        self.buffers.update(
            zip(self.names, (layer.codes, layer.scales, zeros, *gains), strict=False)
        )

    def _buffer(self, role: int) -> Any:
        # Dynamo treats a tensor as a constant only if it is read as a module's attribute.
        if torch.compiler.is_dynamo_compiling():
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

    def dequantized(self, is_flipped: bool = False, call: spelling.Caller = _now) -> Tensor:
        """The result of dequantizing the codes, which is the weight divided by its gains."""
        codes, axis = (self.codes.T, 1 - self.axis) if is_flipped else (self.codes, self.axis)
        stored = codes, self.scales, self.zeros
        return spelling.weight(call, stored, axis, self.largest, self.groups, self.shape)

    def values(self) -> Tensor:
        """The float32 weight that the codes stand for, with the gains multiplied back in."""
        weight = self.dequantized()
        return (weight if self.gains is None else times_inputs(weight, self.gains)).contiguous()

    def assign(self, weight: Tensor) -> None:
        """Quantizes `weight` into the buffers.

        If the present codes are within one step of it they stay, so that writing a weight back does
        not undo the codes that calibration fitted.
        """
        if tuple(weight.shape) != self.shape or not weight.isfinite().all():
            raise ValueError(
                f"the rounded {self.name} takes finite values of shape {list(self.shape)}: assign "
                "a Parameter to the module to put a float weight in its place"
            )
        with torch.inference_mode(False):
            if not (layer := self.layer()).holds(weight := weight.to(self.codes.device)):
                self.put(layer.rounding(weight))


def stored_in(weight: Any) -> tuple[Stored | None, bool]:
    """The `Stored` of a quantized weight, or None, and whether `weight` is its transpose."""
    if isinstance(weight, RoundedTensor):
        return weight.stored, weight.is_flipped
    return None, False


def values_of(value: Any) -> Any:
    """`value`, with each quantized weight in it replaced by its dequantized float tensor."""
    if isinstance(value, RoundedTensor):
        values = value.stored.values().to(value.float_dtype)
        return values.T if value.is_flipped else values
    if type(value) in (list, tuple):
        return type(value)([values_of(each) for each in value])
    return value


class RoundedTensor(Tensor):
    """The fields of `QuantizedWeight`, as a base class that avoids a cycle with `functions`."""

    stored: Stored
    is_flipped: bool
    float_dtype: torch.dtype
