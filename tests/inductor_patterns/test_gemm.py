import pytest
import torch
import torch.nn.functional as F

from tests.inductor_patterns.harness import (
    check_close,
    check_declined,
    codes,
    dq,
    dq_weight,
    q,
    scales,
)

pytestmark = pytest.mark.oldest

SPELLINGS = {
    "linear": F.linear,
    "mm": lambda x, w, b: torch.mm(x, w.t()) + b,
    "addmm": lambda x, w, b: torch.addmm(b, x, w.T),
    "addmm of a matrix": lambda x, w, b: torch.addmm(b.expand(len(x), -1), x, w.permute(1, 0)),
    "matmul": lambda x, w, b: b + torch.matmul(x, w.transpose(-1, -2)),
    "operator": lambda x, w, b: (x @ w.mT).add_(b),
}
EPILOGUES = {
    "relu": lambda y, r: F.relu(y),
    "relu in place": lambda y, r: F.relu(y, inplace=True),
    "relu6": lambda y, r: F.relu6(y),
    "clamp": lambda y, r: y.clamp(min=-1),
    "leaky relu": lambda y, r: F.leaky_relu(y, 0.2, inplace=True),
    "sigmoid": lambda y, r: y.sigmoid(),
    "hardsigmoid": lambda y, r: F.hardsigmoid(y),
    "hardswish": lambda y, r: F.hardswish(y, inplace=True),
    "silu": lambda y, r: F.silu(y),
    "gelu": lambda y, r: F.gelu(y),
    "gelu tanh": lambda y, r: F.gelu(y, approximate="tanh"),
    "tanh": lambda y, r: torch.tanh(y),
    "residual relu": lambda y, r: F.relu(y + dq(r)),
    "residual first": lambda y, r: dq(r).add_(y).relu_(),
    "gain residual": lambda y, r: y * 0.1 + dq(r),
}


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_fuses(spelling, per_channel):
    def model(x, weight, scale, bias):
        return SPELLINGS[spelling](dq(x), dq_weight(weight, scale), bias)

    inputs = codes(17, 12), codes(5, 12), scales(5) if per_channel else None, torch.randn(5)
    check_close(model, *inputs, fused=["gemm"])


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_epilogues(epilogue):
    def model(x, weight, bias, residual):
        return EPILOGUES[epilogue](F.linear(dq(x), dq_weight(weight), bias), residual)

    inputs = codes(2, 9, 16), codes(8, 16), torch.randn(8), codes(2, 9, 8)
    check_close(model, *inputs, fused=["gemm"])


@pytest.mark.parametrize(("m", "k", "n"), [(1, 3, 1), (17, 3, 1), (64, 16, 8), (33, 48, 40)])
def test_through_inductor(device, m, k, n):
    def model(x, weight, scale):
        return F.linear(dq(x), dq_weight(weight, scale))

    inputs = codes(m, k, device=device), codes(n, k, device=device), scales(n, device)
    check_close(model, *inputs, fused=["gemm"], inductor=True)


@pytest.mark.parametrize("columns", [1, 6])
@pytest.mark.parametrize("product", [torch.bmm, torch.matmul])
def test_batched(product, columns):
    def model(x, other):
        return product(dq(x), dq(other, 0.003, -4).transpose(1, 2))

    check_close(model, codes(3, 7, 16), codes(3, columns, 16), fused=["gemm"])


def test_weight_stored_with_channels_last():
    def model(x, weight, scale):
        return dq(x) @ dq_weight(weight, scale, axis=1)

    check_close(model, codes(4, 6), codes(6, 6), scales(6), fused=["gemm"], quantized=False)


def test_views_on_both_sides_stay_int8():
    def model(x, weight):
        return F.linear(dq(x).flatten(1), dq_weight(weight)).view(2, 2, 3).transpose(1, 2)

    check_close(model, codes(2, 3, 2, 2), codes(6, 12), fused=["gemm", "pointwise"])


def test_prelu_along_another_dimension_is_not_absorbed():
    def model(x, weight, slope):
        return F.prelu(F.linear(dq(x), dq_weight(weight)), slope)

    check_close(model, codes(2, 4, 6), codes(4, 6), torch.rand(4), fused=["gemm"])


def test_add_that_broadcasts_the_product_is_not_absorbed():
    def model(x, weight, wide):
        return F.linear(dq(x), dq_weight(weight)) + wide

    check_close(model, codes(1, 6), codes(4, 6), torch.randn(3, 4), fused=["gemm"])


def test_scales_along_the_sum_are_declined():
    def model(x, weight, scale):
        return q(F.linear(dq(x), dq_weight(weight, scale, axis=1)))

    check_declined(model, codes(4, 6), codes(6, 6), scales(6), op="linear", reason="along axis 1")


def test_float_weight_is_declined():
    def model(x, weight):
        return q(F.linear(dq(x), weight))

    inputs = codes(4, 6), torch.randn(3, 6)
    check_declined(model, *inputs, op="linear", reason="weight is not quantized")


def test_sum_that_could_overflow_is_declined():
    def model(x, weight):
        return F.linear(dq(x), dq_weight(weight))

    check_declined(model, codes(1, 32_769), codes(2, 32_769), op="linear", reason="overflow")


def test_scaled_addmm_is_declined():
    def model(x, weight, bias):
        return torch.addmm(bias, dq(x), dq_weight(weight), alpha=2)

    check_declined(model, codes(4, 6), codes(6, 3), torch.randn(3), op="addmm", reason="alpha")


def test_autocast_is_declined():
    def model(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(dq(x), dq_weight(weight))

    check_declined(model, codes(4, 6), codes(3, 6), op="linear", reason="autocast")
