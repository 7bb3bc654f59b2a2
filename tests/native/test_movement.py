"""The native kernels' own seams: many blocks, every tile width, and the bytes around a result."""

import functools
import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from qops import FLOAT, QParams, QTensor, Resize, native
from qops.ops.kernels import Window
from qops.ops.layout import expand_epilogue
from qops.ops.pointwise import compute_pointwise
from qops.ops.upsample import resampling_of
from qops.ops.values import NO_EPILOGUE, RESIZE_MODES
from tests.contract import apply_epilogue, assert_exact, assert_within_step, dequantize
from tests.ops.cases import (
    DENSE,
    EPILOGUES,
    LAYOUTS,
    QUANTIZATIONS,
    Operands,
    interpolate,
    lay_out,
)

pytestmark = pytest.mark.native

SEEDS = range(40)
CHANNELS = (1, 2, 3, 5, 8, 12, 16, 21, 24, 40, 64, 70, 130)
WIDTHS = (1, 7, 15, 16, 17, 33, 63, 64, 65, 200, 523, 2100)


def _with_margins(image):
    """Channels-last with dense rows, and other bytes between them."""
    padded = F.pad(image, (1, 1, 1, 1), value=101)
    return lay_out(padded, "channels_last")[..., 1:-1, 1:-1]


