"""Compares a small call of each family of kernels with PyTorch's float ops on the CPU."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import qops
from qops import FLOAT, Epilogue, QParams, QTensor, Resize

CODES, RESULT = QParams(0.02, 3), QParams(0.03, -5)
_MOST_STEPS = 0.6  # The error that the ops promise to stay within, in quantization steps.
# The lowest signal-to-noise ratio for ops that quantize their own inputs, which the float reference
# does not.
_LEAST_DECIBELS = 30

Check = Callable[[torch.device], None]


class Wrong(Exception):
    """A kernel ran, but gave wrong values."""


def codes(*shape: int, qparams: QParams = CODES) -> QTensor:
    """Random int8 codes, which are channels-last if they have four dimensions."""
    data = torch.randint(-127, 128, shape, dtype=torch.int8)
    return QTensor(
        data.contiguous(memory_format=torch.channels_last) if data.dim() == 4 else data, qparams
    )


def _weight(*shape: int) -> QTensor:
    return codes(*shape, qparams=QParams(0.01 / torch.Size(shape[1:]).numel() ** 0.5))


def _values(x: QTensor) -> Tensor:
    return (x.data.float() - x.qparams.zero_point) * x.qparams.scale


def _op(make: Callable[[], list[QTensor]], ours: Any, theirs: Any) -> Check:
    """A check that compares `ours` on the operands from `make` with `theirs` on their values."""

    def check(device: torch.device) -> None:
        operands = make()
        found = ours(*(each.with_data(each.data.to(device)) for each in operands), out=RESULT).cpu()
        exact = theirs(*map(_values, operands)) / RESULT.scale + RESULT.zero_point
        if not (error := float((found - exact.clamp(*RESULT.bounds)).abs().max())) <= _MOST_STEPS:
            raise Wrong(f"a code is off by {error:.1f} steps")

    return check


def _same(name: str, shape: tuple[int, ...], *arguments: Any) -> Check:
    """A check of an op that has the name and the arguments of its `torch.nn.functional` form."""
    ours, theirs = getattr(qops, name), getattr(F, name)
    return _op(
        lambda: [codes(*shape)],
        lambda x, out: ours(x, *arguments, out=out),
        lambda x: theirs(x, *arguments),
    )


def _resize(mode: str, form: torch.memory_format) -> Check:
    return _op(
        lambda: [QTensor(codes(1, 16, 6, 16).data.contiguous(memory_format=form), CODES)],
        partial(qops.upsample, resize=Resize(mode, scale_factors=(2.0, 2.0))),
        partial(F.interpolate, scale_factor=2.0, mode=mode),
    )


def _grid_sample(device: torch.device) -> None:
    grid = torch.randn(1, 5, 7, 2)
    ours = partial(qops.grid_sample, grid=grid.to(device))
    _op(lambda: [codes(*_IMAGE)], ours, partial(F.grid_sample, grid=grid, align_corners=False))(
        device
    )


def _gemm(m: int, n: int, k: int) -> Check:
    return _op(lambda: [codes(m, k), _weight(n, k)], qops.gemm, F.linear)


def _convolution(taps: int, groups: int) -> Check:
    window: Any = {"padding": 1, "groups": groups}
    return _op(
        lambda: [codes(1, 32, 9, 13), _weight(32, 32 // groups, taps, taps)],
        partial(qops.conv2d, epilogue=Epilogue("silu"), **window),
        lambda x, weight: F.silu(F.conv2d(x, weight, **window)),
    )


def _require_close(found: Tensor, expected: Tensor) -> None:
    decibels = float(20 * (expected.norm() / (found.cpu() - expected).norm()).log10())
    if not decibels >= _LEAST_DECIBELS:
        raise Wrong(f"its result is {decibels:.1f} dB from PyTorch's")


def _lookup(device: torch.device) -> None:
    x, table = codes(2, 300).data, torch.randperm(256) - 128
    if not torch.equal(
        qops.lookup(x.to(device), table.tolist()).cpu().long(), table[x.long() + 128]
    ):
        raise Wrong("it gives other entries")


def _dynamic(per_row: bool, device: torch.device) -> None:
    x, weight = torch.randn(5, 64), _weight(24, 64)
    moved = x.to(device), weight.with_data(weight.data.to(device))
    _require_close(qops.dynamic_gemm(*moved, per_row=per_row, out=FLOAT), x @ _values(weight).T)


def _lstm(device: torch.device) -> None:
    x, layer = torch.randn(3, 2, 16), nn.LSTM(16, 16, bias=False)
    qparams, weights = QParams(torch.full([64], 0.002, device=device)), []
    for parameter in layer.parameters():
        weights.append(QTensor(codes(64, 16).data.to(device), qparams))
        parameter.copy_(0.002 * weights[-1].data)
    state = torch.zeros(1, 2, 16, device=device)
    _require_close(qops.lstm(x.to(device), (state, state), weights)[0], layer(x)[0])


def upscaler() -> tuple[nn.Module, nn.Module]:
    """A small ×2 super-resolution net with random weights, as a float and a quantized model."""
    body = [each for _ in range(4) for each in (nn.Conv2d(32, 32, 3, padding=1), nn.LeakyReLU(0.1))]
    ends = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 12, 3, padding=1)
    model = nn.Sequential(ends[0], *body, ends[1], nn.PixelShuffle(2)).eval()
    with contextlib.redirect_stderr(io.StringIO()):  # The progress bar would break the report.
        return model, qops.quantize(model, [torch.rand(2, 3, 32, 32)], precision="int8")


def _model(device: torch.device) -> None:
    (model, quantized), x = upscaler(), torch.rand(1, 3, 16, 32)
    _require_close(quantized.to(device)(x.to(device)), model(x))


_IMAGE = 1, 16, 6, 16
CHECKS: dict[str, Check] = {
    "pixel shuffle": _same("pixel_shuffle", _IMAGE, 2),
    "pixel unshuffle": _same("pixel_unshuffle", (1, 3, 6, 9), 3),
    **{mode: _resize(mode, torch.channels_last) for mode in ("nearest", "bilinear", "bicubic")},
    **{f"{mode}, NCHW": _resize(mode, torch.contiguous_format) for mode in ("nearest", "bilinear")},
    "grid sample": _grid_sample,
    "padding": _same("pad", _IMAGE, (1, 2, 2, 1), "reflect"),
    "multiply": _op(lambda: [codes(*_IMAGE), codes(*_IMAGE)], qops.pointwise, torch.mul),
    "lookup": _lookup,
    "max pool": _op(
        lambda: [codes(*_IMAGE)],
        partial(qops.pool2d, reduction="max", kernel_size=3),
        partial(F.max_pool2d, kernel_size=3),
    ),
    "adaptive pool": _same("adaptive_avg_pool2d", _IMAGE, 1),
    "adaptive max pool": _same("adaptive_max_pool2d", _IMAGE, (2, 5)),
    "layer norm": _op(lambda: [codes(9, 40)], qops.layer_norm, lambda x: F.layer_norm(x, [40])),
    "group norm": _same("group_norm", _IMAGE, 4),
    "attention": _op(
        lambda: [codes(1, 2, 40, 32) for _ in range(3)],
        qops.attention,
        lambda *given: F.scaled_dot_product_attention(*given).transpose(1, 2),
    ),
    "GEMM": _gemm(70, 80, 96),
    "small GEMM": _gemm(70, 8, 16),
    "one column": _gemm(70, 1, 64),
    "dynamic GEMM": partial(_dynamic, False),
    "GEMM by rows": partial(_dynamic, True),
    "LSTM": _lstm,
    "convolution": _convolution(3, 1),
    "depthwise 3×3": _convolution(3, 32),
    "depthwise 5×5": _convolution(5, 32),
    "quantized model": _model,
}
