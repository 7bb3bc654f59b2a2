"""On the CPU, the two bytes of a wide input are one int16 input again."""

import pytest
import torch
import torch.nn.functional as F

import inductor_patterns
from tests.inductor_patterns.harness import check_close, codes, dq, dq_weight, q, scales

pytestmark = [pytest.mark.native, pytest.mark.oldest]


def two_bytes(x, ratio=32, zero_point=-9):
    high = dq(q(x, 0.04, zero_point), 0.04, zero_point)
    return high, dq(q(x - high, 0.04 / ratio, 0), 0.04 / ratio, 0)


@pytest.mark.parametrize("zero_point", [-128, -9, 127])
@pytest.mark.parametrize("ratio", [2, 32, 256])
def test_a_convolution_takes_one_product(ratio, zero_point):
    def model(x, weight, steps, bias):
        high, low = two_bytes(x, ratio, zero_point)
        first = F.conv2d(high, dq_weight(weight, steps), bias, padding=1)
        return (first + F.conv2d(low, dq_weight(weight, steps), None, padding=1)).relu()

    x = 4 * torch.randn(2, 5, 7, 9)  # Some of it lies beyond the range, at both ends.
    given = x, codes(6, 5, 3, 3), scales(6), torch.randn(6)
    check_close(model, *given, fused=["pointwise", "conv2d"], quantized=False)
    assert [each.bits for each in inductor_patterns.explain(model, *given).fused] == [8, 16]


@pytest.mark.parametrize("is_linear", [False, True])
def test_a_matrix_product_takes_one(is_linear):
    def model(x, weight, bias):
        high, low = two_bytes(x)
        if is_linear:
            return F.linear(high, dq_weight(weight), bias) + F.linear(low, dq_weight(weight))
        return torch.addmm(bias, high, dq_weight(weight).T) + torch.mm(low, dq_weight(weight).T)

    check_close(
        model, torch.randn(7, 20), codes(6, 20), torch.randn(6), fused=["pointwise", "gemm"]
    )


@pytest.mark.parametrize("difference", ["weight", "dilation", "bias", "ratio", "reader"])
def test_products_that_differ_stay_apart(difference):
    def model(x, weight, other, bias):
        high, low = two_bytes(x, 24 if difference == "ratio" else 32)
        first = F.conv2d(high, dq_weight(weight), padding=1)
        gap = 2 if difference == "dilation" else 1
        filters = dq_weight(other if difference == "weight" else weight)
        second = F.conv2d(low, filters, bias if difference == "bias" else None, 1, gap, gap)
        return torch.maximum(first + second, first) if difference == "reader" else first + second

    given = torch.randn(1, 4, 7, 9), codes(6, 4, 3, 3), codes(6, 4, 3, 3), torch.randn(6)
    check_close(model, *given, fused=["pointwise", "conv2d"] * 2, quantized=False)
