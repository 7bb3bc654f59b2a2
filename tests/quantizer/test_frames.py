"""An upscaler is one program from its input to its result, whatever lies at its ends."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import inductor_patterns
import qops
from tests.contract import unfused
from tests.quantizer.graphs import conv, kernels_in
from tests.quantizer.pictures import Upscaler, photos, psnr

pytestmark = [pytest.mark.native, pytest.mark.slow]


class Frames(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, frame):
        image = self.net(frame.permute(2, 0, 1)[None].float() / 255)
        return (image[0].permute(1, 2, 0).clamp(0, 1) * 255).round().byte().contiguous()


class Normalized(Upscaler):
    """Takes a mean off its input, and adds that input, enlarged, to its result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.rand(1, 3, 1, 1))

    def forward(self, x):
        y = self.head((x - self.mean.type_as(x)) * 2.0)
        detail = F.pixel_shuffle(self.tail(y + self.body(y).sigmoid()), 2)
        return 0.1 * detail + F.interpolate(x, scale_factor=2.0, mode="bilinear")


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.small, self.tail = conv(3, 8), conv(8, 8), conv(8, 3)

    def forward(self, x):
        y = self.head(x)
        small = self.small(F.adaptive_max_pool2d(y, (x.shape[2] // 8, x.shape[3] // 8)))
        return self.tail(y * F.interpolate(small, x.shape[2:], mode="bilinear"))


def frames(count, height=24, width=24):
    return list(photos(count, height, width).mul(255).byte().permute(0, 2, 3, 1).contiguous())


def largest_float(function, x):
    """The elements of the largest float tensor that an op gives."""
    sizes = [0]

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            given = result if isinstance(result, list | tuple) else [result]
            sizes.extend(t.numel() for t in given if torch.is_tensor(t) and t.is_floating_point())
            return result

    with Watcher():
        function(x)
    return max(sizes)


@pytest.mark.filterwarnings("error::qops.QuantizationWarning")
@pytest.mark.parametrize("precision", ["auto", "int8"])
@torch.no_grad()
def test_frames_never_become_a_float_image(precision):
    model, (x,) = Frames(Normalized()), frames(1, 31, 27)
    quantized = qops.quantize(model, frames(8), precision=precision)
    assert kernels_in(quantized, x) == ["program"]
    assert largest_float(quantized, x) < x.numel()
    assert (result := quantized(x)).is_contiguous()
    assert psnr(unfused(quantized, x), result, 255) > 55
    assert psnr(model(x), result, 255) > 40


@pytest.mark.long
@torch.no_grad()
def test_compiled_frames_fuse_too():
    quantized, (x,) = qops.quantize(Frames(Normalized()), frames(8)), frames(1, 31, 27)
    assert inductor_patterns.explain(quantized, x).int8_share == 1
    assert psnr(unfused(quantized, x), torch.compile(quantized, backend="qops")(x), 255) > 55


@torch.no_grad()
def test_the_normalization_of_an_input_is_in_the_program():
    quantized, x = qops.quantize(Normalized(), photos().split(2)), photos(1, 31, 27)
    with torch.profiler.profile() as profile:
        result = quantized(x)
    assert not {"aten::sub", "aten::upsample_bilinear2d"} & {e.name for e in profile.events()}
    assert psnr(unfused(quantized, x), result) > 55


@torch.no_grad()
def test_an_adaptive_max_pool_leaves_the_sizes_free():
    quantized, x = qops.quantize(Pooled(), photos().split(2)), photos(1, 45, 33)
    assert kernels_in(quantized, x) == ["program"]
    assert psnr(unfused(quantized, x), quantized(x)) > 50
