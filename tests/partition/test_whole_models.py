"""Float models through `quantize` and ExecuTorch beside XNNPACK, compared with float."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import partition
import qops
from tests import pt2e
from tests.contract import unfused
from tests.partition.harness import ROUTES, Pte, lower
from tests.quantizer.graphs import Net, sqnr
from tests.random_models import random_model, seeds

pytestmark = [pytest.mark.native, pytest.mark.slow]


@torch.no_grad()
def lowered(model, x):
    quantized = qops.quantize(model, [x])
    pte, _ = lower(torch.export.export(quantized, (x,)), "before xnnpack")
    return pte, sqnr(model(x), unfused(quantized, x))


@pytest.mark.parametrize("seed", seeds(12))
@pytest.mark.long
def test_random_models(seed):
    model, x = random_model(seed)
    pte, unfused = lowered(model, x)
    assert unfused > 15
    assert sqnr(model(x), pte(x)) > min(unfused, 40) - 3


@pytest.mark.parametrize("target", ["x86_64", "arm64"])
@pytest.mark.long
@torch.no_grad()
def test_sixteen_bit_codes_of_another_quantizer(target):
    def forward(m, x):
        y = nn.functional.max_pool2d(m.a(x).relu(), 2)
        y = torch.cat([y + m.b(y), y * y], 1)
        return m.c(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1))

    model = Net(forward, a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 8, 1), c=nn.Linear(16, 5)).eval()
    quantized = pt2e.quantize(pt2e.sixteen_by_eight(), model, [x := torch.rand(2, 3, 12, 12)])
    pte, _ = lower(torch.export.export(quantized, (x,)), "before xnnpack", target=target)
    assert sqnr(quantized(x), pte(x)) > 65
    if target == "x86_64":
        assert (pte.ops["conv2d"], pte.ops["gemm"], pte.backends) == (2, 1, {"QopsBackend": 1})


def excite(m, x):
    return x * m.a(nn.functional.adaptive_avg_pool2d(x, 1)).sigmoid()


def faint_norm():
    layer = nn.BatchNorm2d(8)
    layer.weight.data[0], layer.bias.data[0] = 1e-5, 2
    return layer


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Conv1d(3, 8, 3), nn.LeakyReLU()],
        lambda: [nn.Conv1d(3, 8, 3), nn.GELU()],
        lambda: [nn.Conv1d(3, 8, 3), nn.Softmax(1)],
        lambda: [nn.ConvTranspose2d(3, 8, 3), nn.Tanh()],
        lambda: [nn.ConvTranspose2d(3, 3, 3, groups=3), nn.ReLU()],
        lambda: [nn.Conv2d(3, 8, 3), faint_norm(), nn.ReLU(), nn.Conv2d(8, 8, 3)],
        lambda: [nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.Conv2d(8, 8, 1)],
        lambda: [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 1, 3)],
        lambda: [nn.Conv2d(3, 8, 3), Net(excite, a=nn.Conv2d(8, 8, 1))],
    ],
    ids=[
        "leaky",
        "gelu",
        "softmax",
        "tanh",
        "depthwise",
        "huge bias",
        "group norm",
        "one filter",
        "gate",
    ],
)
@pytest.mark.long
def test_forms_that_the_other_kernels_get_wrong(layers):
    model = nn.Sequential(*layers()).eval()
    image = torch.rand(1, 3, 16, 16).to(memory_format=torch.channels_last)
    x = torch.rand(1, 3, 16) if isinstance(model[0], nn.Conv1d) else image
    pte, unfused = lowered(model, x)
    assert partition.check(pte.data, model, x) > unfused - 0.5 > 35
    assert "convolution" not in pte.kernels


@pytest.mark.long
def test_check_says_what_is_wrong(tmp_path):
    model, x = nn.Conv2d(3, 4, 1), torch.rand(1, 3, 8, 8)
    (path := tmp_path / "model.pte").write_bytes(lowered(model, x)[0].data)
    assert partition.check(path, model, x) > 40
    with pytest.raises(AssertionError, match=r"output\[0\] is far from"):
        partition.check(path, model, x, sqnr=90)
    with pytest.raises(AssertionError, match=r"output\[0\] is far from"):
        partition.check(path, nn.Conv2d(3, 4, 1), x)
    with pytest.raises(ValueError, match=r"input 0 must have the dim order \[0, 1, 2, 3\]"):
        partition.check(path, model, x.to(memory_format=torch.channels_last))
    with pytest.raises(ValueError, match="takes 1 inputs, but got 2"):
        partition.check(path, model, x, x)


@pytest.mark.long
def test_xnnpack_alone_takes_a_first_linear_layer_that_checks_its_input():
    model, x = nn.Sequential(nn.Linear(16, 8), nn.ReLU()), torch.rand(4, 16)
    (quantized := qops.quantize(model, [x]))[1].register_forward_hook(lambda *_: None)
    program = torch.export.export(quantized, (x,))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    assert sqnr(model(x), Pte(lowered.to_executorch().buffer)(x)[0]) > 35


@pytest.mark.parametrize("route", ["traced", "strict", "layer by layer"])
@pytest.mark.long(but=["layer by layer"])
def test_xnnpack_alone_is_right(route):
    """It has no int8 kernel for a layer with a float result, or with a GELU before its quantize."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.GELU(), nn.Conv2d(8, 8, 1)),
        *(nn.SiLU(), nn.Flatten(), nn.Linear(128, 16, False), nn.ReLU(), nn.Linear(16, 5)),
    )
    quantized = qops.quantize(model, [x := torch.rand(8, 3, 8, 8)], precision="int8")
    if route == "layer by layer":
        quantized[1].register_forward_hook(lambda *_: None)
    program = torch.export.export(quantized, (x,), strict=route == "strict")
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    (result,) = Pte(lowered.to_executorch().buffer)(x)
    assert sqnr(unfused(quantized, x), result) > 45


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("route", [*ROUTES, "xnnpack alone"])
@pytest.mark.long(but=["xnnpack alone-False"])
def test_a_graph_of_one_partition_keeps_its_input_check(route, dynamic):
    model, x = nn.Linear(16, 8), torch.rand(4, 16)
    quantized = qops.quantize(model, [x], dynamic=dynamic)
    program = torch.export.export(quantized, (x,))
    if route in ROUTES:
        pte = lower(program, route)[0]
    else:
        lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        pte = Pte(lowered.to_executorch().buffer)
    assert sqnr(model(x), pte(x)[0]) > 35
    with pytest.raises(RuntimeError, match="failed with error"):
        pte(x * torch.nan)
