"""What calibration decides, as plain data under the model's own names.

A recipe speaks of true values. Where gains and norms are folded is up to `conversion.apply`.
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
        """In the shape that broadcasts with the value."""
        found = torch.tensor(self.factors, dtype=torch.float32, device=device)
        return found.view(-1, *[1] * self.trailing)


@dataclass(frozen=True)
class Rounding:
    """A value x becomes `dq(q(x × gains)) / gains`, with signed codes of `bits` bits.

    More than eight bits are a high and a low byte, each of which is an 8-bit rounding: see `bytes`.

    Attributes:
        span: Whose range the codes cover. Unless it is "calibration", each call finds the scale
            and the zero point, for each "token" or for the whole "tensor".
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
        """The roundings whose results add up to this one's. Each rounds what is left over."""
        if self.bits <= 8:
            return (self,)
        ratio = 1 << (self.bits - 8)
        high = Rounding(self.scale * ratio, self.zero_point // ratio, 8, self.gains)
        return high, Rounding(self.scale, 0, 8, self.gains)

    def widened(self, bits: int) -> "Rounding":
        """Over twice the range, so that an unusual input is not clipped either."""
        ratio = 1 << (bits - 8)
        return Rounding(2 * self.scale / ratio, self.zero_point * ratio, bits, self.gains)

    @property
    def ends(self) -> tuple[float, float]:
        low, high, _ = self.code_range
        return (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale

    @staticmethod
    def covering(low: float, high: float, gains: Gains | None = None) -> "Rounding":
        """The 8-bit rounding whose range holds `low`, `high` and an exact zero."""
        ends = torch.tensor([min(low, 0), max(high, 0)], dtype=torch.float32, device="cpu")
        scale = ((ends[1] - ends[0]) / 255).clamp_min(torch.finfo(torch.float32).eps)
        return Rounding(float(scale), min(-128 - int((ends[0] / scale).round()), 127), 8, gains)


def times_inputs(weight: Tensor, factors: Tensor) -> Tensor:
    """A convolution's or a linear layer's `weight`, with a factor for each input channel."""
    groups = factors.numel() // weight.shape[1]
    grouped = weight.reshape(groups, -1, weight.shape[1], weight.shape[2:].numel())
    return (grouped * factors.view(groups, 1, -1, 1)).reshape(weight.shape)


def along(axis: int, factors: Tensor, rank: int) -> Tensor:
    return factors.view(-1, *[1] * (rank - 1 - axis))


def swap_within_groups(weight: Tensor, groups: int) -> Tensor:
    """Turns [in, out / groups, ...] into [out, in / groups, ...], and back."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class Layer:
    """A rounded weight. Its codes are those of the weight divided by the gains of `input`.

    Attributes:
        axis: The dimension of `codes` that has a scale for each entry.
        groups: Above 1 for a grouped transposed convolution, in whose weight no one axis counts
            the outputs. Its codes are kept as [out, in / groups, ...].
        input: How the layer rounds what it reads when it runs alone.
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
        """Of the float weight."""
        if self.groups == 1:
            return tuple(self.codes.shape)
        outputs, inputs, *taps = self.codes.shape
        return inputs * self.groups, outputs // self.groups, *taps

    @property
    def weight_type(self) -> str:
        """As it is shown to users, such as `int8[16, 3, 3, 3]`."""
        return f"int{self.bits}{list(self.shape)}"

    @property
    def input_type(self) -> str:
        """As it is shown to users. An embedding and an LSTM have no rounding of their input."""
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
        """A float weight in the order of the codes, and divided by the gains."""
        weight = weight.detach().float()
        if self.gains:
            weight = times_inputs(weight, 1 / self.gains.tensor(weight.device))
        return swap_within_groups(weight, self.groups) if self.groups > 1 else weight

    def rounding(self, weight: Tensor) -> "Layer":
        """A layer like this one, with the codes that are nearest to `weight`."""
        weight = self.arranged(weight)
        peaks = weight.movedim(self.axis, 0)[..., None].flatten(1).abs().amax(1)
        scales = (peaks / self.largest).clamp_min(_SMALLEST_SCALE)
        codes = (weight / along(self.axis, scales, weight.ndim)).round()
        return replace(self, scales=scales).with_codes(codes)

    def with_codes(self, codes: Tensor) -> "Layer":
        """Lays `codes` out as the kernels stream them: a product's terms are innermost.

        Unlike channels-last, [kH, kW, out, in] does not change the strides of eager's result.
        """
        order = list(range(codes.ndim))
        if codes.ndim == 2 and self.axis == 1:
            order = [1, 0]
        elif codes.ndim == 4 and self.axis == 0 and self.groups == 1:
            order = [2, 3, 0, 1] if min(codes.shape[1], codes.shape[2:].numel()) > 1 else order
        laid_out = torch.empty_permuted(codes.shape, order, dtype=torch.int8, device=codes.device)
        return replace(self, codes=laid_out.copy_(codes))

    def holds(self, weight: Tensor) -> bool:
        """Whether the codes are a rounding of `weight`, up or down."""
        steps = self.arranged(weight) / along(self.axis, self.scales, self.codes.ndim)
        return bool(((steps - self.codes).abs() <= 1.01).all())


@dataclass(frozen=True, eq=False)
class Candidate:
    """A layer that rounds its own input, with the estimates that say whether to widen that.

    Attributes:
        noise: The share of the results' energy that the rounding adds.
        work: What a second byte would cost, in multiply-adds.
        name: As `skip=` takes it.
        products: Its multiply-adds alone.
    """

    layer: Layer
    noise: float
    work: int
    name: str
    products: int


# For each use of a value, by its name from `graph.keys`: how it is rounded, or for a weight the
# name of its layer. A use that is not listed reads the value as it is.
Uses = dict[str, Rounding | str]
# Under this name, `Uses` may name an operand that only a trace holds, and no tensor of the model.
LOST = "lost"


@dataclass
class Recipe:
    """
    Attributes:
        layers: By the path of the weight that each replaces. One whose weight is computed, or is
            also read in float, has a name of its own beside it.
        uses: For each traced module, by its path. The layers' names in there start at that module.
        incomplete: The traced modules whose own code lacks tensors, since they came from a state
            dict that held only what one trace read.
    """

    layers: dict[str, Layer] = field(default_factory=dict)
    uses: dict[str, Uses] = field(default_factory=dict)
    incomplete: list[str] = field(default_factory=list)


def joined(*steps: str) -> str:
    """A path in a model, whose root is the empty string."""
    return ".".join(filter(None, steps))


def layers_only(uses: Uses) -> Uses:
    """Leaves the roundings that the layers also make when they run alone."""
    return {name: use for name, use in uses.items() if isinstance(use, str)}
