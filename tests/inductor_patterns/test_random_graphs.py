"""Seeded random q/dq programs, with branches, second readers, writes and look-alikes.

Scales are powers of two and weights are small, so every sum is exact in float32 and the results
must equal eager's bit for bit. QOPS_RANDOM_GRAPHS=FIRST:LAST chooses the seeds.
"""

import os
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from tests import contract
from tests.inductor_patterns.harness import codes, decomposed, dq, run

pytestmark = pytest.mark.slow

SEEDS = range(*map(int, os.environ.get("QOPS_RANDOM_GRAPHS", "0:60").split(":")))
SEEDS_PER_TEST = 20
FORMATS = (torch.contiguous_format, torch.channels_last)


def _affine(rng):
    # Even zero points, since a kernel may add one before it rounds a tie.
    return rng.choice([(2**-3, 0), (2**-3, 0), (2**-3, 6), (2**-4, 6), (2**-2, 20)])


def _assign(x):
    x[..., 0] = 1
    return x


def _add_assign(x, y):
    x += y
    return x


def _any_step(rng, x):
    layout = rng.choice(FORMATS)
    return rng.choice(
        [
            lambda x, y, w: x.clone(),
            lambda x, y, w: x.contiguous(memory_format=layout),
            lambda x, y, w: x.transpose(2, 3),
            lambda x, y, w: x[..., 1:],
            lambda x, y, w: x.chunk(2, 1)[1],
            lambda x, y, w: x.reshape(x.shape[0], x.shape[1], x.shape[3], -1),
            lambda x, y, w: x.add_(1),
            lambda x, y, w: _assign(x),
        ]
    )


