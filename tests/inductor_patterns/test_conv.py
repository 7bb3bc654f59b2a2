import pytest
import torch
import torch.nn.functional as F

from tests import contract
from tests.inductor_patterns.harness import (
    OUT,
    check_close,
    check_declined,
    codes,
    dq,
    dq_weight,
    q,
    run,
    scales,
    walked,
)

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((6, 8, 1, 1), {}),
        ((6, 8, 3, 3), {"padding": 1}),
        ((6, 8, 3, 2), {"stride": (2, 1), "padding": (0, 1), "dilation": 2}),
        ((6, 8, 4, 2), {"padding": "same"}),
        ((6, 8, 3, 3), {"padding": "valid"}),
        ((8, 1, 3, 3), {"groups": 8, "stride": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_geometry(weight, options):
    def model(x, weight, scale, bias):
        return F.conv2d(dq(x), dq_weight(weight, scale), bias, **options)

    inputs = codes(2, 8, 7, 9), codes(*weight), scales(weight[0]), torch.randn(weight[0])
    check_close(model, *inputs, fused=["conv2d"])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [1, 3])
def test_residual_block_through_inductor(device, size, memory_format):
    def model(x, weight, bias):
        y = F.conv2d(dq(x), dq_weight(weight), bias, padding=size // 2)
        y += dq(x)
        return F.relu(y, inplace=True)

    x = codes(2, 8, 5, 6, device=device).contiguous(memory_format=memory_format)
    weight, bias = codes(8, 8, size, size, device=device), torch.randn(8, device=device)
    check_close(model, x, weight, bias, fused=walked(device, ["conv2d"], ["_walk"]), inductor=True)


@pytest.mark.parametrize("activation", [F.silu, F.hardswish, F.gelu])
@pytest.mark.parametrize("shape", [(6, 1, 1), (1, 6, 1, 1), (6,), (6, 1), (2, 6, 1, 1)])
def test_a_gain_for_each_channel_behind_a_gated_activation(activation, shape):
    def model(x, weight, gains):
        return activation(F.conv2d(dq(x), dq_weight(weight))) * gains

    inputs = codes(2, 8, 6, 6), codes(6, 8, 1, 1), torch.randn(shape)
    check_close(model, *inputs, fused=["conv2d"], quantized=shape in [(6, 1, 1), (1, 6, 1, 1)])


@pytest.mark.parametrize("shape", [(8, 1, 1), (1, 8, 1, 1), (6,)])
def test_a_gain_for_each_channel_of_the_residual(shape):
    def model(x, weight, gains):
        return (F.conv2d(dq(x), dq_weight(weight)) + dq(x) * gains).relu()

    inputs = codes(2, 8, 6, 6), codes(8, 8, 1, 1), torch.rand(shape) + 0.1
    (graph,) = check_close(model, *inputs, fused=["conv2d"]).graphs
    assert ("dequantize" in str(graph)) == (shape == (6,))


AROUND_A_SHUFFLE = {
    "alone": lambda y, slope, r: F.pixel_shuffle(y, 2),
    "activation before": lambda y, slope, r: F.pixel_shuffle(F.relu(y), 2),
    "prelu before": lambda y, slope, r: F.pixel_shuffle(F.prelu(y, slope), 2),
    "prelu after": lambda y, slope, r: F.prelu(F.pixel_shuffle(y, 2), slope[:3]),
    "residual after": lambda y, slope, r: F.pixel_shuffle(y, 2) + dq(r),
}


@pytest.mark.parametrize("quantized", [True, False])
@pytest.mark.parametrize("tail", AROUND_A_SHUFFLE)
def test_shuffle_joins_the_convolution(tail, quantized):
    def model(x, weight, slope, residual):
        y = F.conv2d(dq(x), dq_weight(weight), padding=1)
        return AROUND_A_SHUFFLE[tail](y, slope, residual)

    inputs = codes(1, 4, 5, 6), codes(12, 4, 3, 3), torch.rand(12), codes(1, 3, 10, 12)
    check_close(model, *inputs, fused=["conv2d"], quantized=quantized)


def test_shuffle_joins_across_an_equal_q_and_dq():
    x, weight = codes(1, 4, 5, 6), codes(12, 4, 3, 3)

    def model(x, weight):
        between = dq(q(F.conv2d(dq(x), dq_weight(weight))), OUT.scale, OUT.zero_point)
        return q(F.pixel_shuffle(between, 2))

    actual = run(model, x, weight)
    assert actual.fused == {"conv2d": 1}
    expected = F.pixel_shuffle(F.conv2d(dq(x), dq_weight(weight)), 2)
    contract.assert_within_step(actual.result, expected, OUT)


def test_shuffle_that_requantizes_stays_apart():
    x, weight = codes(1, 4, 5, 6), codes(12, 4, 3, 3)

    def first(x, weight):
        return q(F.conv2d(dq(x), dq_weight(weight)))

    def second(y):
        return q(F.pixel_shuffle(dq(y, OUT.scale, OUT.zero_point), 2), 0.11)

    actual = run(lambda x, weight: second(first(x, weight)), x, weight)
    assert actual.fused == {"conv2d": 1, "pixel_shuffle": 1}
    assert torch.equal(actual.result, second(run(first, x, weight).result))


def test_residual_before_a_shuffle_stays_apart():
    def model(x, weight):
        return F.pixel_shuffle(F.conv2d(dq(x), dq_weight(weight)) + dq(x), 2)

    check_close(model, codes(1, 4, 5, 6), codes(4, 4, 1, 1), fused=["conv2d", "pixel_shuffle"])


@pytest.mark.parametrize(
    ("shape", "weight", "options", "helpers"),
    [
        ((2, 8, 21), (6, 8, 3), {"stride": 2, "padding": 1}, []),
        ((2, 8, 21), (8, 1, 4), {"padding": "same", "groups": 8, "dilation": 3}, []),
        ((2, 4, 5, 6, 7), (6, 4, 3, 3, 2), {"padding": (1, 0, 1)}, ["pad", "cat"]),
        (
            (1, 4, 7, 6, 7),
            (6, 2, 2, 1, 3),
            {"stride": 2, "dilation": (3, 1, 1), "groups": 2},
            ["cat"],
        ),
        ((2, 4, 3, 6, 7), (4, 1, 1, 3, 3), {"groups": 4}, []),
        ((2, 4, 3, 6, 7), (4, 4, 2, 2, 3), {"padding": "same"}, ["pad", "cat"]),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_one_and_three_dimensions(shape, weight, options, helpers):
    convolve = F.conv1d if len(shape) == 3 else F.conv3d

    def model(x, weight, scale, bias, residual):
        return F.gelu(convolve(dq(x), dq_weight(weight, scale), bias, **options) + dq(residual))

    inputs = codes(*shape), codes(*weight), scales(weight[0]), torch.randn(weight[0])
    residual = codes(*convolve(*(each.float() for each in inputs[:2]), **options).shape)
    check_close(model, *inputs, residual, fused=[*helpers, "conv2d"])


@pytest.mark.parametrize(
    ("amounts", "fill", "fused"),
    [
        ((1, 2, 0, 3), 0, ["conv2d"]),
        ((2, 0), None, ["conv2d"]),
        ((1, 1, 1, 1), 0.5, ["pad", "conv2d"]),
        ((1, -1, 1, 1), 0, ["pad", "conv2d"]),
        ((0, 0, 0, 0), 1.0, ["conv2d"]),
    ],
)
def test_zero_padding_joins_the_convolution(amounts, fill, fused):
    def model(x, weight):
        return F.conv2d(
            dq(q(F.pad(dq(x), amounts, value=fill), 0.05, 3)), dq_weight(weight), padding=1
        )

    check_close(model, codes(2, 8, 7, 9), codes(6, 8, 3, 3), fused=fused)


def test_unbatched_input_is_declined():
    def model(x, weight):
        return q(F.conv2d(dq(x), dq_weight(weight)))

    check_declined(model, codes(4, 5, 6), codes(2, 4, 1, 1), op="conv2d", reason="batch dimension")
