"""A product's residual with a scale for each channel."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, Epilogue, QParams
from tests.contract import activate, assert_within_step, dequantize
from tests.ops.cases import Operands

pytestmark = pytest.mark.oldest

ENDINGS = [("none", QParams(0.04, -3)), ("relu", QParams(0.02, -128)), ("silu", FLOAT)]


def check(make, product, op, x, weight, axis, ending, **options):
    activation, out = ending
    weight = make.weight(weight, "per_channel", lambda w: product(dequantize(x), w))
    exact = product(dequantize(x), dequantize(weight))
    scales = 0.02 * make.floats(exact.shape[axis]).sigmoid()
    residual = make.operand(exact.shape, QParams(scales, 5))
    epilogue = Epilogue(activation, residual)
    expected = activate(exact + dequantize(residual, axis).contiguous(), epilogue)
    result = op(x, weight, epilogue=epilogue, out=out, **options)
    assert_within_step(result.contiguous(), expected.contiguous(), out)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("m", "n", "k"), [(40, 70, 48), (64, 4, 8), (2, 19, 64)])
def test_gemm(provider, m, n, k, ending):
    make = Operands(provider)
    check(make, F.linear, qops.gemm, make.operand((m, k), QParams(0.02, 3)), (n, k), -1, ending)


@pytest.mark.parametrize("ending", ENDINGS[1:])
@pytest.mark.parametrize("groups", [1, 16])
def test_conv(provider, groups, ending):
    make, options = Operands(provider), {"padding": 1, "groups": groups}
    x = make.operand((1, 16, 9, 10), QParams(0.02, 3), "channels_last")

    def product(image, weight):
        return F.conv2d(image, weight, **options)

    check(make, product, qops.conv2d, x, (16, 16 // groups, 3, 3), 1, ending, **options)


def test_other_ops_take_one_scale():
    make = Operands("cpu")
    x, weight = (make.operand(shape, QParams(0.1)) for shape in [(1, 4, 2, 2), (16, 4, 1, 1)])
    residual = make.operand((4, 1, 1), QParams(torch.ones(4)))
    with pytest.raises(ValueError, match="residual's scale"):
        qops.conv2d(x, weight, shuffle=2, epilogue=Epilogue(residual=residual), out=FLOAT)
    with pytest.raises(ValueError, match="residual's scale"):
        qops.pointwise(x, epilogue=Epilogue(residual=residual), out=FLOAT)
    zeros = replace(residual, qparams=QParams(1.0, torch.zeros(16, dtype=torch.int32)))
    with pytest.raises(ValueError, match="residual's zero point"):
        qops.conv2d(
            x, weight, epilogue=Epilogue(residual=zeros.with_data(x.data[:, :1])), out=FLOAT
        )