def _look_alike(x):
    n, c, h, w = x.shape
    return x.reshape(n, c // 4, 2, 2, h, w).permute(0, 1, 4, 3, 5, 2).reshape(n, -1, 2 * h, 2 * w)


def _float_step(rng, x):
    factor, mode = rng.choice([2, 2, 1.5, 2.05, 0.5]), rng.choice(["nearest", "nearest-exact"])
    dim, size, gain = rng.choice([0, 1, 1, 3]), rng.choice([1, 3]), rng.choice([0.5, 2])
    channels, width = x.shape[1], x.shape[3]

    def convolve(x, y, w):
        weight = dq(w[:8, :channels, :size, :size], 2**-4, 0)
        return F.conv2d(x, weight, w[0, :8, 0, 0] / 4, padding=size // 2)

    def transposed(x, y, w):
        weight = dq(w[:channels, :4, :size, :size], 2**-4, 0)
        return F.conv_transpose2d(x, weight, stride=stride, padding=size // 2)

    def along_rows(x, y, w):
        weight = dq(w[:8, :channels, 0, :size], 2**-4, 0)
        return F.conv1d(x.flatten(2), weight, padding="same").unflatten(2, x.shape[2:])

    def in_depth(x, y, w):
        return F.conv3d(x[:, None], dq(w[:1, None, :3, :size, :1], 2**-4, 0), padding=1)[:, 0]

    stride, border = rng.choice([1, 2, (2, 1)]), rng.choice(["constant", "reflect", "circular"])
    return rng.choice(
        [
            *[convolve] * 4,
            *(transposed, along_rows, in_depth),
            *[lambda x, y, w: F.pad(x, (1, 0, 1, 1), border)] * 2,
            lambda x, y, w: x.roll(1, dim),
            lambda x, y, w: F.channel_shuffle(x, 2),
            lambda x, y, w: torch.stack([x, y], 2).flatten(1, 2),
            lambda x, y, w: x.narrow(dim, 0, 2).sum(dim, keepdim=True),
            lambda x, y, w: F.max_pool3d(x[:, None], 2, 1)[:, 0],
            lambda x, y, w: x - y,
            lambda x, y, w: F.hardshrink(x).abs() - 0.5,
            lambda x, y, w: F.linear(x, dq(w[:width, :width, 0, 0], 2**-4, 0)),
            *[lambda x, y, w: F.pixel_shuffle(x, 2)] * 2,
            lambda x, y, w: F.pixel_unshuffle(x, 2),
            *[lambda x, y, w: F.interpolate(x, scale_factor=factor, mode=mode)] * 2,
            lambda x, y, w: F.interpolate(x, y.shape[2:]),
            lambda x, y, w: F.max_pool2d(x, 3, 1, 1),
            lambda x, y, w: F.avg_pool2d(x, 2),
            *[lambda x, y, w: torch.cat([x, y], dim)] * 2,
            lambda x, y, w: x + y,
            lambda x, y, w: y + x,
            lambda x, y, w: _add_assign(x, y),
            lambda x, y, w: _add_assign(y, x),
            lambda x, y, w: x * gain,
            lambda x, y, w: F.relu(x),
            lambda x, y, w: F.relu(x, inplace=True),
            lambda x, y, w: x.clamp_(-2, 3),
            lambda x, y, w: x.flip(2),
            lambda x, y, w: _look_alike(x),
        ]
    )


def _step(rng, x):
    scale, zero_point = _affine(rng)
    if rng.random() < 0.18:
        return _any_step(rng, x)
    if not x.is_floating_point():
        return lambda x, y, w: dq(x, scale, zero_point)
    if rng.random() < 0.7:
        return _float_step(rng, x)
    limits = rng.choice(
        [(-128, 127, torch.int8)] * 3
        + [(0, 255, torch.uint8), (-9, 50, torch.int8), (-32768, 32767, torch.int16)]
    )
    return lambda x, y, w: decomposed.quantize_per_tensor(x, scale, zero_point, *limits)


def _execute(steps, weights, *inputs):
    values = list(inputs)
    for step, x, y in steps:
        values.append(step(values[x], values[y], weights))
    return values


def _copies(tensors):
    return [tensor.clone() for tensor in tensors]


def _program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice([1, 2]), rng.choice([4, 8]), rng.choice([2, 4, 5]), rng.choice([4, 6])
    inputs = [codes(*shape), codes(*shape) / 16, codes(*shape, dtype=torch.uint8)]
    inputs = [x.contiguous(memory_format=rng.choice(FORMATS)) for x in inputs]
    weights, steps, length = codes(32, 32, 3, 3) // 32, [], rng.randint(4, 18)
    values = _copies(inputs)
    while len(steps) < length:
        x = len(values) - 1 if rng.random() < 0.75 else rng.randrange(len(values))
        partners = [i for i, value in enumerate(values) if value.dtype == values[x].dtype]
        candidate = (_step(rng, values[x]), x, rng.choice(partners))
        try:
            grown = _execute([*steps, candidate], weights, *_copies(inputs))
        except (RuntimeError, IndexError):  # The step does not fit these shapes.
            continue
        if 0 < grown[-1].numel() < 20_000:
            steps, values = [*steps, candidate], grown
    kept = {len(values) - 1, *rng.sample(range(len(values)), rng.randint(0, 2))}

    def model(*tensors):
        results = _execute(steps, *tensors)
        return [results[i] for i in sorted(kept)]

    return model, [weights, *inputs]


def _check(seed, **options):
    model, inputs = _program(seed)
    eager_inputs = _copies(inputs)
    expected, actual = model(*eager_inputs), run(model, *inputs, **options)
    try:
        pairs = zip(actual.result + inputs, expected + eager_inputs, strict=True)
        for i, (got, wanted) in enumerate(pairs):
            torch.testing.assert_close(got, wanted, rtol=0, atol=0)
            if not contract.same_strides(got, wanted):
                # PyTorch's shape functions misjudge a few one-channel layouts, for any backend.
                assert contract.same_strides(got, torch.compile(model)(*_program(seed)[1])[i])
    except AssertionError as error:
        raise AssertionError(f"seed {seed}") from error
    return actual.fused


@pytest.mark.parametrize("first", SEEDS[::SEEDS_PER_TEST])
@pytest.mark.long(but=["0"])
def test_rewrites_keep_every_value_and_stride(first):
    fused = sum(map(_check, range(first, first + SEEDS_PER_TEST)), Counter())
    assert fused.total() >= SEEDS_PER_TEST // 2


@pytest.mark.long
def test_through_inductor():
    assert sum((_check(seed, inductor=True) for seed in SEEDS[:3]), Counter())
