"""The kernels and tiles that only large layers get, or only the tuner, on small ones."""

import pytest
import torch

from qops import QParams
from qops.triton import devices, tiles
from qops.triton.tiles import Extent
from tests.ops import test_conv as conv
from tests.ops import test_gemm as gemm
from tests.ops import test_upsample as upsample
from tests.ops.cases import DENSE, FORMATS, WEIGHTS, grid, sweep

NHWC, PADDED = "channels_last", {"padding": 1}


@pytest.mark.usefixtures("in_pairs")
@sweep(
    channels=[(64, 64), (32, 12), (24, 40), (18, 3), (40, 72), (128, 32), (48, 16)],
    padding=[1, 0, (2, 0, 1, 3)],
    size=[(7, 67), (4, 3), (5, 130)],
    layout=[NHWC, "contiguous", "cropped_channels_last"],
    weight=WEIGHTS,
    quantization=["rescaled", "to_int8", "highest_zero", "float", "tensors", "narrow"],
    epilogue=["none", "add_relu", "prelu", "relu6", "gain_add_float", "add_broadcast_prelu"],
    form=[*FORMATS, torch.channels_last],
)
def test_pairs(triton_device, launched, case):
    case = dict(case)
    layer = *case.pop("channels"), (3, 3), {"padding": case.pop("padding")}
    conv.check(triton_device, layer, batch=2, **case)
    assert launched[-1].in_pairs


@pytest.mark.usefixtures("in_pairs")
@grid(shuffle=[(2, 3), (2, 32), (3, 3)], form=FORMATS[1:])
def test_pairs_through_a_shuffle(triton_device, launched, case):
    r, channels = case["shuffle"]
    layer = 32, channels * r * r, (3, 3), PADDED | {"shuffle": r}
    conv.check(triton_device, layer, (4, 9), 2, epilogue="add_broadcast_prelu", form=case["form"])
    assert launched[-1].in_pairs


@grid(weight=["per_channel_zeros", "uint8_per_channel"], op=["conv", "gemm"])
def test_a_long_sum_for_few_results_is_split(triton_device, launched, case):
    options = {"weight": case["weight"], "epilogue": "add_relu"}
    if case["op"] == "conv":
        conv.check(triton_device, (260, 40, (3, 3), PADDED), (3, 4), **options)
    else:
        gemm.check(triton_device, ((2, 5, 2196), (2, 40, 2196)), **options)
    assert [tile.splits > 1 for tile in launched] == [True, True]


def test_a_window_too_large_for_a_mask_of_bits(triton_device):
    conv.check(triton_device, (4, 16, (2, 17), {"padding": (1, 9)}), (3, 20))


@pytest.mark.usefixtures("largest_tiles")
@sweep(
    stride=[1, 2, (1, 2)],
    channels=[4, 24, 64],
    weight=["per_channel_zeros", "per_tensor", "uint8_per_channel"],
    quantization=["rescaled", "to_int8", "float"],
)
def test_depthwise(triton_device, case):
    case = dict(case)
    channels = case.pop("channels")
    options = PADDED | {"groups": channels, "stride": case.pop("stride")}
    conv.check(triton_device, (channels, channels, (3, 3), options), (19, 13), 2, **case)


@pytest.mark.usefixtures("largest_tiles")
@sweep(
    target=[(2.0, 2.0), (4.0, 4.0), (8.0, 8.0)],
    shape=[(2, 3, 17, 16), (1, 2, 1, 2), (1, 1, 16, 12), (3, 5, 3, 72), (1, 2, 2, 6)],
    layout=["contiguous", "cropped", "transposed", "strided"],
    quantization=["rescaled", "to_int8", "narrow", "float", "tensors"],
    epilogue=["none", "add_broadcast_prelu"],
)
def test_enlarging(triton_device, case):
    upsample.check(triton_device, mode="bilinear", form=torch.contiguous_format, **case)


@pytest.mark.usefixtures("largest_tiles")
@pytest.mark.parametrize("choice", range(12))
def test_each_choice_of_the_tuner(triton_device, monkeypatch, choice):
    offered = tiles.with_pairs

    def only_one(*arguments):
        # The tiles in pairs come last here, so they come first among these.
        choices = offered(*arguments)[::-1]
        return [choices[choice % len(choices)]]

    monkeypatch.setattr(tiles, "with_pairs", only_one)
    layer, zero_point = (64, 128, (3, 3), PADDED), (QParams(0.02, -7), QParams(0.03, -128))
    conv.check(triton_device, layer, (3, 50), 1, NHWC, DENSE[1], zero_point, epilogue="add_relu")


@pytest.mark.parametrize("gpu", devices.TYPICAL.values(), ids=str)
def test_every_choice_fits_shared_memory(gpu):
    choices = tiles.tensor_core(gpu, Extent(1, 4096, 4096, 4096), 4096, "words", "words")
    assert len(choices) >= 5
    assert all(t.stages * (t.rows + t.columns) * t.depth <= gpu.shared_bytes for t in choices)


@pytest.mark.parametrize(("size", "in_pairs"), [((270, 480), True), ((14, 14), False)])
def test_only_a_large_layer_runs_in_pairs_and_the_tuner_has_both(size, in_pairs):
    height, width = size
    extent = Extent(1, height * width, 64, 576)
    plain = tiles.tensor_core(devices.H100, extent, 64, "words", "words")
    first, *others = tiles.with_pairs(devices.H100, plain, width // 2, height, 64, 64)
    assert first.in_pairs == in_pairs
    assert any(tile.in_pairs != in_pairs for tile in others)
