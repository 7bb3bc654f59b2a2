"""Representative calls of the kernels on meta tensors, for the report and the tuner."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import qops.triton as kernels
from qops.spec.kernels import Direction, Norm, Resampling, Rounding, Scoring, Window
from qops.spec.values import FLOAT, FLOAT16, NO_EPILOGUE, Epilogue, QParams, QTensor
from qops.spec.walk import Frame, Plan, Product, Result, Step
from qops.triton.pointwise import pointwise_4d

NCHW, NHWC = torch.contiguous_format, torch.channels_last
INT8, RESCALED, UINT8 = QParams(0.1, -3), QParams(0.2, 5), QParams(0.1, 7, torch.uint8)
RELU = Epilogue("relu")
# Trip counts for `Case.loops`.
EACH_ROW, ONCE, NEVER = (1, 0), (0, 1), (0, 0)


@dataclass(frozen=True)
class Case:
    """One call of a kernel's launcher.

    Attributes:
        launch: The index of the launch to report on, if the call makes several.
        loops: The trip count of the loops at each nesting depth, as (a, b) for `a * tile.rows + b`.
        spills: The bytes of register spills that are known and accepted.
    """

    function: Callable[..., None]
    arguments: tuple[Any, ...]
    launch: int = -1
    loops: tuple[tuple[float, int], ...] = ()
    spills: int = 0

    def __call__(self) -> None:
        self.function(*self.arguments)

    @property
    def bytes_moved(self) -> int:
        operands = (getattr(argument, "residual", argument) for argument in self.arguments)
        return sum(q.data.untyped_storage().nbytes() for q in operands if isinstance(q, QTensor))


def kernel_names() -> set[str]:
    """The names of all the kernels in `qops.triton`."""
    modules = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    names = {name for each in modules for name in vars(importlib.import_module(each.name))}
    return {name for name in names if name.endswith("_kernel")}


def _tensor(qparams: QParams, *shape: int, layout: torch.memory_format = NCHW) -> QTensor:
    data = torch.empty(shape, dtype=qparams.dtype, device="meta", memory_format=layout)
    return QTensor(data, qparams)


def _vector(length: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(length, dtype=dtype, device="meta")


def _per_channel(channels: int) -> QParams:
    return QParams(_vector(channels), _vector(channels, torch.int64))


def shuffle(
    r: int,
    source: torch.memory_format,
    target: torch.memory_format,
    out: QParams = INT8,
    channels: int = 16,
    batch: int = 1,
) -> Case:
    deep = _tensor(INT8, batch, channels * r * r, 270, 480, layout=source)
    large = _tensor(out, batch, channels, 270 * r, 480 * r, layout=target)
    gathers = r == 3 or channels == 3
    return Case(kernels.pixel_shuffle, (deep, r, large), loops=(EACH_ROW,) * gathers)


def unshuffle(r: int, layout: torch.memory_format, channels: int = 16) -> Case:
    inverse = shuffle(r, layout, layout, channels=channels)
    return Case(kernels.pixel_unshuffle, inverse.arguments[::-1], loops=inverse.loops)


def upsample(
    mode: str,
    layout: torch.memory_format,
    out: QParams = INT8,
    add: bool = False,
    r: float = 2,
    channels: int = 64,
) -> Case:
    batch = 64 // channels
    x = _tensor(INT8, batch, channels, 270, 480, layout=layout)
    result = _tensor(out, batch, channels, int(270 * r), int(480 * r), layout=layout)
    arguments = (
        x,
        Resampling(mode, False, (1 / r, 1 / r)),
        Epilogue(residual=result if add else None),
    )
    # A band may begin partway through the outputs of an input row, and bilinear reads one row more.
    source_rows = 1 / r, 2 if mode == "bilinear" else int(r == 3)
    doubles = mode == "nearest" and layout == NCHW and r == 2
    loops: tuple[tuple[float, int], ...] = () if doubles else (source_rows, EACH_ROW)
    if mode == "bilinear" and layout == NCHW and r in (2, 4, 8):
        loops = (EACH_ROW,)
    return Case(kernels.upsample, (*arguments, result), loops=loops)


def grid_sample() -> Case:
    x, out = (_tensor(INT8, 1, 64, 270 * r, 480 * r, layout=NHWC) for r in (1, 2))
    grid = _tensor(FLOAT, 1, 540, 960, 2).data
    return Case(kernels.grid_sample, (x, grid, "bilinear", "border", False, NO_EPILOGUE, out))


def gemm(batch: int, m: int, n: int, k: int, x: QParams = INT8, epilogue: Epilogue = RELU) -> Case:
    operands = _tensor(x, batch, m, k), _tensor(_per_channel(n), batch, n, k)
    arguments = *operands, _vector(n), epilogue, _tensor(RESCALED, batch, m, n)
    return Case(kernels.gemm, arguments, loops=(ONCE,) * (n == 1))


def float_gemm(dtype: torch.dtype, b: int, m: int, n: int, k: int, planar: bool = False) -> Case:
    def matrices(rows: int, columns: int, transposed: bool = False) -> QTensor:
        values = _tensor(QParams(1.0, 0, dtype), b, rows, columns)
        return values.with_data(values.data.view(b, columns, rows).mT) if transposed else values

    x, out = matrices(m, k, planar), matrices(m, n, planar)
    arguments = x, matrices(n, k), _vector(n, dtype), RELU, out
    return Case(kernels.gemm, arguments, loops=(ONCE,) * (n == 1))


def dynamic_gemm(launch: int, per_row: bool = False) -> Case:
    """`launch` counts through the range, the parameters, the codes, the weight's sums and the GEMM.

    If `per_row`, the first launch quantizes the rows, and the last applies the epilogue.
    """
    x, *rest, _ = gemm(1, 4096, 1024, 1024).arguments
    rounding = Rounding(torch.int8, -128, 127, 1e-7, False, per_row)
    out = _tensor(FLOAT, 1, 4096, 1024)
    return Case(kernels.dynamic_gemm, (x.data.float(), rounding, *rest, out), launch)


def lstm(launch: int, cells: int = 512, outputs: int = 512) -> Case:
    """`launch` counts through the input's quantization, its GEMM and the time steps."""

    def weight(rows: int, columns: int) -> QTensor:
        return _tensor(_per_channel(rows), rows, columns)

    def floats(*shape: int) -> Tensor:
        return _tensor(FLOAT, *shape).data

    direction = Direction(
        *(weight(4 * cells, 256), weight(4 * cells, outputs)),
        None if outputs == cells else weight(outputs, cells),
        *(floats(4 * cells), floats(4 * cells)),
        *(floats(32, outputs), floats(32, cells), floats(100, 32, outputs)),
    )
    return Case(kernels.lstm_layer, (floats(100, 32, 256), [direction]), launch)


