"""The small values that the ops take."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qops.spec.choices import choices

CODE_RANGES = {torch.int8: (-128, 127), torch.uint8: (0, 255), torch.int16: (-32768, 32767)}
BYTES = (torch.int8, torch.uint8)
HALVES = (torch.float16, torch.bfloat16)  # Only the GPU reads and writes them.
# What the native library takes. A blob stores their positions, so new ones go last.
NATIVE_DTYPES = (
    *(torch.int8, torch.uint8, torch.float32, torch.float64),
    *(torch.int16, torch.int32, torch.int64),
)

RESIZE_MODES = choices("resize_mode", ("nearest", "nearest-exact", "bilinear", "bicubic"))
BLENDING_MODES = RESIZE_MODES[2:]


@dataclass(frozen=True)
class QParams:
    """How codes stand for real values: `real = (code - zero_point) * scale`.

    `scale` and `zero_point` are numbers or one-element tensors. A weight's may also hold one
    element per output channel, and so may the scale of a `conv2d`'s or a `gemm`'s residual, unless
    there is a shuffle. Results are clamped to `qmin..qmax`, by default the dtype's range.
    """

    scale: float | Tensor
    zero_point: int | Tensor = 0
    dtype: torch.dtype = torch.int8
    qmin: int | None = None
    qmax: int | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype == torch.float32 or self.dtype in HALVES

    @property
    def bounds(self) -> tuple[int, int]:
        low, high = CODE_RANGES.get(self.dtype, (0, 0))
        return low if self.qmin is None else self.qmin, high if self.qmax is None else self.qmax


FLOAT = QParams(1.0, 0, torch.float32)
FLOAT16, BFLOAT16 = (QParams(1.0, 0, dtype) for dtype in HALVES)


def joined_bytes(high: QParams, low: QParams) -> QParams | None:
    """The int16 rounding that two int8 ones add up to, where `low` rounds what `high` leaves."""
    ratio = float(high.scale) / float(low.scale) if float(low.scale) > 1e-30 else 0
    if ratio not in (2, 4, 8, 16, 32, 64, 128, 256) or low.zero_point:
        return None
    # With 128 added, all the sums of a high and a low code fit int16.
    step, zero_point = int(ratio), int(ratio) * int(high.zero_point) + 128
    return QParams(low.scale, zero_point, torch.int16, -128 * step, 127 * step + 255)


@dataclass(frozen=True)
class QTensor:
    """Codes with their parameters, or floats, which need none."""

    data: Tensor
    qparams: QParams = FLOAT

    def __post_init__(self) -> None:
        if isinstance(self.data, Tensor) and self.data.dtype != self.qparams.dtype:
            if self.qparams is not FLOAT or self.data.dtype not in HALVES:
                given = self.data.dtype, self.qparams.dtype
                raise TypeError(f"data is {given[0]} but qparams.dtype is {given[1]}")
            object.__setattr__(self, "qparams", QParams(1.0, 0, self.data.dtype))

    def with_data(self, data: Tensor) -> "QTensor":
        return QTensor(data, self.qparams)


@dataclass(frozen=True, kw_only=True)
class Gained(QTensor):
    """Codes whose scale, a number, is multiplied by a gain for each of two or more channels."""

    gains: Tensor

    def with_data(self, data: Tensor) -> "Gained":
        return replace(self, data=data)


@dataclass(frozen=True, kw_only=True)
class Prepared(QTensor):
    """A weight with the sums of its filters, and any packed copy: see `qops.ops.prepared`."""

    sums: Tensor
    packed: Tensor | None

    def with_data(self, data: Tensor) -> "Prepared":
        return replace(self, data=data)


def whole_words(codes: int, word: int = 4) -> int:
    return -(-codes // word) * word


@dataclass(frozen=True)
class Epilogue:
    """What follows an op before its result is stored: `activation(gain * value + residual)`.

    `alpha`, `beta` and `slope` are the activation's parameters, as the manual lists them. `slope`
    holds one element or one per channel. `residual` broadcasts to the result.
    """

    activation: str = "none"
    residual: QTensor | None = None
    gain: float = 1.0
    alpha: float = 0.0
    beta: float = 0.0
    slope: Tensor | None = None

    @property
    def is_identity(self) -> bool:
        return self.activation == "none" and self.residual is None and self.gain == 1.0


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Resize:
    """The arguments of `interpolate`, with exactly one of `size` and `scale_factors`."""

    mode: str
    size: tuple[int, int] | None = None
    scale_factors: tuple[float, float] | None = None
    align_corners: bool = False
