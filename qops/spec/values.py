"""The dataclasses that the ops take as arguments, and the dtypes that they support."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qops.spec.choices import choices

CODE_RANGES = {torch.int8: (-128, 127), torch.uint8: (0, 255), torch.int16: (-32768, 32767)}
BYTES = (torch.int8, torch.uint8)
HALVES = (torch.float16, torch.bfloat16)  # Only the GPU reads and writes them.
# The dtypes that the native library takes. Serialized programs store a dtype as its index here, so
# new ones go last.
NATIVE_DTYPES = (
    *(torch.int8, torch.uint8, torch.float32, torch.float64),
    *(torch.int16, torch.int32, torch.int64),
)

RESIZE_MODES = choices("resize_mode", ("nearest", "nearest-exact", "bilinear", "bicubic"))
# The modes that interpolate between pixels, rather than copy one.
BLENDING_MODES = RESIZE_MODES[2:]


@dataclass(frozen=True)
class QParams:
    """The quantization parameters of a tensor: `real = (code - zero_point) * scale`.

    A code is one of the integers that a quantized tensor stores. For a tensor of floats, use
    `FLOAT`, or on CUDA also `FLOAT16` or `BFLOAT16`.

    Attributes:
        scale: A number, or a one-element tensor on the data's device. A weight may have one scale
            per output channel. So may the input of a norm, and the residual of a `gemm` or of a
            `conv2d` without a shuffle.
        zero_point: The code of the real value 0, as a number or a one-element tensor. A weight may
            have one per output channel.
        dtype: The type of the codes: int8, uint8 or int16.
        qmin: The lowest code that a result is clamped to, by default the lowest of `dtype`.
        qmax: The highest code that a result is clamped to, by default the highest of `dtype`.
    """

    scale: float | Tensor
    zero_point: int | Tensor = 0
    dtype: torch.dtype = torch.int8
    qmin: int | None = None
    qmax: int | None = None

    @property
    def is_float(self) -> bool:
        """Whether these parameters describe floats rather than codes."""
        return self.dtype == torch.float32 or self.dtype in HALVES

    @property
    def bounds(self) -> tuple[int, int]:
        """`(qmin, qmax)`, with the limits of `dtype` in place of None."""
        low, high = CODE_RANGES.get(self.dtype, (0, 0))
        return low if self.qmin is None else self.qmin, high if self.qmax is None else self.qmax


# The parameters of tensors that are not quantized.
FLOAT = QParams(1.0, 0, torch.float32)
FLOAT16, BFLOAT16 = (QParams(1.0, 0, dtype) for dtype in HALVES)


def joined_bytes(high: QParams, low: QParams) -> QParams | None:
    """The int16 parameters that can replace a quantization to two int8 tensors, or None.

    `high` quantizes a value, and `low` the remainder that `high` leaves. Their scales must differ
    by a power of two from 2 to 256, and `low` must have a zero point of 0.
    """
    ratio = float(high.scale) / float(low.scale) if float(low.scale) > 1e-30 else 0
    if ratio not in (2, 4, 8, 16, 32, 64, 128, 256) or low.zero_point:
        return None
    # With 128 added, all the sums of a high and a low code fit int16.
    step, zero_point = int(ratio), int(ratio) * int(high.zero_point) + 128
    return QParams(low.scale, zero_point, torch.int16, -128 * step, 127 * step + 255)


@dataclass(frozen=True)
class QTensor:
    """A tensor together with its quantization parameters.

    Attributes:
        data: The integer codes, or floats.
        qparams: What the codes stand for. Its dtype must be that of `data`. Leave it out for
            floats.
    """

    data: Tensor
    qparams: QParams = FLOAT

    def __post_init__(self) -> None:
        if isinstance(self.data, Tensor) and self.data.dtype != self.qparams.dtype:
            if self.qparams is not FLOAT or self.data.dtype not in HALVES:
                given = self.data.dtype, self.qparams.dtype
                raise TypeError(f"data is {given[0]} but qparams.dtype is {given[1]}")
            object.__setattr__(self, "qparams", QParams(1.0, 0, self.data.dtype))

    def with_data(self, data: Tensor) -> "QTensor":
        """Another tensor, such as a view of `data`, with the same parameters."""
        return QTensor(data, self.qparams)


@dataclass(frozen=True, kw_only=True)
class Gained(QTensor):
    """A `QTensor` with per-channel scales: channel c has the scale `qparams.scale * gains[c]`.

    `qparams.scale` is a number, and `gains` has at least two elements.
    """

    gains: Tensor

    def with_data(self, data: Tensor) -> "Gained":
        return replace(self, data=data)


@dataclass(frozen=True, kw_only=True)
class Prepared(QTensor):
    """A weight with its precomputed filter sums and packed copy: see `qops.ops.prepared`."""

    sums: Tensor
    packed: Tensor | None

    def with_data(self, data: Tensor) -> "Prepared":
        return replace(self, data=data)


def whole_words(codes: int, word: int = 4) -> int:
    """Rounds a count of 8-bit `codes` up to a multiple of `word`, by default a 32-bit word."""
    return -(-codes // word) * word


@dataclass(frozen=True)
class Epilogue:
    """The work that an op fuses before it quantizes: `activation(gain * value + residual)`.

    Attributes:
        activation: The name of one of the activations that the manual's page on ops lists.
        residual: A tensor to add, which broadcasts to the result.
        gain: A factor for the op's own value.
        alpha: The lower bound of "hardtanh", or the negative slope of "leaky_relu".
        beta: The upper bound of "hardtanh".
        slope: A float32 tensor with one element, or one per channel. "prelu" requires it, as its
            negative slope. Some other activations accept it, and multiply their result by it.
    """

    activation: str = "none"
    residual: QTensor | None = None
    gain: float = 1.0
    alpha: float = 0.0
    beta: float = 0.0
    slope: Tensor | None = None

    @property
    def is_identity(self) -> bool:
        """Whether the epilogue leaves values unchanged."""
        return self.activation == "none" and self.residual is None and self.gain == 1.0


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Resize:
    """How to resize an image, in the terms of `F.interpolate`.

    Give exactly one of `size` and `scale_factors`, as (height, width) or as one number for both.

    Attributes:
        mode: "nearest", "nearest-exact", "bilinear" or "bicubic".
        size: The size of the result.
        scale_factors: The factors by which the input's size is multiplied.
        align_corners: As in `F.interpolate`, for "bilinear" and "bicubic" only.
    """

    mode: str
    size: tuple[int, int] | None = None
    scale_factors: tuple[float, float] | None = None
    align_corners: bool = False