class Case:
    """Draws operands of up to some ten blocks, and checks a kernel that fills a view."""

    def __init__(self, seed):
        self.random, self.operands = random.Random(seed), Operands("cpu")
        self.pick = self.random.choice
        self.q, self.out = QUANTIZATIONS[self.pick([*QUANTIZATIONS, "same", "same", "float"])]

    def shape(self, most=60_000):
        batch, channels = self.pick((1, 2)), self.pick(CHANNELS)
        width = self.pick([w for w in WIDTHS if w == 1 or w * batch * channels <= most])
        height = self.random.randint(1, max(1, min(70, most // (batch * channels * width))))
        return batch, channels, height, width

    def operand(self, shape, may_be_float=False):
        q = FLOAT if may_be_float and self.random.random() < 0.25 else self.q
        return self.operands.operand(shape, q, self.pick(LAYOUTS + DENSE * 3))

    def epilogue(self, like):
        name = self.pick(self.pick([["none"], list(EPILOGUES)]))
        return self.operands.epilogue(name, like, like.shape[1])

    def check(self, kernel, values, exact, place=None):
        layout = self.pick([name for name in LAYOUTS + DENSE * 3 if name != "expanded"])
        view = torch.full(values.shape, 90, dtype=self.out.dtype)
        view = place(view) if place else lay_out(view, layout)
        around = view.new_empty(0).set_(view.untyped_storage())
        before = around.clone()
        kernel(QTensor(view, self.out))
        result = view.clone(memory_format=torch.contiguous_format)
        (assert_exact if exact else assert_within_step)(result, values.contiguous(), self.out)
        view.fill_(90)
        assert torch.equal(around, before)


@pytest.mark.parametrize("width", range(2, 35))
def test_layout_changes_of_every_width(provider, width):
    q = QParams(1.0)
    for layout, other in (DENSE, DENSE[::-1]):
        x = Operands("cpu").operand((1, width, 3, 29), q, layout)
        out = lay_out(torch.zeros(x.data.shape, dtype=q.dtype), other)
        compute_pointwise(native, x, None, NO_EPILOGUE, QTensor(out, q))
        assert torch.equal(out, x.data)


def test_requantization_is_exact_for_many_scale_pairs(provider):
    rng = random.Random(0)
    for _ in range(300):
        scales = [rng.choice([rng.randint(1, 12) / 10, math.exp(rng.uniform(-6, 0))]) for _ in "io"]
        q, out = (
            rng.choice([QParams(s, zero - 128), QParams(s, zero, torch.uint8)])
            for s, zero in zip(scales, rng.choices(range(256), k=2), strict=True)
        )
        x, result = Operands("cpu").every_code((256,), q), torch.empty(256, dtype=out.dtype)
        compute_pointwise(native, x, None, NO_EPILOGUE, QTensor(result, out))
        assert_exact(result, dequantize(x), out)


@pytest.mark.parametrize("seed", SEEDS)
def test_shuffles(provider, seed):
    case = Case(seed)
    r = case.pick((2, 2, 3, 4, 5))
    n, c, h, w = case.shape(100_000 // r**2)
    deep, wide = case.operand((n, c * r * r, h, w)), case.operand((n, c, h * r, w * r))
    shuffled = F.pixel_shuffle(dequantize(deep), r)
    unshuffled = F.pixel_unshuffle(dequantize(wide), r)
    case.check(lambda out: native.pixel_shuffle(deep, r, out), shuffled, exact=True)
    case.check(lambda out: native.pixel_unshuffle(wide, r, out), unshuffled, exact=True)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("factor", [2, 3, 4])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 8])
def test_shuffles_of_narrow_pixels(provider, channels, factor):
    for seed, (height, width) in enumerate([(70, 64), (40, 67), (2, 4201)] * 2):
        case = Case(seed)
        case.q, case.out = QUANTIZATIONS["same" if seed < 3 else "to_uint8"]
        wide = case.operands.operand((2, channels, height * factor, width * factor), case.q)
        deep = wide.with_data(F.pixel_unshuffle(wide.data, factor))
        for op, x, y in ((native.pixel_shuffle, deep, wide), (native.pixel_unshuffle, wide, deep)):
            x = x.with_data(_with_margins(x.data) if seed % 2 else lay_out(x.data, "channels_last"))
            case.check(functools.partial(op, x, factor), dequantize(y), True, _with_margins)


@pytest.mark.parametrize("seed", SEEDS)
def test_upsample(provider, seed):
    case = Case(seed)
    x = case.operand(case.shape(25_000), may_be_float=True)
    size = tuple(math.ceil(n * case.pick((0.1, 0.6, 1, 1.3, 2, 2, 3))) for n in x.data.shape[2:])
    resize = Resize(case.pick((*RESIZE_MODES, "bilinear")), size)
    if resize.mode == "bilinear":
        resize = replace(resize, align_corners=case.pick((False, True)))
    resized = interpolate(dequantize(x), resize)
    epilogue = case.epilogue(resized)
    resampling = resampling_of(resize, x.data, resized)
    expanded = expand_epilogue(epilogue, resized.shape, resized.shape[1])
    case.check(
        lambda out: native.upsample(x, resampling, expanded, out),
        apply_epilogue(resized, epilogue),
        exact=resize.mode != "bilinear" and epilogue.is_identity,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_pointwise(provider, seed):
    case = Case(seed)
    shape = case.shape()
    x, factor = case.operand(shape, may_be_float=True), None
    values = dequantize(x)
    if seed % 3 == 0:
        factor = case.operand([case.pick((size, 1)) for size in shape], may_be_float=True)
        values = values * dequantize(factor)
    epilogue = case.epilogue(values)
    case.check(
        lambda out: compute_pointwise(native, x, factor, epilogue, out),
        apply_epilogue(values, epilogue),
        exact=factor is None and epilogue.is_identity,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_pools(provider, seed):
    case = Case(seed)
    x = case.operand(case.shape())
    values, image = dequantize(x).contiguous(), x.data.shape[2:]
    size = tuple(min(n, case.pick((2, 3, 3, 11))) for n in image)
    stride = case.pick(((1, 1), (2, 2), (3, 5)))
    window = size, stride, tuple(case.pick((0, n // 2)) for n in size)
    for reduction, pool in (("max", F.max_pool2d), ("avg", F.avg_pool2d)):
        case.check(
            lambda out, name=reduction: native.pool2d(x, name, Window(*window, (1, 1)), out),
            pool(values, *window, ceil_mode=seed % 2 == 1),
            exact=reduction == "max",
        )
    means = F.adaptive_avg_pool2d(values, case.pick((1, 1, 3, (2, 70))))
    case.check(lambda out: native.adaptive_avg_pool2d(x, out), means, exact=False)
