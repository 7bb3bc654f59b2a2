"""Each kind of layer runs its kernel when no trace takes the call, and fuses when compiled."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qops
from tests import contract
from tests.inductor_patterns.harness import run
from tests.quantizer.graphs import Net, kernels_in, sqnr

pytestmark = pytest.mark.slow


def matrix(function):
    return Net(function, w=nn.Parameter(torch.randn(6, 5)), b=nn.Parameter(torch.randn(5)))


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2, 2), (2, 4, 11)),
    "conv1d same": (lambda: nn.Conv1d(4, 6, 4, padding="same"), (2, 4, 11)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2), (2, 4, 9, 7)),
    "conv2d reflect": (lambda: nn.Conv2d(4, 6, 3, 1, 1, padding_mode="reflect"), (1, 4, 9, 7)),
    "conv3d": (lambda: nn.Conv3d(4, 6, (2, 3, 1), (2, 1, 1), 1, (2, 1, 1), 2), (2, 4, 6, 5, 4)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1), (2, 4, 7)),
    "transposed 2d": (lambda: nn.ConvTranspose2d(4, 6, 4, (2, 3), 1, (1, 2)), (2, 4, 5, 4)),
    "transposed groups": (
        lambda: nn.ConvTranspose2d(4, 6, 2, 2, groups=2, dilation=2),
        (1, 4, 5, 4),
    ),
    "transposed 3d": (lambda: nn.ConvTranspose3d(4, 2, 2, 2, bias=False), (1, 4, 3, 4, 2)),
    "linear": (lambda: nn.Linear(6, 5), (2, 3, 6)),
    "addmm": (lambda: matrix(lambda m, x: torch.addmm(m.b, x, m.w)), (7, 6)),
    "matmul": (lambda: matrix(lambda m, x: x @ m.w), (2, 7, 6)),
    "transposed weight": (lambda: matrix(lambda m, x: F.linear(x, m.w.t(), m.b)), (7, 6)),
    "cast weight": (lambda: matrix(lambda m, x: x.matmul(m.w.to(x.dtype))), (7, 6)),
}


def alone(layer, x, **options):
    """The quantized layer, taken out of the model whose trace holds it."""
    return qops.quantize(nn.Sequential(layer), [x], **options)[0]


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_layer_alone(name, device):
    build, shape = LAYERS[name]
    model, x = build().to(device), torch.randn(shape, device=device)
    layer = alone(model, x)
    expected = contract.unfused(layer, x)
    assert 30 < sqnr(model(x), expected) < 60
    assert kernels_in(layer, x)[-1] in ("conv2d", "gemm")
    contract.assert_within_step(layer(x), expected, qops.FLOAT)
    compiled = run(layer, x)
    assert compiled.fused["conv2d"] + compiled.fused["gemm"] == 1
    contract.assert_within_step(compiled.result, expected, qops.FLOAT)


@pytest.mark.parametrize("name", ["conv2d", "transposed 2d"])
@torch.no_grad()
def test_layouts_batches_and_errors_are_eagers(name):
    build, shape = LAYERS[name]
    model, x = build(), torch.randn(shape)
    layer = alone(model, x)
    for given in (x.to(memory_format=torch.channels_last), x[0], x[:0], x[..., ::2]):
        assert (layer(given).shape, layer(given).stride()) == (
            model(given).shape,
            model(given).stride(),
        )
        contract.assert_within_step(layer(given), contract.unfused(layer, given), qops.FLOAT)
    with pytest.raises(RuntimeError, match="channels"):
        layer(x[:, :3])


@pytest.mark.parametrize(
    ("build", "kernel"),
    [(lambda: nn.Linear(8, 4), "dynamic_gemm"), (lambda: nn.LSTM(8, 6, 2, proj_size=4), "lstm")],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@torch.no_grad()
def test_a_dynamic_layer_alone(build, kernel):
    model, x = build().eval(), torch.randn(5, 2, 8)
    layer = alone(model, x, dynamic=True)
    assert kernels_in(layer, 10 * x) == [kernel]
    assert 30 < sqnr(model(10 * x), layer(10 * x)) < 70


@torch.no_grad()
@pytest.mark.long
def test_attention_alone():
    model = Net(
        lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(8, 2, batch_first=True)
    ).eval()
    layer = qops.quantize(model, [x := torch.randn(2, 5, 8)]).a
    for given in ((x, x, x), (x[:, :2], x, x.clone())):
        assert "gemm" in kernels_in(layer, *given)
        for result in (layer(*given), run(layer, *given).result):
            assert 25 < sqnr(model.a(*given), result) < 70


@torch.no_grad()
def test_a_layer_with_no_other_parameter_tells_its_precision():
    layer = alone(nn.Linear(4, 4, bias=False), x := torch.randn(3, 4)).half()
    assert next(layer.parameters()).dtype == layer.weight.dtype == layer(x.half()).dtype
    assert layer.weight_scales.dtype == torch.float32
    assert layer.state_dict().keys() == {"weight_codes", "weight_scales", "qops_recipe"}
