import pytest
import torch
import torch.nn.functional as F

import qops
from qops.ops.float_gemm import DTYPES, FLOAT_GEMM
from tests.floats import assert_rounded_once, randn

pytestmark = pytest.mark.oldest

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@each_dtype
@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [
        ((64, 16), (8, 16)),
        ((2, 259, 3), (3, 3)),
        ((7,), (1, 7)),
        ((3, 1, 9, 13), (2, 5, 13)),
        ((3, 37, 40), (3, 1, 40)),
        ((5, 301), (1, 301)),
        ((2, 35, 48), (24, 48)),
        ((17, 35), (9, 35)),
    ],
)
def test_every_kernel_with_bias_residual_and_relu(triton_device, dtype, x_shape, weight_shape):
    x, weight = (randn(shape, dtype, triton_device) for shape in (x_shape, weight_shape))
    sums = x.double() @ weight.double().mT
    bias, residual = (randn(shape, dtype, triton_device) for shape in (sums.shape[-1:], sums.shape))
    actual = qops.float_gemm(x, weight, bias, residual=residual, activation="relu")
    assert actual.is_contiguous()
    assert_rounded_once(actual, (sums + bias + residual).relu(), dtype, x.shape[-1])


@pytest.mark.parametrize(("n", "k"), [(4, 9), (1, 24), (12, 24)])
@pytest.mark.parametrize("activation", ["none", "sigmoid", "hardswish", "prelu"])
def test_epilogues_on_strided_operands(triton_device, n, k, activation):
    def half(*shape):
        return randn(shape, torch.float16, triton_device)

    x, weight, residual = half(k, 22).mT[1::2], half(k, n).mT, half(11, 1)
    slope = half(2 * n)[::2] if activation == "prelu" else None
    epilogue = {"residual": residual, "activation": activation, "gain": 0.5, "slope": slope}
    before = 0.5 * x.double() @ weight.double().mT + residual
    after = {
        "none": lambda: before,
        "sigmoid": before.sigmoid,
        "hardswish": lambda: F.hardswish(before),
        "prelu": lambda: F.prelu(before, slope.double()),
    }[activation]()
    assert_rounded_once(qops.float_gemm(x, weight, **epilogue), after, torch.float16, k)


@pytest.mark.parametrize(("n", "k"), [(3, 4), (1, 20), (12, 20)])
def test_a_planar_result_is_a_convolution_in_nchw(triton_device, n, k):
    x, weight = (randn(s, torch.float32, triton_device) for s in ((2, k, 3, 5), (n, k)))
    actual = qops.float_gemm(x.permute(0, 2, 3, 1), weight, planar=True).permute(0, 3, 1, 2)
    assert actual.is_contiguous()
    assert_rounded_once(actual, F.conv2d(x.double(), weight.double()[..., None, None]), x.dtype, k)


@pytest.mark.parametrize(("n", "k"), [(3, 5), (1, 21), (12, 21)])
def test_nan_stays_in_its_row(triton_device, n, k):
    x, weight = (randn(s, torch.float16, triton_device) for s in ((4, k), (n, k)))
    x[1, 0] = torch.nan
    is_nan = qops.float_gemm(x, weight, activation="relu").isnan()
    assert is_nan.tolist() == [[row == 1] * n for row in range(4)]


def test_no_rows(triton_device):
    x, weight = (randn(s, torch.float16, triton_device) for s in ((2, 0, 4), (3, 4)))
    assert qops.float_gemm(x, weight).shape == (2, 0, 3)


def test_opcheck(triton_device):
    x, weight = (randn(s, torch.float32, triton_device) for s in ((2, 3, 5, 4), (3, 4)))
    results = torch.library.opcheck(FLOAT_GEMM, (x, weight, *[None] * 3, "relu", 1, 0, 0, True))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 4).double()}, "x must be float16"),
        ({"weight": torch.ones(3, 4).half()}, "weight must be torch.float32"),
        ({"weight": torch.ones(3, 5)}, "must agree in their last dimension"),
        ({"x": torch.ones(2, 0), "weight": torch.ones(3, 0)}, "weight must sum 1 to"),
        ({"bias": torch.ones(2)}, "bias must have shape"),
        ({"residual": torch.ones(3, 3)}, "residual of shape"),
        ({"residual": torch.ones(3).half()}, "residual must be torch.float32"),
        ({"activation": "swish"}, "activation must be one of"),
        ({"activation": "prelu", "slope": torch.ones(2)}, "slope must have shape"),
        ({"planar": True}, "planar needs"),
    ],
)
def test_bad_arguments_are_named(triton_device, change, message):
    given = {"x": torch.ones(2, 4), "weight": torch.ones(3, 4), **change}
    given = {k: v.to(triton_device) if torch.is_tensor(v) else v for k, v in given.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        qops.float_gemm(**given)


@pytest.mark.native
def test_the_cpu_is_refused():
    with pytest.raises(ValueError, match="x must be on a CUDA device"):
        qops.float_gemm(torch.ones(2, 4), torch.ones(3, 4))