def conv(
    inputs: int,
    outputs: int,
    size: int = 3,
    *,
    x: QParams = INT8,
    oihw: bool = False,
    groups: int = 1,
    r: int = 1,
    out: QParams = RESCALED,
    batch: int = 1,
    image_size: tuple[int, int] = (270, 480),
    launch: int = -1,
) -> Case:
    image = _tensor(x, batch, inputs, *image_size, layout=NHWC)
    shape = outputs, inputs // groups, size, size
    weight = _tensor(_per_channel(outputs), *shape, layout=NCHW if oihw else NHWC)
    window = Window((size, size), (1, 1), (size // 2, size // 2), (1, 1))
    layout = NCHW if out.is_float else NHWC
    result = _tensor(out, batch, outputs // r**2, *(side * r for side in image_size), layout=layout)
    arguments = image, weight, _vector(outputs), window, groups, r, RELU, result
    return Case(kernels.conv2d, arguments, launch, (NEVER,) * (groups > 1 and size == 3))


def transpose(channels: int, x: QParams, out: QParams) -> Case:
    """Converts between NCHW floats and channels-last codes, in either direction."""

    def image(qparams: QParams) -> QTensor:
        if not qparams.is_float:
            codes = _tensor(qparams, 1, 1, 270 * 480, channels)
            return codes.with_data(codes.data.mT) if out.is_float else codes
        values = _tensor(qparams, 1, 1, channels, 270 * 480)
        return values if out.is_float else values.with_data(values.data.mT)

    return Case(pointwise_4d, (image(x), None, NO_EPILOGUE, image(out)))


def add() -> Case:
    x, residual, out = (_tensor(q, 1, 1, 1, 64 * 270 * 480) for q in (INT8, UINT8, RESCALED))
    return Case(pointwise_4d, (x, None, Epilogue("relu", residual), out))


def pool(reduction: str) -> Case:
    x, out = (_tensor(INT8, 8, 64, size, size, layout=NHWC) for size in (112, 56))
    return Case(kernels.pool2d, (x, reduction, Window((3, 3), (2, 2), (1, 1), (1, 1)), out))


def adaptive_maxima() -> Case:
    x, out = (_tensor(INT8, 8, 64, size, size, layout=NHWC) for size in (180, 22))
    return Case(kernels.adaptive_max_pool2d, (x, out))


def global_pool() -> Case:
    x, out = (_tensor(INT8, 8, 512, size, size, layout=NHWC) for size in (28, 1))
    return Case(kernels.adaptive_avg_pool2d, (x, out))


def lookup() -> Case:
    x, out = (_tensor(INT8, 1, 1, 1, 64 * 270 * 480) for _ in range(2))
    return Case(partial(pointwise_4d, table=range(-128, 128)), (x, None, NO_EPILOGUE, out))


def all_filters() -> Case:
    weights = [_tensor(INT8, 64, channels, 3, 3).data for channels in (3, 512)]
    packed = [_tensor(INT8, 64, 3, 3, channels).data for channels in (8, 512)]
    return Case(kernels.refresh_filters, (weights, packed, [_vector(64, torch.int32)] * 2))


def reflection() -> Case:
    def image(margin: int) -> QTensor:
        codes = _tensor(INT8, 1, 64, 270 + margin, 480 + margin, layout=NHWC)
        return codes.with_data(codes.data[None])

    return Case(kernels.pad, (image(0), [0, 0, 1, 1], "reflect", 0.0, image(2)))


def layer_norm() -> Case:
    x, out = (_tensor(q, 8, 197, 768) for q in (FLOAT, INT8))
    norm = Norm(_vector(768), _vector(768), _vector(768), 1e-5)
    return Case(kernels.layer_norm, (norm, False, None, x, None, NO_EPILOGUE, out))


def group_norm(launch: int) -> Case:
    """`launch` counts through the moments, the statistics and the norm."""
    x, out = (_tensor(q, 8, 128 * 128, 64) for q in (INT8, RESCALED))
    x, out = x.with_data(x.data.mT), out.with_data(out.data.mT)
    norm = Norm(_vector(64), _vector(64), None, 1e-5)
    return Case(kernels.group_norm, (norm, 32, x, None, RELU, out), launch)


def attention(length: int, depth: int, has_bias: bool) -> Case:
    x = _tensor(INT8, 8, length, 6, depth)
    x = x.with_data(x.data.transpose(1, 2))
    bias = _tensor(FLOAT, 1, 6, length, length).data if has_bias else None
    windows = [2, 2, 8, 8, 0, 0, 4, 4] if has_bias else None
    return Case(kernels.attention, (x, x, x, Scoring(0.1, bias), None, windows, x))


def gate(channels: int, is_wide: bool = False) -> Case:
    """A walk in which a 3×3 convolution gates a float16 image, stored as both float16 and int8."""
    frame, window = Frame.of(channels), Window((3, 3), (1, 1), (1, 1), (1, 1))
    product = Product(window, (1, 1), channels, None, -1, 0)
    step, pitch = partial(Step, frame=frame), product.pitch
    sums = step(
        "product", reads=(0, 2, 2, 2), slot=3, product=product, low_slot=6 if is_wide else -1
    )
    steps = (
        *(step("filters", slot=0, product=product), step("vector", slot=1), step("number", slot=0)),
        *(step("load", slot=2, size=pitch), sums),
        *(step("fma", reads=(4, 1, 1)), step("activation", reads=(5, 2, 2), name="sigmoid")),
        *(step("cast", reads=(3,), name="float32"), step("fma", reads=(6, 7, 5))),
        *(step("store", reads=(8,), slot=4, size=pitch), step("saturate", reads=(8,), name="int8")),
        step("store", reads=(10,), slot=5, size=pitch),
    )
    plan = Plan(steps, 3, 4, (Result("float16", True), Result("int8", True)))
    dtypes = [FLOAT16, INT8, FLOAT16, INT8, *([INT8] if is_wide else [])]
    images = [_tensor(each, 1, pitch, 270, 480, layout=NHWC).data for each in dtypes]
    tensors = [_tensor(INT8, channels, 3, 3, pitch).data, _vector(channels), *images]
    return Case(kernels.walk, (plan, tensors, [3.0], (1, 270, 480)))


def picture() -> Case:
    """An upscaler's last walk: a 3×3 convolution, a ×4 shuffle, and the resized input added."""
    product = Product(Window((3, 3), (1, 1), (1, 1), (1, 1)), (1, 1), 48, None, -1, 0)
    step = partial(Step, frame=Frame.of(48, 4))
    steps = (
        *(step("filters", slot=0, product=product), step("vector", slot=1)),
        Step("number", Frame(()), slot=0),
        step("resize", reads=(2, 2, 2), slot=2, name="bilinear", size=3),
        step("product", reads=(0, 2), slot=3, product=product),
        *(step("fma", reads=(4, 1, 3)), step("store", reads=(5,), slot=4, size=3)),
    )
    small, large = (_tensor(FLOAT16, 1, 3, 270 * r, 480 * r).data for r in (1, 4))
    x = _tensor(INT8, 1, 48, 270, 480, layout=NHWC).data
    tensors = [_tensor(INT8, 48, 3, 3, 48).data, _vector(48), small, x, large]
    plan = Plan(steps, 3, 4, (Result("float16", False),))
    return Case(kernels.walk, (plan, tensors, [0.25], (1, 270, 480)))


CASES = {
    "shuffle ×2 NCHW": shuffle(2, NCHW, NCHW),
    "shuffle ×2 NCHW, requantized": shuffle(2, NCHW, NCHW, RESCALED),
    "shuffle ×3 NCHW": shuffle(3, NCHW, NCHW),
    "shuffle ×4 NCHW": shuffle(4, NCHW, NCHW),
    "shuffle ×2 NHWC": shuffle(2, NHWC, NHWC),
    "shuffle ×3 NHWC": shuffle(3, NHWC, NHWC),
    "shuffle ×2 RGB NHWC": shuffle(2, NHWC, NHWC, channels=3, batch=8),
    "shuffle ×2 NHWC to NCHW": shuffle(2, NHWC, NCHW),
    "shuffle ×2 NCHW, 64-bit": shuffle(2, NCHW, NCHW, batch=300),
    "unshuffle ×2 NCHW": unshuffle(2, NCHW),
    "unshuffle ×2 NHWC": unshuffle(2, NHWC),
    "unshuffle ×3 NCHW": unshuffle(3, NCHW),
    "nearest ×2 NCHW": upsample("nearest", NCHW),
    "nearest ×3 NCHW": upsample("nearest", NCHW, r=3),
    "nearest ×2 NHWC": upsample("nearest", NHWC),
    "nearest ×2 NHWC + add": upsample("nearest", NHWC, RESCALED, add=True),
    "nearest ×2 RGB NHWC": upsample("nearest", NHWC, channels=3),
    "bilinear ×2 NCHW": upsample("bilinear", NCHW, RESCALED),
    "bilinear ×2 NHWC": upsample("bilinear", NHWC, RESCALED),
    **{
        f"bilinear ×{r} {name}": upsample("bilinear", layout, RESCALED, r=r)
        for r in (1.5, 4, 8)
        for name, layout in (("NCHW", NCHW), ("NHWC", NHWC))
    },
    "small-NK, N=8 K=16": gemm(1, 2**20, 8, 16),
    "one column, K=64": gemm(64, 4096, 1, 64),
    "GEMM 4096³": gemm(1, 4096, 4096, 4096),
    "GEMM 4096³, uint8": gemm(1, 4096, 4096, 4096, UINT8),
    "sums of weights": replace(gemm(1, 1, 1024, 2048), launch=0),
    "GEMM M=1": replace(gemm(1, 1, 1024, 2048), launch=1),
    "rest of a split sum": gemm(1, 1, 1024, 2048),
    "fp16 small-NK, N=8 K=16": float_gemm(torch.float16, 1, 2**20, 8, 16),
    "bf16 one column, K=64": float_gemm(torch.bfloat16, 64, 4096, 1, 64),
    "fp16 1×1 256→256": float_gemm(torch.float16, 1, 270 * 480, 256, 256),
    "bf16 1×1 64→64 NCHW": float_gemm(torch.bfloat16, 8, 270 * 480, 64, 64, planar=True),
    "fp32 1×1 64→64": float_gemm(torch.float32, 1, 270 * 480, 64, 64),
    "dynamic GEMM: range": dynamic_gemm(0),
    "dynamic GEMM: parameters": dynamic_gemm(1),
    "dynamic GEMM: rounding": dynamic_gemm(2),
    "dynamic GEMM: product": dynamic_gemm(4),
    "tokens: rounding": dynamic_gemm(0, per_row=True),
    "tokens: epilogue": dynamic_gemm(-1, per_row=True),
    "LSTM: rounding": lstm(0),
    "LSTM: steps": lstm(2),
    "LSTM: steps, projected": lstm(2, outputs=256),
    "LSTM: steps, 250 cells": lstm(2, 250, 250),
    "conv 3×3 64→64": conv(64, 64),
    "conv 3×3 256→256, uint8": conv(256, 256, x=UINT8),
    "conv 3×3 512→512 of 7×7, split": conv(512, 512, image_size=(7, 7), launch=1),
    **{f"conv 3×3 {inputs}→32": conv(inputs, 32) for inputs in (4, 8, 24, 40)},
    "packing OIHW": conv(64, 64, oihw=True, launch=0),
    "packing a model": all_filters(),
    "packing RGB": conv(3, 64, launch=0),
    "conv 3×3 64→256, shuffled": conv(64, 256, r=2),
    "conv 3×3 32→12, shuffled to float": conv(32, 12, r=2, out=FLOAT),
    # Triton 3.6 spills eight words here, in a loop of 700 instructions. That is accepted, since the
    # implicit GEMM, which would not spill, reads over three times as many bytes.
    "conv 3×3 64→64, 64-bit": replace(conv(64, 64, batch=300), spills=32),
    **{f"walk: gate of {channels} channels": gate(channels) for channels in (28, 46)},
    "walk: gate of 46 channels, 16-bit": gate(46, is_wide=True),
    "walk: shuffle + resize": picture(),
    "stem 3×3 3→64": conv(3, 64),
    "stem 7×7 3→64": conv(3, 64, 7),
    "depthwise 3×3": conv(64, 64, groups=64, oihw=True),
    "depthwise 5×5": conv(64, 64, 5, groups=64, oihw=True),
    "quantize NCHW to NHWC": transpose(64, FLOAT, INT8),
    "quantize RGB to NHWC": transpose(3, FLOAT, INT8),
    "dequantize NHWC to NCHW": transpose(64, INT8, FLOAT),
    "add": add(),
    "max pool 3×3": pool("max"),
    "average pool 3×3": pool("avg"),
    "global average pool": global_pool(),
    "adaptive max pool": adaptive_maxima(),
    "grid sample NHWC": grid_sample(),
    "bicubic ×2 NHWC": replace(upsample("bicubic", NHWC, RESCALED), loops=((0, 4),)),
    "lookup": lookup(),
    "reflection": reflection(),
    "layer norm": layer_norm(),
    "group norm: moments": group_norm(0),
    "group norm: statistics": group_norm(1),
    "group norm": group_norm(2),
    "attention, 1,500 tokens": attention(1500, 64, False),
    "attention in windows": attention(64, 32, True),
}
