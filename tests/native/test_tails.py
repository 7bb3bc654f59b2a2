"""A convolution does the float arithmetic that follows it, with the very results of single ops."""

import random

import pytest
import torch

from qops import FLOAT, Epilogue, QParams, QTensor
from qops.ops.cat import CAT
from qops.ops.conv import CONV2D
from qops.ops.pointwise import POINTWISE
from qops.spec.activations import ACTIVATION_NAMES
from qops.spec.values import NO_EPILOGUE
from tests.programs import Sketch, layers_run

pytestmark = [pytest.mark.native, pytest.mark.sanitized]

BYTES, WORDS = QParams(0.05, -20), QParams(0.002, 128, torch.int16, -4096, 4319)
LAST = torch.channels_last


class Net(Sketch):
    def __init__(self, image, layout=LAST):
        super().__init__()
        self.layout = layout
        self.input = self.add(QTensor(image), out=BYTES)

    def add(self, x, factor=None, epilogue=NO_EPILOGUE, out=FLOAT):
        return self.layer(POINTWISE, x, factor, epilogue, out=out, memory_format=self.layout)

    def conv(self, x, channels, size=3, groups=1, shuffle=1):
        shape = channels * shuffle**2, x.data.shape[1] // groups, size, size
        scale = 0.01 / size / shape[1] ** 0.5
        weight = QTensor(torch.randint(-128, 128, shape, dtype=torch.int8), QParams(scale))
        window = (1, 1), (size // 2,) * 4, (1, 1), groups, shuffle
        given = x, weight, None, *window, NO_EPILOGUE
        return self.layer(CONV2D, *given, out=FLOAT, memory_format=self.layout)


class RandomNet(Net):
    """Blocks of a convolution and some arithmetic, which may read any earlier value."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.pick = pick = (rng := random.Random(seed)).choice
        image = torch.randn(pick((1, 1, 3)), 3, rng.randint(9, 40), rng.randint(1, 30))
        super().__init__(image, pick((LAST, LAST, LAST, torch.contiguous_format)))
        x, channels, self.values = self.input, pick((3, 8, 26, 32, 46, 72, 100)), []
        for block in range(3):
            groups = pick((1, 1, 1, channels)) if block else 1
            shuffle = pick((1, 2)) if block == 2 and groups == 1 else 1
            self.values.append(self.conv(x, channels, pick((1, 3, 3)), groups, shuffle))
            for _ in range(pick((0, 1, 2, 4, 12))):
                self.values.append(self.arithmetic(pick((FLOAT,) * 4 + (BYTES, WORDS))))
            x = self.arithmetic(pick((BYTES, WORDS)))
        parts = [each for each in self.values if each.data.shape == x.data.shape]
        parts = [pick(parts), pick(parts)]
        joined = self.layer(CAT, parts, [None] * 2, 1, out=FLOAT, memory_format=self.layout)
        self.results = [each.data for each in (x, joined, pick(self.values))]
        self.run = self.finish(*self.results)

    def operand(self):
        n, c, *_ = shape = self.values[-1].data.shape
        earlier = [each for each in self.values if each.data.shape == shape]
        small = QTensor(torch.randn(self.pick([(1,), (c, 1, 1), (n, c, 1, 1), (shape[3],)])))
        return self.pick([earlier[-1], self.pick(earlier), small])

    def arithmetic(self, out):
        operands = [self.values[-1], *(self.pick((None, self.operand())) for _ in range(2))]
        if place := self.pick([i for i, each in enumerate(operands) if each]):
            operands[0], operands[place] = operands[place], operands[0]
        kind, channels = self.pick(("none",) * 6 + ACTIVATION_NAMES), self.values[-1].data.shape[1]
        slope = torch.randn(channels) if kind in ("prelu", "silu") else None
        gain = self.pick((1.0, 1.0, -0.3))
        epilogue = Epilogue(kind, operands[2], gain=gain, alpha=0.1, beta=0.7, slope=slope)
        return self.add(operands[0], operands[1], epilogue, out)


def check(seed, set_band_bytes):
    net = RandomNet(seed)
    for size in (1 << 30, 2000):
        set_band_bytes(size)
        for result, expected in zip(net.run(), net.results, strict=True):
            message = f"seed {seed}, bands of {size} bytes"
            torch.testing.assert_close(
                result, expected, rtol=0, atol=0, equal_nan=True, msg=message
            )


def test_random_tails(provider, set_band_bytes):
    for seed in range(60):
        check(seed, set_band_bytes)


@pytest.mark.usefixtures("three_threads")
def test_random_tails_on_threads(set_band_bytes):
    for seed in range(15):
        check(seed + 10**6, set_band_bytes)


def test_a_gate_runs_in_its_convolution(provider):
    net = Net(torch.randn(1, 3, 12, 17))
    stream = net.conv(net.input, 28)
    y = net.conv(net.add(stream, QTensor(torch.rand(28, 1, 1)), out=WORDS), 28)
    gate = net.add(y, epilogue=Epilogue("sigmoid"))
    gated = net.add(net.add(y, epilogue=Epilogue(residual=stream)), gate)
    results = gated.data, net.add(gated, out=BYTES).data
    run = net.finish(*results)
    assert layers_run(run) == ["pointwise", "conv2d", "conv2d"]
    assert all(map(torch.equal, run(), results))
