import pytest
import torch
import torch.nn.functional as F

from tests.inductor_patterns.harness import OUT, check_close, check_exact, codes, dq, q


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_each_part_is_requantized(dim):
    def model(a, b):
        return q(torch.cat([dq(a, 0.1, 4), dq(b, 0.03, 100), dq(a, 0.1, 4)], dim))

    check_exact(model, codes(2, 3, 4, 5), codes(2, 3, 4, 5, dtype=torch.uint8), fused=["cat"])


@pytest.mark.parametrize(
    ("between", "fused"),
    [
        (None, ["cat"]),
        ((0.05, 3), ["cat"]),
        ((OUT.scale, OUT.zero_point), ["cat"]),
        ((0.3, 0), ["upsample", "cat"]),
    ],
)
def test_nearest_writes_into_the_result_unless_that_would_drop_a_rounding(between, fused):
    def model(low, skip):
        high = F.interpolate(dq(low), scale_factor=2)
        if between:
            high = dq(q(high, *between), *between)
        return q(torch.cat((high, dq(skip, 0.02)), dim=1))

    check_exact(model, codes(1, 3, 4, 5), codes(1, 2, 8, 10), fused=fused)


def test_bilinear_through_inductor(device):
    def model(low, skip):
        high = F.interpolate(dq(low), size=skip.shape[2:], mode="bilinear", align_corners=True)
        return torch.cat([dq(skip), high], 1)

    inputs = codes(2, 3, 4, 5, device=device), codes(2, 6, 7, 9, device=device)
    check_close(model, *inputs, fused=["cat"], inductor=True, dynamic=True)


def test_upsample_with_a_second_reader_stays():
    def model(low, skip):
        high = F.interpolate(dq(low), scale_factor=2)
        return q(torch.cat([high, dq(skip)], 1)), high

    fused = ["upsample", "pointwise", "cat"]
    check_exact(model, codes(1, 3, 4, 5), codes(1, 2, 8, 10), fused=fused)


def test_the_same_upsample_twice():
    def model(low):
        high = F.interpolate(dq(low), scale_factor=2)
        return q(torch.cat([high, high], 1))

    check_exact(model, codes(1, 3, 4, 5), fused=["cat"])
