"""Whole networks for tests and benchmarks, and real photos to feed them.

`build(name)` is the usual architecture. `build(name, small=True)` keeps its kinds of layers but
is narrow and shallow enough for the Triton interpreter. The libraries are imported on use, since
a machine may lack some. The photos ship with scikit-image, which credits their authors.
"""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import skimage.data
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

from examples import espcn

CALIBRATION_PHOTOS = ("astronaut", "coffee", "rocket", "immunohistochemistry")
HELD_OUT_PHOTOS = ("chelsea", "stereo_motorcycle")

_IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def photo(name, size):
    """[1, 3, height, width], contiguous, in 0..1."""
    pixels = getattr(skimage.data, name)()
    pixels = pixels[0] if isinstance(pixels, tuple) else pixels
    image = torch.tensor(pixels).permute(2, 0, 1)[None].contiguous() / 255
    return F.interpolate(image, size, mode="bilinear", antialias=True)


def flatten(outputs):
    """Every value that a model returned, as one vector."""
    return torch.cat([tensor.flatten() for tensor in pytree.tree_leaves(outputs)])


def _conv(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class EDSR(nn.Module):
    """Residual blocks at low resolution, then two ×2 shuffles (after Lim et al., 2017)."""

    def __init__(self, width, depth):
        super().__init__()
        self.head = _conv(3, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(_conv(width, width), nn.ReLU(inplace=True), _conv(width, width))
            for _ in range(depth)
        )
        self.body_end = _conv(width, width)
        doublings = [(_conv(width, 4 * width), nn.PixelShuffle(2)) for _ in range(2)]
        self.upscale = nn.Sequential(*doublings[0], *doublings[1])
        self.tail = _conv(width, 3)

    def forward(self, image):
        x = features = self.head(image)
        for block in self.blocks:
            x = x + block(x)
        return self.tail(self.upscale(self.body_end(x) + features))


def _double_conv(inputs, outputs):
    def layer(channels):
        return _conv(channels, outputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)

    return nn.Sequential(*layer(inputs), *layer(outputs))


class UNet(nn.Module):
    """Max pools down, and bilinear upsamples joined to the skips (after Ronneberger et al.)."""

    def __init__(self, widths, classes):
        super().__init__()
        self.down = nn.ModuleList(_double_conv(a, b) for a, b in pairwise((3, *widths)))
        self.up = nn.ModuleList(_double_conv(a + b, b) for a, b in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for stage, skip in zip(self.up, reversed(skips), strict=True):
            x = stage(torch.cat([skip, F.interpolate(x, skip.shape[2:], mode="bilinear")], 1))
        return self.head(x)


class _SmallMobileNet(nn.Module):
    def __init__(self):
        from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig
        from torchvision.ops import Conv2dNormActivation

        def block(inputs, kernel, hidden, outputs, excite, activation, stride, dilation):
            shape = inputs, kernel, hidden, outputs, excite, activation, stride, dilation
            return InvertedResidual(InvertedResidualConfig(*shape, 1.0), nn.BatchNorm2d)

        super().__init__()
        stem = Conv2dNormActivation(3, 8, stride=2, activation_layer=nn.Hardswish)
        self.low = nn.Sequential(stem, block(8, 3, 8, 8, False, "RE", 1, 1))
        self.high = nn.Sequential(
            block(8, 3, 16, 16, False, "RE", 2, 1), block(16, 5, 24, 16, True, "HS", 1, 2)
        )

    def forward(self, x):
        low = self.low(x)
        return {"low": low, "high": self.high(low)}


def _small_resnet(block_name):
    from timm.models import resnet

    block = getattr(resnet, block_name)
    return resnet.ResNet(block, (1, 1, 1, 1), num_classes=10, channels=(8, 8, 16, 16))


_ON_THE_HUB = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
}


def _from_timm(name):
    import timm

    return timm.create_model(_ON_THE_HUB[name], pretrained=not lacks_its_weights(name))


def lacks_its_weights(name):
    """Whether a model from the hub gets random ones, since downloads are off and it has no copy."""
    if name not in _ON_THE_HUB or os.environ.get("HF_HUB_OFFLINE") != "1":
        return False
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(f"timm/{_ON_THE_HUB[name]}", "model.safetensors")
    return not isinstance(path, str)


def _lraspp(small):
    from torchvision.models import segmentation

    if small:
        return segmentation.LRASPP(_SmallMobileNet(), 8, 16, num_classes=5, inter_channels=16)
    return segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)


def _fpn(small):
    from torchvision.models.detection import backbone_utils

    if small:
        layers = {"layer1": "0", "layer2": "1", "layer3": "2"}
        return backbone_utils.BackboneWithFPN(_small_resnet("BasicBlock"), layers, [8, 8, 16], 16)
    return backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
    )


class _Compact(nn.Module):
    """The layers of Real-ESRGAN's compact net (Wang et al., 2021), where spandrel is missing."""

    def __init__(self, num_feat=64, num_conv=16, upscale=4):
        super().__init__()
        widths, self.factor = [3, *[num_feat] * (num_conv + 1)], upscale
        layers = [layer for a, b in pairwise(widths) for layer in (_conv(a, b), nn.PReLU(b))]
        self.body = nn.Sequential(*layers, _conv(num_feat, 3 * upscale**2))

    def forward(self, image):
        detail = F.pixel_shuffle(self.body(image), self.factor)
        return detail + F.interpolate(image, scale_factor=self.factor)


