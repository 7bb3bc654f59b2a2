"""A program gives the very bytes of its layers run one by one, however it cuts and places them."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from qops import FLOAT, Epilogue, QParams, QTensor, Resize
from qops.ops.cat import CAT
from qops.ops.conv import CONV2D
from qops.ops.lookup import LOOKUP
from qops.ops.norm import GROUP_NORM
from qops.ops.pad import PAD, PAD_MODES
from qops.ops.pointwise import POINTWISE
from qops.ops.pool import ADAPTIVE_AVG_POOL2D, POOL2D, POOL_REDUCTIONS
from qops.ops.shuffle import PIXEL_SHUFFLE, PIXEL_UNSHUFFLE
from qops.ops.upsample import UPSAMPLE
from qops.spec.kernels import Norm
from qops.spec.values import NO_EPILOGUE, RESIZE_MODES
from tests.programs import Sketch

pytestmark = pytest.mark.native

SEEDS = range(*map(int, os.environ.get("QOPS_RANDOM_PROGRAMS", "0:120").split(":")))
Q = QParams(0.05, -100)


def codes(*shape, q=Q):
    return QTensor(torch.randint(-128, 128, shape, dtype=torch.int8), q)


class RandomNet(Sketch):
    """Each layer reads the last value, and perhaps an earlier one."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.pick = (rng := random.Random(seed)).choice
        image = torch.randn(self.pick((1, 1, 2, 7)), 3, rng.randint(20, 90), rng.randint(4, 20))
        self.values = [self.add(POINTWISE, QTensor(image), None, NO_EPILOGUE)]
        kinds = ["conv"] * 4 + ["resize", "cat", "cat", "pool", "shuffle", "gate", "chunk", "other"]
        kinds += ["pad", "table", "norm"]
        for _ in range(rng.randint(2, 9)):
            self.values.append(getattr(self, self.pick(kinds))(self.values[-1]))
        last = self.add(POINTWISE, self.values[-1], None, NO_EPILOGUE, out=FLOAT)
        side = [value for value in rng.sample(self.values, 1) if value.data._base is None]
        self.results = [each.data for each in (last, *side[: seed % 3 == 0])]
        self.run = self.finish(*self.results)

    def add(self, op, *values, out=None):
        out = out or self.pick((Q, Q, Q, QParams(0.06, 3), QParams(2e-4, -9000, torch.int16)))
        layout = self.pick([torch.channels_last] * 4 + [torch.contiguous_format])
        return self.layer(op, *values, out=out, memory_format=layout)

    def like(self, shape, ignored=None):
        """The earlier values of this shape, but for one dimension."""
        dims = [dim for dim in range(4) if dim != ignored]
        return [v for v in self.values if all(v.data.shape[dim] == shape[dim] for dim in dims)]

    def epilogue(self, shape):
        residual = self.pick([*self.like(shape), None, codes(1, shape[1], 1, 1)])
        return Epilogue(self.pick(("none", "relu", "hardswish")), residual)

    def conv(self, x):
        n, c, h, w = x.data.shape
        size, step, gap = self.pick((1, 3, 3, 3, 5)), self.pick((1, 1, 1, 2)), self.pick((1, 1, 2))
        reach, groups = gap * (size - 1), self.pick((1, 1, c))
        r = self.pick((1, 1, 2)) if groups == 1 and h < 200 else 1
        top = self.pick((reach // 2, reach // 2, reach, reach + 1, 0 if h > reach else reach))
        padding = top, reach // 2, reach // 2, reach // 2
        channels = c if groups > 1 else self.pick((c, 8, 16, 32))
        weight = codes(channels * r * r, c // groups, size, size, q=QParams(0.01 / size / c**0.5))
        rows = (h + top - reach // 2 - 1) // step + 1
        epilogue = self.epilogue((n, channels, rows * r, ((w - 1) // step + 1) * r))
        window = (step, step), padding, (gap, gap), groups, r
        return self.add(CONV2D, x, weight, None, *window, epilogue)

    def resize(self, x):
        n, c, h, w = x.data.shape
        factor, mode = (
            self.pick((0.3, 0.5, 1, 1.3, 2, 2, 3)[: 7 if h < 200 else 2]),
            self.pick(RESIZE_MODES),
        )
        size = max(int(h * factor), 1), self.pick((w, 2 * w, 5))
        resize = Resize(mode, size, align_corners="bi" in mode and self.pick((False, True)))
        return self.add(UPSAMPLE, x, resize, self.epilogue((n, c, *size)))

    def cat(self, x):
        dim = self.pick((1, 1, 1, 1, 2, 3))
        parts = [self.pick(self.like(x.data.shape, dim)), x, codes(*x.data.shape)][
            : self.pick((2, 2, 3))
        ]
        resizes = [None] * len(parts)
        if self.pick((False, False, dim == 1)):
            parts[0] = self.pick(self.values)
            resizes[0] = Resize(self.pick(RESIZE_MODES), tuple(x.data.shape[2:]))
        return self.add(CAT, parts, resizes, dim, out=x.qparams)

    def pad(self, x):
        amounts = [self.pick(range(min(side, 3))) for side in x.data.shape[:1:-1] for _ in "ab"]
        return self.add(PAD, x, amounts, self.pick(PAD_MODES), 0.5, out=self.pick((x.qparams, Q)))

    def table(self, x):
        x = self.add(POINTWISE, x, None, NO_EPILOGUE, out=Q) if x.data.itemsize > 1 else x
        return self.add(LOOKUP, x.data, codes(256).data.tolist(), out=Q)

    def norm(self, x):
        addend, norm = self.pick([None, *self.like(x.data.shape)]), Norm(None, None, None, 1e-5)
        return self.add(GROUP_NORM, x, addend, norm, 1, self.epilogue(x.data.shape))

    def pool(self, x):
        size, step = self.pick((2, 3, 5)), self.pick((1, 2, 3))
        pad = self.pick((0, size // 2)) if min(x.data.shape[2:]) >= size else size // 2
        window = (size, size), (step, step), (pad, pad), (1, 1), self.pick((False, True))
        return self.add(POOL2D, x, self.pick(POOL_REDUCTIONS), *window)

    def shuffle(self, x):
        _, c, h, w = x.data.shape
        if h % 2 == w % 2 == 0 and c <= 32:
            return self.add(PIXEL_UNSHUFFLE, x, 2)
        return self.add(PIXEL_SHUFFLE, x, 1 if c % 4 else 2)

    def gate(self, x):
        factor = self.pick([*self.like(x.data.shape), None])
        factor = factor or self.layer(ADAPTIVE_AVG_POOL2D, x, (1, 1), out=Q)
        return self.add(POINTWISE, x, factor, replace(self.epilogue(x.data.shape), gain=0.2))

    def chunk(self, x):
        channels = x.data.shape[1]
        self.values.append(self.narrow(x, 1, 0, max(channels // 2, 1)))
        return self.narrow(x, 1, channels // 2, channels - channels // 2)

    def other(self, x):
        """Views whose rows are not those of their source."""
        if x.data.shape[2] > 3 and self.pick((False, True)):
            return self.narrow(x, 2, 1, x.data.shape[2] - 2)
        return self.link("permute", x, x.data.transpose(2, 3), [0, 1, 3, 2])


def check(seed, set_band_bytes):
    net = RandomNet(seed)
    for size in (1 << 30, 4096, 500, 64):
        set_band_bytes(size)
        for result, expected in zip(net.run(), net.results, strict=True):
            assert torch.equal(result, expected), f"seed {seed}, bands of {size} bytes"


@pytest.mark.sanitized
def test_random_programs(provider, set_band_bytes):
    for seed in SEEDS:
        check(seed, set_band_bytes)


@pytest.mark.usefixtures("three_threads")
def test_random_programs_on_threads(set_band_bytes):
    for seed in SEEDS[:25]:
        check(seed + 10**6, set_band_bytes)


def test_every_kind_of_layer_does_run_in_bands(set_band_bytes):
    nets = [RandomNet(seed) for seed in range(60)]
    set_band_bytes(500)
    banded = set()
    for net in nets:
        with torch.profiler.profile() as profile:
            net.run()
        layers = [e for e in profile.events() if e.cpu_parent and e.cpu_parent.name[:5] == "layer"]
        starts = Counter((event.name, event.cpu_parent.name) for event in layers)
        banded |= {op.removeprefix("qops::") for (op, _), count in starts.items() if count > 3}
    kinds = CONV2D, UPSAMPLE, CAT, POOL2D, PIXEL_SHUFFLE, PIXEL_UNSHUFFLE, POINTWISE, LOOKUP, PAD
    assert banded == {op.name for op in kinds}
