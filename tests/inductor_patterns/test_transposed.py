import random

import pytest
import torch
import torch.nn.functional as F

import inductor_patterns
from inductor_patterns.patterns.transposed import _axis
from tests import contract
from tests.inductor_patterns.harness import (
    OUT,
    check_close,
    codes,
    decomposed,
    dq,
    dq_weight,
    q,
    run,
    scales,
)

CONVOLVE = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}


def check(shape, weight, options, zero_points=False, **more):
    def model(x, weight, scale, zeros, bias, slope):
        filters = decomposed.dequantize_per_channel(weight, scale, zeros, 1, -128, 127, torch.int8)
        return F.prelu(CONVOLVE[x.dim()](dq(x), filters, bias, **options), slope)

    outputs = weight[1] * options.get("groups", 1)
    zeros = codes(weight[1]).int() if zero_points else None
    inputs = codes(*shape), codes(*weight), scales(weight[1]), zeros, *torch.randn(2, outputs)
    actual = run(lambda *given: q(model(*given)), *inputs, **more)
    assert actual.fused["conv2d"] == 1
    assert "transpose" not in str(actual.graphs[0]).replace("aten.transpose", "").replace(
        "%transpose", ""
    )
    contract.assert_within_step(actual.result, model(*inputs), OUT)


@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((8, 6, 2, 2), {"stride": 2}),
        ((8, 6, 4, 4), {"stride": 2, "padding": 1}),
        ((8, 1, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((8, 3, 3, 3), {"padding": 1, "groups": 2, "dilation": 2}),
        ((8, 1, 4, 4), {"stride": 2, "padding": 1, "groups": 8}),
        ((8, 2, 3, 2), {"stride": (1, 3), "dilation": 2}),
    ],
)
def test_usual_layers(weight, options):
    check((2, 8, 5, 6), weight, options, zero_points=True)


@pytest.mark.parametrize("seed", range(24))
def test_any_geometry(seed):
    rng, rank = random.Random(seed), seed % 3 + 1

    def each(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    stride = each(1, 2, 3) if seed % 2 else each(2, 3)[:1] * rank
    options = {"stride": stride, "padding": each(0, 1, 2), "dilation": each(1, 1, 2)}
    options |= {"output_padding": [rng.randrange(s) for s in stride], "groups": rng.choice([1, 2])}
    check((2, 4, *each(5, 6)), (4, 3, *each(1, 2, 3, 4)), options, seed % 4 == 0)


def test_usual_layers_need_no_crop():
    assert _axis(2, 2, 0, 0, 1).crop == _axis(3, 2, 1, 1, 1).crop == (0, 0)
    assert (_axis(2, 2, 0, 0, 1).taps, _axis(3, 2, 1, 1, 1).taps, _axis(4, 2, 1, 0, 1).taps) == (
        1,
        2,
        2,
    )


@pytest.mark.parametrize("size", [2, 4])
def test_a_residual(size):
    def model(x, weight, residual):
        y = F.conv_transpose2d(dq(x), dq_weight(weight), stride=2, padding=size // 4)
        return (y + dq(residual)).relu()

    inputs = codes(1, 4, 5, 6), codes(4, 3, size, size), codes(1, 3, 10, 12)
    check_close(model, *inputs, fused=["conv2d"] + ["pointwise"] * (size == 4))


@pytest.mark.long
def test_through_inductor_at_any_size(device):
    def model(x, first, second):
        y = q(F.conv_transpose2d(dq(x), dq_weight(first), stride=2, padding=1).relu(), 0.05, 3)
        return F.conv2d(dq(y), dq_weight(second))

    weights = codes(4, 6, 4, 4, device=device), codes(2, 6, 1, 1, device=device)
    compiled = torch.compile(model, backend=inductor_patterns.backend, dynamic=True)
    for size in ((5, 7), (9, 3)):
        x = codes(2, 4, *size, device=device)
        torch.testing.assert_close(compiled(x, *weights), model(x, *weights), rtol=0, atol=0.03)


def test_the_zeros_among_its_taps_are_no_work():
    def model(x, weight):
        return q(F.conv_transpose2d(dq(x), dq_weight(weight), stride=2, padding=1))

    report = inductor_patterns.explain(model, codes(1, 4, 5, 6), codes(4, 2, 3, 3))
    assert report.int8_multiply_adds == report.multiply_adds == 4 * 5 * 6 * 2 * 9
