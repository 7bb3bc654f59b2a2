import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.inductor_patterns.harness import check_close, check_declined, check_exact, codes, dq, q


@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((3, 2), 2, 0, 2, ceil_mode=True)]
)
def test_max(pool):
    check_exact(lambda x: q(pool(dq(x))), codes(2, 3, 9, 8), fused=["pool2d"])


@pytest.mark.parametrize(
    ("pool", "op"),
    [
        (nn.AvgPool2d(2), "pool2d"),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), "pool2d"),
        (nn.AdaptiveAvgPool2d(1), "adaptive_avg_pool2d"),
        (nn.AdaptiveAvgPool2d((3, None)), "adaptive_avg_pool2d"),
        (lambda x: x.mean((2, 3)), "adaptive_avg_pool2d"),
        (lambda x: x.mean([-1, -2], keepdim=True), "adaptive_avg_pool2d"),
    ],
)
def test_average(pool, op):
    check_close(lambda x: pool(dq(x)), codes(2, 3, 9, 8), fused=[op])


def adaptive_maximum(x):
    return torch.ops.aten.adaptive_max_pool2d.default(dq(x), [4, 3])


def test_adaptive_maximum():
    check_exact(
        lambda x: q(adaptive_maximum(x)[0]), codes(2, 3, 9, 8), fused=["adaptive_max_pool2d"]
    )


def test_adaptive_maximum_with_indices_is_declined():
    check_declined(adaptive_maximum, codes(2, 3, 9, 8), op="adaptive_max_pool2d", reason="indices")


def test_through_inductor(device):
    def model(x):
        return F.max_pool2d(dq(x), 2, ceil_mode=True).mean((2, 3))

    x = codes(2, 3, 9, 8, device=device)
    check_close(model, x, fused=["pool2d", "adaptive_avg_pool2d"], inductor=True, dynamic=True)


def test_mean_over_channels():
    check_close(lambda x: dq(x).mean(1), codes(2, 3, 4, 5), fused=["adaptive_avg_pool2d"])


def test_divisor_is_declined():
    def model(x):
        return q(F.avg_pool2d(dq(x), 2, divisor_override=3))

    check_declined(model, codes(2, 3, 4, 4), op="avg_pool2d", reason="divisor_override")
