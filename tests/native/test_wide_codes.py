"""Products of 16-bit codes are exact, whether their bytes are multiplied together or apart."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, QParams, QTensor
from tests.ops.cases import DENSE, INT8, lay_out, sweep
from tests.programs import with_kernel

pytestmark = pytest.mark.native


def codes(shape, bits, zero_point):
    """Most have about this many bits, but one corner reaches the ends of the type."""
    values = torch.randn(shape) * 2 ** (bits - 3) + zero_point
    values[..., :2, :2] = 65535 * torch.randn_like(values[..., :2, :2]).sign()
    return values.clamp(-32768, 32767).to(torch.int16)


def check(x, weight, zero_point, **options):
    operands = QTensor(x, QParams(1.0, zero_point, torch.int16)), QTensor(weight, QParams(1.0))
    result, kernel = with_kernel(lambda: qops.conv2d(*operands, out=FLOAT, **options))
    exact = F.conv2d(x.double() - zero_point, weight.double(), **options)
    assert torch.equal(result, exact.float())
    return kernel


@pytest.mark.parametrize("kernel", ["tiles", "winograd"])
@sweep(
    bits=[8, 11, 13, 16],
    zero_point=[0, -3968, 32767],
    channels=[(28, 28), (46, 48), (3, 72), (17, 130)],
    layout=DENSE,
)
def test_sums_are_exact(isa, force, kernel, case):
    force(kernel)
    inputs, outputs = case["channels"]
    x = lay_out(codes((1, inputs, 21, 30), case["bits"], case["zero_point"]), case["layout"])
    weight = torch.randint(-60, 60, (outputs, inputs, 3, 3), dtype=INT8)
    assert check(x, weight, case["zero_point"], padding=1) == kernel or isa.startswith("neon")


@pytest.mark.parametrize("level", [1790, 1830, 1840, 2048, -1840, 7300, 7400, 14700, -32768])
@pytest.mark.parametrize("kernel", ["tiles", "winograd"])
def test_sums_around_what_one_product_holds(provider, force, kernel, level):
    """These filters reach 2**25 at a level of 1,835, and with 128 inputs 2**31 at 14,679."""
    force(kernel)
    inputs = 16 if kernel == "winograd" else 128
    x = torch.full((1, inputs, 6, 6), level, dtype=torch.int16)
    weight = torch.full((8, inputs, 3, 3), 127, dtype=INT8)
    weight[1] = -127
    check(x, weight, 0)


def test_edges_that_overflow_a_transformed_word(provider, force):
    """The sums are small, so the bytes are joined, but most points then leave a carry."""
    force("winograd")
    x = (torch.randint(2, (1, 20, 14, 50)) * 9000 - 4000).to(torch.int16)
    check(x, torch.randint(-3, 4, (40, 20, 3, 3), dtype=INT8), 7)


@pytest.mark.parametrize(
    ("kernel", "shape", "options"),
    [("few_rows", (40, 40, 1, 1), {}), ("depthwise", (40, 1, 3, 3), {"groups": 40})],
)
def test_the_other_kernels_take_both_bytes_in_one_pass(provider, kernel, shape, options):
    sides = (1, 3) if kernel == "few_rows" else (9, 19)
    x = torch.randint(-32768, 32768, (1, 40, *sides), dtype=torch.int16)
    assert check(x, torch.randint(-128, 128, shape, dtype=INT8), -300, **options) == kernel


@pytest.mark.parametrize("zero_point", [0, -300, 32767])
@pytest.mark.parametrize("weight_zero", [0, 127, -128, 3000])
@pytest.mark.parametrize("depth", [5, 40, 1029])
def test_few_rows_around_what_one_product_holds(isa, depth, weight_zero, zero_point):
    """At the greatest depth, one product holds a level of 8,184. Each row decides for itself."""
    levels = torch.tensor([[8184, 100, -8300], [-32767, -8184, -32768]])
    weight = torch.randint(-128, 128, (21, depth), dtype=INT8)
    weight[0], weight[1] = -128, 127
    for rows in levels[:, :, None].expand(-1, -1, depth):
        x = (rows // (16 if weight_zero > 127 else 1) + zero_point).clamp(-32768, 32767)
        codes = QTensor(x.to(torch.int16), QParams(1.0, zero_point, torch.int16))
        zeros = torch.full((21,), weight_zero, dtype=torch.int32)
        filters = QTensor(weight, QParams(torch.ones(21), zeros))
        result, kernel = with_kernel(partial(qops.gemm, codes, filters, out=FLOAT))
        exact = (x.double() - zero_point) @ (weight.double() - weight_zero).T
        assert kernel == "few_rows"
        assert torch.allclose(result.double(), exact, rtol=2**-23, atol=0)
