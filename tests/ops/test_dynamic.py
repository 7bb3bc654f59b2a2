import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, Epilogue, QParams, QTensor
from qops.ops.dynamic import DYNAMIC_GEMM
from qops.spec.kernels import Rounding
from qops.spec.values import NO_EPILOGUE
from tests.contract import apply_epilogue, assert_exact, assert_within_step, dequantize, quantize
from tests.ops.cases import LAYOUTS, lay_out

pytestmark = pytest.mark.oldest

decomposed = torch.ops.quantized_decomposed
EPS = torch.finfo(torch.float32).eps

ROUNDINGS = {
    "int8": {},
    "uint8": {"dtype": torch.uint8, "eps": 2.0**-12},
    "seven_bits": {"dtype": torch.uint8, "qmax": 127},
    "symmetric": {"qmin": -127, "symmetric": True},
    "symmetric_uint8": {"dtype": torch.uint8, "symmetric": True},
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def rounded(x, dtype=torch.int8, qmin=None, qmax=None, eps=EPS, symmetric=False):
    """By PyTorch on the CPU. On CUDA it divides by multiplying, which can move the last bit."""
    choose = decomposed.choose_qparams_symmetric if symmetric else decomposed.choose_qparams
    bounds = QParams(1.0, 0, dtype, qmin, qmax).bounds
    scale, zero_point = choose.tensor(x.cpu(), *bounds, eps, dtype)
    q = QParams(float(scale), int(zero_point), dtype, *bounds)
    return dequantize(QTensor(quantize(x, q), q))


def rounded_by_token(x):
    affine = decomposed.choose_qparams_per_token_asymmetric(x.cpu(), torch.int8)
    codes = decomposed.quantize_per_token(x.cpu(), *affine, -128, 127, torch.int8)
    values = decomposed.dequantize_per_token(codes, *affine, -128, 127, torch.int8, torch.float32)
    return values.contiguous().to(x.device)


def identity(size, device):
    return QTensor(torch.eye(size, dtype=torch.int8, device=device), QParams(1.0))


def random_weight(n, k, device):
    codes = torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device)
    return QTensor(codes, QParams((0.5 + torch.rand(n, device=device)) / (127 * max(k, 1) ** 0.5)))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_the_input_is_rounded_exactly_as_pytorch_rounds_it(provider, rounding):
    noise, options = torch.randn(7, 37, device=provider), ROUNDINGS[rounding]
    ties = torch.arange(-125, 134, device=provider).view(7, 37).clamp(max=130) * 0.15
    ties[0, :2] = torch.tensor([-125, 130]) * 0.3
    for x in (noise, noise.abs() + 5, -1e20 * noise.abs(), noise * 1e-6, noise * 0, ties):
        result = qops.dynamic_gemm(x, identity(37, provider), **options, out=FLOAT)
        assert_exact(result, rounded(x, **options), FLOAT)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(provider, layout):
    x = lay_out(torch.randn(3, 5, 19, device=provider), layout)[0]
    result = qops.dynamic_gemm(x, identity(19, provider), out=FLOAT)
    assert_exact(result, rounded(x).contiguous(), FLOAT)


