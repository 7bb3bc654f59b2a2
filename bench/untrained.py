"""Common architectures whose trained weights cannot be had here, with random ones."""

import torch
import torch.nn.functional as F
from torch import nn

from bench import trained
from tests import models


def _unit(inputs, outputs, size=3, stride=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    """The classic one, with transposed convolutions."""

    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()

        def twice(inputs, width):
            return nn.Sequential(_unit(inputs, width), _unit(width, width))

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.join = nn.ModuleList(twice(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 8, 1)

    def forward(self, x):
        skips = []
        for down in self.down[:-1]:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, join in zip(self.up, self.join, strict=True):
            x = join(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def style_transfer():
    """Johnson and others' net, with reflection padding and instance norms."""

    def conv(inputs, outputs, size=3, stride=1):
        return nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size, stride)

    def unit(inputs, outputs, *window):
        return *conv(inputs, outputs, *window), nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()

    return nn.Sequential(
        *(*unit(3, 32, 9), *unit(32, 64, 3, 2), *unit(64, 128, 3, 2)),
        *(Residual(*unit(128, 128), *unit(128, 128)[:-1]) for _ in range(5)),
        *(nn.Upsample(scale_factor=2), *unit(128, 64), nn.Upsample(scale_factor=2), *unit(64, 32)),
        *conv(32, 3, 9),
    )


def _silu(*arguments):
    return _unit(*arguments, activation=nn.SiLU)


class SplitBlock(nn.Module):
    def __init__(self, inputs, outputs, depth=1):
        super().__init__()
        half = outputs // 2
        self.split, self.join = _silu(inputs, outputs, 1), _silu((2 + depth) * half, outputs, 1)
        self.steps = nn.ModuleList(
            Residual(_silu(half, half), _silu(half, half)) for _ in range(depth)
        )

    def forward(self, x):
        parts = list(self.split(x).chunk(2, 1))
        for step in self.steps:
            parts.append(step(parts[-1]))
        return self.join(torch.cat(parts, 1))


class Detector(nn.Module):
    """Like the smallest YOLO models: split blocks, a pooling pyramid and three heads."""

    def __init__(self):
        super().__init__()

        def stage(width, depth):
            return nn.Sequential(_silu(width // 2, width, 3, 2), SplitBlock(width, width, depth))

        self.stem = nn.Sequential(_silu(3, 16, 3, 2), stage(32, 1))
        self.stages = nn.ModuleList([stage(64, 2), stage(128, 2), stage(256, 1)])
        self.narrow, self.widen = _silu(256, 128, 1), _silu(512, 256, 1)
        self.neck = nn.ModuleList([SplitBlock(384, 128), SplitBlock(192, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(_silu(w, 64), _silu(64, 64), nn.Conv2d(64, 84, 1)) for w in (256, 128, 64)
        )

    def forward(self, x):
        x = self.stem(x)
        maps = [x := stage(x) for stage in self.stages]
        pyramid = [self.narrow(maps.pop())]
        for _ in range(3):
            pyramid.append(F.max_pool2d(pyramid[-1], 5, 1, 2))
        levels = [self.widen(torch.cat(pyramid, 1))]
        for block in self.neck:
            larger = F.interpolate(levels[-1], scale_factor=2)
            levels.append(block(torch.cat([larger, maps.pop()], 1)))
        found = [head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)]
        return torch.cat(found, 2)


def esrgan():
    from spandrel.architectures.ESRGAN import ESRGAN

    return ESRGAN(num_blocks=6)


def trial(build, side, branch_ends, folder):
    """Real photos, and weights drawn so that the signal neither fades nor explodes."""
    model, images = build().eval(), trained.crops(folder, 12, side)
    models.condition(model, torch.cat(images[:2]), branch_ends)
    return trained.Trial(model, images[:8], images[8:])
