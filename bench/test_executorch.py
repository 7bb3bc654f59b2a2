"""Whole networks in the ExecuTorch runtime: qops before XNNPACK, against XNNPACK alone.

Both lower the same program, which XNNPACK's own quantizer made.
"""

import functools

import pytest
import torch
from torch import nn

from bench.harness import LAYOUTS, QOPS, shape_label
from tests import models

exir = pytest.importorskip("executorch.exir")

# Only that the work is the same. A net that lost a layer would score about 0 dB.
MIN_SQNR = 20
# Quantized per tensor, this net grows a difference of one step until little else is left.
MIN_SQNR_OF_MOBILENET = 10
SIZE = (135, 240)


def _layer(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()


def _shuffler(width):
    """A thin restoration net that works at a quarter of the size, between two shuffles."""
    body = *_layer(48, width), *_layer(width, width), nn.Conv2d(width, 48, 3, padding=1)
    return nn.Sequential(nn.PixelUnshuffle(4), *body, nn.PixelShuffle(4))


def _decoder():
    """Doubles the size twice by nearest upsampling, and halves the channels each time."""
    stages = [(nn.Upsample(scale_factor=2), *_layer(width, width // 2)) for width in (32, 16)]
    return nn.Sequential(*_layer(3, 32), *stages[0], *stages[1], nn.Conv2d(8, 3, 3, padding=1))


NETS = {
    "shuffle-heavy, 8 wide": (lambda: _shuffler(8), (540, 960)),
    "shuffle-heavy, 16 wide": (lambda: _shuffler(16), (540, 960)),
    "nearest decoder": (_decoder, (128, 128)),
    "espcn": (lambda: models.build("espcn"), SIZE),
    "edsr": (lambda: models.build("edsr"), SIZE),
    "unet": (lambda: models.build("unet"), (256, 256)),
    "resnet18": (lambda: models.build("resnet18"), (224, 224)),
    "resnet50": (lambda: models.build("resnet50"), (224, 224)),
    "mobilenetv3": (lambda: models.build("mobilenetv3"), (224, 224)),
}
ROWS = [*((name, "nchw") for name in NETS), ("shuffle-heavy, 16 wide", "nhwc"), ("unet", "nhwc")]


@functools.cache
def exported(name, layout):
    from tests.partition.harness import quantize_for_xnnpack

    create, size = NETS[name]
    photos_of = name if name in models.NAMES else "espcn"
    image = models.inputs(photos_of, size=size)[0].contiguous(memory_format=LAYOUTS[layout])
    quantized = quantize_for_xnnpack(create().eval(), models.calibration(photos_of, size=size))
    return torch.export.export(quantized, (image,)), image, quantized(image)


@functools.cache
def serialized(name, layout, with_qops):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    from partition import QopsPartitioner

    partitioners = [*([QopsPartitioner()] if with_qops else []), XnnpackPartitioner()]
    lowered = exir.to_edge_transform_and_lower(exported(name, layout)[0], partitioner=partitioners)
    return lowered.to_executorch().buffer


@pytest.mark.parametrize(("name", "layout"), ROWS)
def test_time(bench, name, layout):
    if bench.on_cuda:
        pytest.skip("the delegate runs on the CPU")
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
    from executorch.runtime import Runtime

    from partition import load_runtime

    load_runtime()
    # XNNPACK holds on to the pool, so its size is set before a program is loaded.
    _unsafe_reset_threadpool(torch.get_num_threads())
    _, image, expected = exported(name, layout)
    contenders = {}
    for contender, own in ((QOPS, True), ("XNNPACK", False)):
        method = Runtime.get().load_program(serialized(name, layout, own)).load_method("forward")
        contenders[contender] = functools.partial(method.execute, [image])
        (result,) = contenders[contender]()
        sqnr = 20 * (expected.norm() / (result - expected).norm()).log10()
        least = MIN_SQNR_OF_MOBILENET if name == "mobilenetv3" else MIN_SQNR
        assert sqnr > least, f"{contender} reaches only {sqnr:.1f} dB"
    bench.time("ExecuTorch", f"{name}, {shape_label(image)}, {layout}", contenders, budget=0.2)
