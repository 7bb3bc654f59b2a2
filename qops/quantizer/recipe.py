"""What calibration decides, as plain data that is keyed by the model's own names.

A recipe describes the float model's own values, before anything is folded. `conversion.apply`
decides where gains and batch norms are folded.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

_SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Gains:
    """A factor for each channel of a value. `trailing` dimensions follow its channel axis."""

    factors: tuple[float, ...]
    trailing: int

    def tensor(self, device: torch.device) -> Tensor:
        """The factors, shaped to broadcast with the value."""
        found = torch.tensor(self.factors, dtype=torch.float32, device=device)
        return found.view(-1, *[1] * self.trailing)


@dataclass(frozen=True)
class Rounding:
    """How an activation is quantized: x becomes `dq(q(x × gains)) / gains`, with signed codes.

    Codes of more than eight `bits` are split into a high and a low byte: see `bytes`.

    Attributes:
        span: Where the range comes from. With "calibration" the scale and zero point are static.
            Otherwise each call finds them, for each "token" or for the whole "tensor".
    """

    scale: float = 1.0
    zero_point: int = 0
    bits: int = 8
    gains: Gains | None = None
    span: Literal["calibration", "token", "tensor"] = "calibration"

    @property
    def code_range(self) -> tuple[int, int, torch.dtype]:
        half = 1 << (self.bits - 1)
        return -half, half - 1, torch.int8 if self.bits <= 8 else torch.int16

    @property
    def bytes(self) -> tuple["Rounding", ...]:
        """The 8-bit roundings that add up to this one. The second rounds the first's residual."""
        if self.bits <= 8:
            return (self,)
        ratio = 1 << (self.bits - 8)
        high = Rounding(self.scale * ratio, self.zero_point // ratio, 8, self.gains)
        return high, Rounding(self.scale, 0, 8, self.gains)

    def widened(self, bits: int) -> "Rounding":
        """This 8-bit rounding with more bits, and twice the range so that outliers fit too."""
        ratio = 1 << (bits - 8)
        return Rounding(2 * self.scale / ratio, self.zero_point * ratio, bits, self.gains)

    @property
    def ends(self) -> tuple[float, float]:
        """The lowest and the highest value that the codes can represent, gains included."""
        low, high, _ = self.code_range
        return (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale

    @staticmethod
    def covering(low: float, high: float, gains: Gains | None = None) -> "Rounding":
        """The 8-bit rounding whose range holds `low`, `high` and an exact zero."""
        ends = torch.tensor([min(low, 0), max(high, 0)], dtype=torch.float32, device="cpu")
        scale = ((ends[1] - ends[0]) / 255).clamp_min(torch.finfo(torch.float32).eps)
        return Rounding(float(scale), min(-128 - int((ends[0] / scale).round()), 127), 8, gains)


def times_inputs(weight: Tensor, factors: Tensor) -> Tensor:
    """Multiplies a convolution's or a linear layer's `weight` by a factor per input channel."""
    groups = factors.numel() // weight.shape[1]
    grouped = weight.reshape(groups, -1, weight.shape[1], weight.shape[2:].numel())
    return (grouped * factors.view(groups, 1, -1, 1)).reshape(weight.shape)


def along(axis: int, factors: Tensor, rank: int) -> Tensor:
    """Reshapes `factors` to broadcast along `axis` of a tensor with `rank` dimensions."""
    return factors.view(-1, *[1] * (rank - 1 - axis))


def swap_within_groups(weight: Tensor, groups: int) -> Tensor:
    """Turns [in, out / groups, ...] into [out, in / groups, ...], and back."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class Layer:
    """A quantized weight. Its codes represent the float weight divided by the gains of `input`.

    Attributes:
        axis: The output-channel dimension of `codes`, which has one scale per entry.
        groups: Above 1 only for a grouped transposed convolution. Its float weight has no single
            output-channel axis, so its codes are kept as [out, in / groups, ...].
        input: How the layer quantizes its input when it runs alone, outside a trace.
    """

    codes: Tensor
    scales: Tensor
    axis: int = 0
    groups: int = 1
    bits: int = 8
    input: Rounding | None = None

    @property
    def largest(self) -> int:
        return (1 << (self.bits - 1)) - 1

    @property
    def gains(self) -> Gains | None:
        return self.input.gains if self.input else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the float weight."""
        if self.groups == 1:
            return tuple(self.codes.shape)
        outputs, inputs, *taps = self.codes.shape
        return inputs * self.groups, outputs // self.groups, *taps

    @property
    def weight_type(self) -> str:
        """The weight's type as users see it, such as `int8[16, 3, 3, 3]`."""
        return f"int{self.bits}{list(self.shape)}"

    @property
    def input_type(self) -> str:
        """The input's type as users see it. Embeddings and LSTMs have no input rounding."""
        if self.input is None:
            return "float"
        kind = str(self.input.code_range[2]).removeprefix("torch.")
        return kind if self.input.span == "calibration" else f"dynamic {kind}"

    def values(self) -> Tensor:
        """The float32 weight that the codes stand for."""
        weight = self.codes * along(self.axis, self.scales, self.codes.ndim)
        if self.gains:
            weight = times_inputs(weight, self.gains.tensor(weight.device))
        return (swap_within_groups(weight, self.groups) if self.groups > 1 else weight).contiguous()

    def arranged(self, weight: Tensor) -> Tensor:
        """A float weight, divided by the gains and with its dimensions ordered like the codes'."""
        weight = weight.detach().float()
        if self.gains:
            weight = times_inputs(weight, 1 / self.gains.tensor(weight.device))
        return swap_within_groups(weight, self.groups) if self.groups > 1 else weight

    def rounding(self, weight: Tensor) -> "Layer":
        """A copy of this layer with new scales, and `weight` rounded to the nearest codes."""
        weight = self.arranged(weight)
        peaks = weight.movedim(self.axis, 0)[..., None].flatten(1).abs().amax(1)
        scales = (peaks / self.largest).clamp_min(_SMALLEST_SCALE)
        codes = (weight / along(self.axis, scales, weight.ndim)).round()
        return replace(self, scales=scales).with_codes(codes)

    def with_codes(self, codes: Tensor) -> "Layer":
        """A copy with `codes`, laid out for the kernels: the reduced dimension is innermost.

        Filters are [kH, kW, out, in] in memory. Channels-last filters would change the strides of
        an eager convolution's result, and these do not.
        """
        order = list(range(codes.ndim))
        if codes.ndim == 2 and self.axis == 1:
            order = [1, 0]
        elif codes.ndim == 4 and self.axis == 0 and self.groups == 1:
            order = [2, 3, 0, 1] if min(codes.shape[1], codes.shape[2:].numel()) > 1 else order
        laid_out = torch.empty_permuted(codes.shape, order, dtype=torch.int8, device=codes.device)
        return replace(self, codes=laid_out.copy_(codes))

    def holds(self, weight: Tensor) -> bool:
        """Whether each code is within one quantization step of `weight`."""
        steps = self.arranged(weight) / along(self.axis, self.scales, self.codes.ndim)
        return bool(((steps - self.codes).abs() <= 1.01).all())


@dataclass(frozen=True, eq=False)
class Candidate:
    """A layer with an input range of its own, which a repair may give more bits.

    Attributes:
        noise: The noise that 8-bit rounding of the input adds to the model's results, as a share of
            their energy.
        work: The estimated cost of a second byte for the input, in multiply-adds.
        name: The layer's name, as `skip=` takes it.
        products: The layer's multiply-adds. `work` also counts the passes over its values.
    """

    layer: Layer
    noise: float
    work: int
    name: str
    products: int


# Maps each use of a value, by its name from `graph.keys`, to its `Rounding`, or for a weight to the
# name of its `Layer`. A use that is not listed reads the float value.
Uses = dict[str, Rounding | str]
# A key of `Uses` that only a state dict of an older format gives. Its value describes an operand
# that the stored graph had, and that cannot be recovered as a tensor of the model.
LOST = "lost"


@dataclass
class Recipe:
    """All that is needed to turn a float model into its quantized version.

    Attributes:
        layers: The quantized weights, by the path of the float weight that each replaces. A weight
            that is computed, or is also read in float, gets a new name such as "head.rounded_0".
        uses: The `Uses` of each traced module, by its path. The layers' names in them are relative
            to that module.
        incomplete: The traced modules that can run only their traces. They were loaded from a state
            dict that held only the tensors that one trace read, and not all that their code needs.
    """

    layers: dict[str, Layer] = field(default_factory=dict)
    uses: dict[str, Uses] = field(default_factory=dict)
    incomplete: list[str] = field(default_factory=list)


def joined(*steps: str) -> str:
    """Joins the steps of a module path. The root's path is the empty string."""
    return ".".join(filter(None, steps))


def layers_only(uses: Uses) -> Uses:
    """Keeps only the uses of weights, so that each layer quantizes as it does outside a trace."""
    return {name: use for name, use in uses.items() if isinstance(use, str)}