@pytest.mark.parametrize(
    ("shape", "n", "out"),
    [((1,), 1, FLOAT), ((1, 200), 70, FLOAT), ((2, 3, 5, 64), 9, QParams(0.02, -9))],
)
def test_bias_and_epilogue(provider, shape, n, out):
    x, weight = torch.randn(shape, device=provider), random_weight(n, shape[-1], provider)
    bias, residual = torch.randn(n, device=provider), torch.randn(*shape[:-1], 1, device=provider)
    epilogue = Epilogue("gelu", QTensor(residual), gain=0.5)
    expected = apply_epilogue(F.linear(rounded(x), dequantize(weight), bias), epilogue)
    assert_within_step(
        qops.dynamic_gemm(x, weight, bias, epilogue=epilogue, out=out), expected, out
    )


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_each_row_is_rounded_as_pytorch_rounds_a_token(provider, layout):
    noise = torch.randn(8, 70, device=provider)
    ties = torch.arange(-125, 131, 3.75, device=provider)[:67] * 0.3
    noise[0], noise[1], noise[2], noise[3, :67] = noise[0].abs() + 5, -noise[1].abs(), 0, ties
    sizes = torch.tensor([1, 1e20, 1, 1, 1e-6, 1e3, 1e-3, 1], device=provider)[:, None]
    x = lay_out(noise * sizes, layout)
    result = qops.dynamic_gemm(x, identity(70, provider), per_row=True, out=FLOAT)
    torch.testing.assert_close(result, rounded_by_token(x), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("shape", "n", "out"),
    [((1,), 1, FLOAT), ((3, 1100), 70, FLOAT), ((2, 3, 5, 64), 9, QParams(0.02, -9))],
)
def test_rows_with_bias_and_epilogue(provider, shape, n, out):
    x, weight = torch.randn(shape, device=provider), random_weight(n, shape[-1], provider)
    bias, residual = torch.randn(n, device=provider), torch.randn(*shape[:-1], 1, device=provider)
    epilogue = Epilogue("gelu", QTensor(residual), gain=0.5, slope=bias.sigmoid())
    expected = apply_epilogue(F.linear(rounded_by_token(x), dequantize(weight), bias), epilogue, -1)
    result = qops.dynamic_gemm(x, weight, bias, per_row=True, epilogue=epilogue, out=out)
    assert_within_step(result, expected, out)


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("rows", [3, 5])
def test_a_value_that_is_not_finite_spoils_its_row_alone(provider, bad, rows):
    x = torch.randn(rows, 20, device=provider)
    x[1, 17] = bad
    result = qops.dynamic_gemm(x, random_weight(12, 20, provider), per_row=True, out=FLOAT)
    assert result.isnan().sum(1).tolist() == [0, 12, 0, 0, 0][:rows]


def test_the_range_covers_every_share_of_the_work(provider, three_threads):
    x = torch.randn(3000 if provider.type == "cuda" else 200, 1000, device=provider)
    weight = random_weight(1, 1000, provider)
    x[0, 0], x[-1, -1] = -70, 90
    expected = F.linear(rounded(x), dequantize(weight))
    assert_within_step(qops.dynamic_gemm(x, weight, out=FLOAT), expected, FLOAT)


@pytest.mark.native
def test_each_call_finds_its_own_range(provider):
    for size in (1.0, 50.0, 0.01):
        x = size * torch.randn(4, 16)
        assert_exact(qops.dynamic_gemm(x, identity(16, provider), out=FLOAT), rounded(x), FLOAT)


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_the_whole_range(provider, bad):
    x = torch.randn(5, 20, device=provider)
    x[1, 17] = bad
    assert qops.dynamic_gemm(x, random_weight(12, 20, provider), out=FLOAT).isnan().all()


def test_empty_tensors(provider):
    bias = torch.randn(3, device=provider)
    for m, k in [(0, 4), (2, 0)]:
        x, weight = torch.empty(m, k, device=provider), random_weight(3, k, provider)
        assert torch.equal(qops.dynamic_gemm(x, weight, bias, out=FLOAT), bias.expand(m, 3))


@pytest.mark.native
def test_opcheck(device):
    rounding, weight = Rounding(torch.uint8, 0, 255, EPS, False), random_weight(5, 8, device)
    values = torch.randn(2, 3, 8, device=device), rounding, weight, None, NO_EPILOGUE, FLOAT, None
    torch.library.opcheck(DYNAMIC_GEMM.overload, DYNAMIC_GEMM.pack(values))


def test_bad_arguments():
    x, weight = torch.randn(2, 4), random_weight(3, 4, "cpu")
    for message, changes in [
        ("x must be float32", {"x": x.to(torch.int8)}),
        ("x of shape .* must agree", {"x": x[:, :3]}),
        ("x of shape .* too few", {"x": x[0, 0]}),
        ("weight must have 2 dimensions", {"weight": weight.with_data(weight.data[None])}),
        ("weight must be int8", {"weight": QTensor(x)}),
        ("bias must have shape", {"bias": x[0]}),
        ("dtype must be int8 or uint8", {"dtype": torch.int16}),
        ("x's qmin..qmax", {"qmax": 128}),
        ("symmetric does not go", {"symmetric": True, "per_row": True}),
        ("qmin must be below qmax", {"qmin": 3, "qmax": 3}),
        *(("eps", {"eps": eps}) for eps in (0.0, -1.0, torch.nan, torch.inf)),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{message}"):
            qops.dynamic_gemm(**{"x": x, "weight": weight, **changes}, out=FLOAT)
