import pytest
import torch
import torch.nn.functional as F

from tests.inductor_patterns.harness import check_close, check_declined, check_exact, codes, dq, q


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    ("shape", "resize"),
    [
        ((2, 3, 4, 5), {"scale_factor": 2}),
        ((1, 1, 3, 4), {"scale_factor": (1.3, 1.5)}),
        ((1, 1, 4, 2), {"scale_factor": (2.05, 3.15)}),
        ((1, 2, 3, 3), {"size": 4}),
        ((1, 2, 9, 7), {"size": (4, 3)}),
    ],
)
def test_nearest(shape, resize, mode):
    def model(x):
        return q(F.interpolate(dq(x), mode=mode, **resize))

    check_exact(model, codes(*shape), fused=["upsample"])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_nearest_reads_the_pixels_of_the_layout_that_eager_saw(memory_format):
    def model(x):
        values = dq(x).contiguous(memory_format=memory_format)
        return q(F.interpolate(values, scale_factor=(2.05, 2)))

    x = codes(1, 4, 4, 70)
    for layout in (x, x.contiguous(memory_format=torch.channels_last)):
        check_exact(model, layout, fused=["upsample"])


@pytest.mark.parametrize(
    "resize",
    [
        {"scale_factor": 1.5},
        {"size": 4},
        {"scale_factor": 1.5, "recompute_scale_factor": True},
        {"size": (5, 7), "align_corners": True},
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.long(but=["*-resize0"])
def test_bilinear(resize, dynamic):
    def model(x):
        return F.interpolate(dq(x), mode="bilinear", **resize)

    check_close(model, codes(2, 2, 3, 3), fused=["upsample"], dynamic=dynamic, inductor=dynamic)


def test_fractional_factor_through_inductor(device):
    upsample = torch.nn.Upsample(scale_factor=(1.3, 1.5))
    x = codes(1, 1, 3, 4, device=device)
    check_exact(lambda x: q(upsample(dq(x))), x, fused=["upsample"], inductor=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.long(but=["*bilinear"])
def test_upsample_and_add_are_one_op(device, mode):
    def model(top, lateral):
        return F.relu(dq(lateral) + F.interpolate(dq(top), size=lateral.shape[-2:], mode=mode))

    inputs = codes(2, 4, 3, 5, device=device), codes(2, 4, 6, 9, device=device)
    check_close(model, *inputs, fused=["upsample"], inductor=True, dynamic=True)


def test_float_input():
    def model(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    check_close(model, torch.randn(1, 3, 4, 5), fused=["upsample"])


@pytest.mark.parametrize(
    "resize", [{"mode": "bicubic", "antialias": True}, {"mode": "bilinear", "antialias": True}]
)
def test_other_filters_are_declined(resize):
    def model(x):
        return q(F.interpolate(dq(x), scale_factor=0.5, **resize))

    check_declined(model, codes(1, 2, 8, 8), op="interpolate", reason="no int8 kernel")