def _compact(small, upscale=4):
    if importlib.util.find_spec("spandrel"):
        from spandrel.architectures.Compact import Compact
    else:
        Compact = _Compact
    return Compact(num_feat=8, num_conv=1, upscale=2) if small else Compact(upscale=upscale)


@dataclass(frozen=True)
class Spec:
    create: Callable[[bool], nn.Module]
    size: tuple[int, int]
    small_size: tuple[int, int]
    # Super-resolution nets take and give 0..1. The rest take ImageNet's normalisation.
    gives_image: bool = False
    trained: bool = False
    # The last layers of residual branches, which training leaves small.
    branch_ends: tuple[str, ...] = ()


SPECS = {
    "resnet18": Spec(
        lambda small: _small_resnet("BasicBlock") if small else _from_timm("resnet18"),
        *((224, 224), (32, 32)),
        trained=True,
        branch_ends=(".conv2",),
    ),
    "resnet50": Spec(
        lambda small: _small_resnet("Bottleneck") if small else _from_timm("resnet50"),
        *((224, 224), (32, 32)),
        trained=True,
        branch_ends=(".conv3",),
    ),
    "mobilenetv3": Spec(
        lambda small: _SmallMobileNet() if small else _from_timm("mobilenetv3"),
        *((224, 224), (16, 24)),
        trained=True,
        branch_ends=(".conv_pwl",),
    ),
    "lraspp": Spec(_lraspp, (512, 512), (16, 24), branch_ends=(".block.2.0", ".block.3.0")),
    "fpn": Spec(_fpn, (256, 320), (32, 48), branch_ends=(".conv2",)),
    "edsr": Spec(
        lambda small: EDSR(8, 1) if small else EDSR(32, 4),
        *((135, 240), (6, 8)),
        gives_image=True,
        branch_ends=(*(f"blocks.{i}.2" for i in range(4)), "tail"),
    ),
    "compact": Spec(_compact, (135, 240), (8, 12), gives_image=True, branch_ends=("body.34",)),
    "compact_x2": Spec(
        lambda small: _compact(small, 2),
        *((135, 240), (8, 12)),
        gives_image=True,
        branch_ends=("body.34",),
    ),
    "unet": Spec(
        lambda small: UNet((8, 16), 3) if small else UNet((16, 32, 64, 128), 8),
        *((256, 256), (8, 12)),
    ),
    "espcn": Spec(lambda small: espcn.load(), (270, 480), (8, 12), gives_image=True, trained=True),
}
NAMES = tuple(name for name in SPECS if name != "compact_x2")


def inputs(name, small=False, photos=HELD_OUT_PHOTOS, size=None):
    """One batch of one image for each photo, as the model expects it."""
    spec = SPECS[name]
    images = [photo(p, size or (spec.small_size if small else spec.size)) for p in photos]
    return images if spec.gives_image else [(i - _IMAGENET_MEAN) / _IMAGENET_STD for i in images]


def calibration(name, small=False, size=None):
    return inputs(name, small, CALIBRATION_PHOTOS, size)


def crops():
    """Pieces of 64×64 of the calibration photos, in 0..1."""
    photos = calibration("espcn", size=(128, 192))
    return [
        each.contiguous() for p in photos for row in p.split(64, 2) for each in row.split(64, 3)
    ]


@torch.no_grad()
def condition(model, images, branch_ends):
    """Draws weights that keep every layer's output near unit size on `images`.

    Default initialisation lets the signal fade until a net returns its biases, and then no fault
    in an early layer can show.
    """

    def rescale(layer, arguments, output):
        gain = (0.3 if names[layer].endswith(branch_ends) else 1.0) / output.square().mean().sqrt()
        layer.weight.mul_(gain)
        if layer.bias is None:
            return output * gain
        layer.bias.normal_(0, 0.1)
        return output * gain + layer.bias.view(-1, *[1] * (output.dim() - 2))

    names, hooks = {layer: name for name, layer in model.named_modules()}, []
    for layer in names:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.normal_()
            if layer.bias is not None:
                layer.bias.zero_()
            hooks.append(layer.register_forward_hook(rescale))
        elif isinstance(layer, nn.BatchNorm2d):
            for gains in (layer.weight, layer.running_var):
                gains.uniform_(0.8, 1.2)
            for offsets in (layer.bias, layer.running_mean):
                offsets.normal_(0, 0.1)
        elif isinstance(layer, nn.PReLU):
            layer.weight.uniform_(0.05, 0.4)
    model(images)
    for hook in hooks:
        hook.remove()


def build(name, small=False):
    """The float model on the CPU in eval mode, with the same weights every time."""
    spec = SPECS[name]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = spec.create(small).eval()
        if not spec.trained or (small and name != "espcn") or lacks_its_weights(name):
            size = spec.small_size if small else [side // 2 for side in spec.size]
            condition(model, torch.cat(calibration(name, size=size)), spec.branch_ends)
    return model
