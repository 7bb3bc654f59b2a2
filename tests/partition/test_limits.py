"""A lowered model refuses NaN and inputs far out of range, whichever kernels run it."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import qops
from tests.partition.harness import Pte, lower
from tests.quantizer.graphs import sqnr

pytestmark = pytest.mark.slow


def _xnnpack_alone(program):
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return Pte(lowered.to_executorch().buffer)


LOWERINGS = {
    "x86_64": lambda program: lower(program, "before xnnpack")[0],
    "arm64": lambda program: lower(program, "before xnnpack", target="arm64")[0],
    "xnnpack": _xnnpack_alone,
    "decomposed": lambda program: lower(program, "decomposed")[0],
}


class Bytes(nn.Sequential):
    def forward(self, frame):
        return super().forward(frame.float() / 255)


def _layers():
    torch.manual_seed(0)
    return nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)


@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"]
)
@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.long(but=["x86_64-nchw"])
@torch.no_grad()
def test_a_bad_input_is_an_error(lowering, layout, capfd):
    model, x = nn.Sequential(*_layers()), torch.rand(1, 3, 11, 13).contiguous(memory_format=layout)
    pte = LOWERINGS[lowering](torch.export.export(qops.quantize(model, [x]), (x,)))
    for place, bad in [((0, 0, 0, 0), torch.nan), ((0, 2, 10, 12), 3), ((0, 1, 5, 5), -1)]:
        assert sqnr(model(x), pte(x)[0]) > 25
        spoiled = x.clone()
        spoiled[place] = bad
        with pytest.raises(RuntimeError, match="failed with error 0x12"):
            pte(spoiled)
    if lowering in ("x86_64", "arm64"):
        assert "qops: the argument 'input' holds NaN or values far" in capfd.readouterr().err
        assert pte.kernels.isdisjoint({"min", "max", "index_select"})


@pytest.mark.long
@pytest.mark.parametrize("lowering", ["x86_64", "xnnpack"])
@torch.no_grad()
def test_bytes_are_checked_too(lowering):
    model, dark = Bytes(*_layers()), torch.randint(20, (1, 3, 12, 12)).byte()
    pte = LOWERINGS[lowering](torch.export.export(qops.quantize(model, [dark]), (dark,)))
    assert sqnr(model(dark), pte(dark)[0]) > 25
    with pytest.raises(RuntimeError, match="failed with error 0x12"):
        pte(12 * dark)


class WithSpare(nn.Sequential):
    def forward(self, image, spare):
        return super().forward(image) * spare.shape[0]


@pytest.mark.long
@pytest.mark.parametrize("lowering", ["x86_64", "xnnpack"])
@torch.no_grad()
def test_an_input_whose_values_are_not_read_may_hold_anything(lowering):
    model, given = WithSpare(*_layers()), (torch.rand(1, 3, 12, 12), torch.rand(2))
    pte = LOWERINGS[lowering](torch.export.export(qops.quantize(model, [given]), given))
    assert sqnr(model(*given), pte(given[0], torch.nan * given[1])[0]) > 25


@pytest.mark.long
@torch.no_grad()
def test_unchecked_leaves_the_check_out():
    model, x = nn.Sequential(*_layers()), torch.rand(1, 3, 12, 12)
    with qops.unchecked():
        pte = _xnnpack_alone(torch.export.export(qops.quantize(model, [x]), (x,)))
    assert pte.kernels.isdisjoint({"min", "max", "index_select"})
    assert sqnr(model(x), pte(x)[0]) > 25
    assert pte(255 * x)[0].isfinite().all()
