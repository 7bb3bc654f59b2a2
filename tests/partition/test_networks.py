"""The demo's net and a U-Net in the real runtime, against the accuracy contract."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import qops
from examples import espcn
from tests import models
from tests.partition.harness import Pte, lower, quantize_for_xnnpack
from tests.quantizer.pictures import Upscaler, photos, psnr

pytestmark = pytest.mark.slow

NCHW, NHWC = torch.contiguous_format, torch.channels_last
QUANTIZERS = {"qops": qops.quantize, "xnnpack": quantize_for_xnnpack}
SIZE = (24, 32)
ESPCN = {"pointwise": 1, "conv2d": 3, "pixel_shuffle": 1}
UNET = {"pointwise": 2, "conv2d": 7, "pool2d": 1, "cat": 1}
FREE_SIZES = {2: 2 * Dim("height", min=4, max=32), 3: 2 * Dim("width", min=4, max=32)}


def sqnr(result, truth):
    return float(20 * torch.log10(truth.norm() / (result - truth).norm()))


@pytest.mark.parametrize(
    ("name", "quantizer", "route", "layout", "dynamic", "target", "ops"),
    [
        ("espcn", "qops", "decomposed", NCHW, False, "arm64", {"conv2d": 1}),
        ("espcn", "xnnpack", "before xnnpack", NHWC, False, "x86_64", ESPCN),
        # The shuffle, by 1, gives the skip the scale of its cat.
        (
            "unet",
            "qops",
            "before xnnpack",
            NCHW,
            True,
            "arm64",
            {"upsample": 1, "pixel_shuffle": 1, "conv2d": 1},
        ),
        ("unet", "qops", "before xnnpack", NCHW, True, "x86_64", UNET | {"pointwise": 1}),
        ("unet", "xnnpack", "alone", NCHW, False, "x86_64", UNET),
    ],
    ids=["espcn-qops", "espcn-xnnpack", "unet-qops-arm", "unet-qops", "unet-xnnpack"],
)
@pytest.mark.long(but=["espcn-qops"])
@torch.no_grad()
def test_network(name, quantizer, route, layout, dynamic, target, ops):
    def images(batches):
        return [batch.contiguous(memory_format=layout) for batch in batches]

    model, calibration = models.build(name, True), images(models.calibration(name, size=SIZE))
    quantized = QUANTIZERS[quantizer](models.build(name, True), calibration)
    shapes = (FREE_SIZES,) if dynamic else None
    program = torch.export.export(quantized, (calibration[0],), dynamic_shapes=shapes)
    pte, report = lower(program, route, target=target)
    assert pte.ops == ops, report
    assert all(entry.replaces for entry in report.fused)
    assert ("XnnpackBackend" in pte.backends) == (route == "before xnnpack" and target == "arm64")
    assert target == "arm64" or pte.backends == {"QopsBackend": 1}
    assert not [kernel for kernel in pte.kernels if "shuffle" in kernel or "upsample" in kernel]

    for size in [SIZE, (64, 18)] if dynamic else [SIZE]:
        held_out = images(models.inputs(name, size=size))
        truth, unfused = (torch.cat([run(x) for x in held_out]) for run in (model, quantized))
        lowered = torch.cat([pte(x)[0] for x in held_out])
        assert sqnr(lowered, truth) >= sqnr(unfused, truth) - 1.5
        if models.SPECS[name].gives_image:
            picture = truth.clamp(0, 1)
            assert espcn.psnr(lowered, picture) >= espcn.psnr(unfused, picture) - 0.1


@pytest.mark.long
def test_the_example(tmp_path, monkeypatch, capsys):
    folder, path = Path(espcn.__file__).parent, tmp_path / "espcn.pte"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("sys.argv", ["example", str(path), "--target", "arm64"])
    runpy.run_path(str(folder / "export_executorch.py"), run_name="__main__")
    pte = Pte(path.read_bytes())
    assert pte.ops == {"conv2d": 1}
    assert "XnnpackBackend" in pte.backends
    printed = capsys.readouterr().out
    assert "conv2d + pixel_shuffle" in printed
    unfused, lowered = map(float, re.findall(r"([\d.]+) dB", printed))
    assert lowered >= unfused - 0.1
    assert lowered > 28


@pytest.mark.parametrize("target", ["x86_64", "arm64"])
@pytest.mark.long
@torch.no_grad()
def test_a_repaired_upscaler(target):
    torch.manual_seed(0)
    model, x = Upscaler().eval(), photos(1)
    program = torch.export.export(qops.quantize(model, photos().split(1)), (x,))
    pte, report = lower(program, "before xnnpack", target=target)
    assert pte.ops["conv2d"] == 4, report  # Its last layer reads two bytes.
    assert psnr(model(x), pte(x)[0]) > 48
