"""The native kernels' own seams: many blocks, every tile width, and the bytes around a result."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, QParams, QTensor, Resize
from qops.ops.cat import CAT
from qops.ops.pointwise import POINTWISE
from qops.ops.pool import ADAPTIVE_AVG_POOL2D, POOL2D
from qops.ops.shuffle import PIXEL_SHUFFLE, PIXEL_UNSHUFFLE
from qops.ops.upsample import UPSAMPLE
from qops.spec.values import NO_EPILOGUE, RESIZE_MODES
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
from tests.programs import Sketch, layers_run

pytestmark = pytest.mark.native

SEEDS = range(40)
CHANNELS = (1, 2, 3, 5, 8, 12, 16, 21, 24, 40, 64, 70, 130)
WIDTHS = (1, 7, 15, 16, 17, 33, 63, 64, 65, 200, 523, 2100)


def _with_margins(image):
    """Channels-last with dense rows, and other bytes between them."""
    padded = F.pad(image, (1, 1, 1, 1), value=101)
    return lay_out(padded, "channels_last")[..., 1:-1, 1:-1]


class Case:
    """Draws operands of up to some ten blocks, and checks an op that fills a view."""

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

    def check(self, op, *arguments, values, exact, order=None, dim=None):
        """The op writes into a cat, between two parts that are there before it."""
        order = order or self.pick([(0, 1, 2, 3), (0, 2, 3, 1)] * 3 + [(0, 1, 3, 2), (2, 3, 1, 0)])
        dim = self.pick(range(4)) if dim is None else dim
        plain, sketch = QParams(1.0, 0, self.out.dtype), Sketch()
        margin = QTensor(torch.full(values.narrow(dim, 0, 1).shape, 90, dtype=plain.dtype), plain)
        before, after = (
            sketch.layer(POINTWISE, margin, None, NO_EPILOGUE, out=plain) for _ in "ab"
        )
        middle = QTensor(sketch.layer(op, *arguments, out=self.out).data, plain)
        joined = sketch.layer(CAT, [before, middle, after], [None] * 3, dim, out=plain)
        run, results = sketch.finish(joined.data, order=order), []
        assert layers_run(lambda: results.extend(run())) == ["pointwise", "pointwise", op.name]
        before, result, after = results[0].split([1, values.shape[dim], 1], dim)
        check = assert_exact if exact else assert_within_step
        check(result.contiguous(), values.contiguous(), self.out)
        assert torch.equal(before, margin.data)
        assert torch.equal(after, margin.data)


@pytest.mark.parametrize("width", range(2, 35))
def test_layout_changes_of_every_width(provider, width):
    q = QParams(1.0)
    for layout, other in (DENSE, DENSE[::-1]):
        x = Operands("cpu").operand((1, width, 3, 29), q, layout)
        memory_format = torch.contiguous_format if other == "contiguous" else torch.channels_last
        assert torch.equal(qops.pointwise(x, out=q, memory_format=memory_format), x.data)


def test_requantization_is_exact_for_many_scale_pairs(provider):
    rng = random.Random(0)
    for _ in range(300):
        scales = [rng.choice([rng.randint(1, 12) / 10, math.exp(rng.uniform(-6, 0))]) for _ in "io"]
        q, out = (
            rng.choice([QParams(s, zero - 128), QParams(s, zero, torch.uint8)])
            for s, zero in zip(scales, rng.choices(range(256), k=2), strict=True)
        )
        x = Operands("cpu").every_code((4096,), q)  # Fewer would not be worth a formula.
        assert_exact(qops.pointwise(x, out=out), dequantize(x), out)


@pytest.mark.parametrize("seed", SEEDS)
def test_shuffles(provider, seed):
    case = Case(seed)
    r = case.pick((2, 2, 3, 4, 5))
    n, c, h, w = case.shape(100_000 // r**2)
    deep, wide = case.operand((n, c * r * r, h, w)), case.operand((n, c, h * r, w * r))
    shuffled = F.pixel_shuffle(dequantize(deep), r)
    unshuffled = F.pixel_unshuffle(dequantize(wide), r)
    case.check(PIXEL_SHUFFLE, deep, r, values=shuffled, exact=True)
    case.check(PIXEL_UNSHUFFLE, wide, r, values=unshuffled, exact=True)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("factor", [2, 3, 4])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 8])
def test_shuffles_of_narrow_pixels(provider, channels, factor):
    for seed, (height, width) in enumerate([(70, 64), (40, 67), (2, 4201)] * 2):
        case = Case(seed)
        case.q, case.out = QUANTIZATIONS["same" if seed < 3 else "to_uint8"]
        wide = case.operands.operand((2, channels, height * factor, width * factor), case.q)
        deep = wide.with_data(F.pixel_unshuffle(wide.data, factor))
        for op, x, y in ((PIXEL_SHUFFLE, deep, wide), (PIXEL_UNSHUFFLE, wide, deep)):
            x = x.with_data(_with_margins(x.data) if seed % 2 else lay_out(x.data, "channels_last"))
            case.check(op, x, factor, values=dequantize(y), exact=True, order=(0, 2, 3, 1), dim=3)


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
    case.check(
        *(UPSAMPLE, x, resize, epilogue),
        values=apply_epilogue(resized, epilogue),
        exact=resize.mode.startswith("nearest") and epilogue.is_identity,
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
        *(POINTWISE, x, factor, epilogue),
        values=apply_epilogue(values, epilogue),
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
            *(POOL2D, x, reduction, *window, (1, 1), seed % 2 == 1),
            values=pool(values, *window, ceil_mode=seed % 2 == 1),
            exact=reduction == "max",
        )
    means = F.adaptive_avg_pool2d(values, case.pick((1, 1, 3, (2, 70))))
    case.check(ADAPTIVE_AVG_POOL2D, x, means.shape[2:], values=means, exact=False)
