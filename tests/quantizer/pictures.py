"""A small upscaler that plain int8 spoils, as it does trained ones."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.quantizer.graphs import conv


def photos(count=8, height=24, width=24):
    """Smooth, with some fine grain."""
    coarse = F.interpolate(torch.rand(count, 3, 4, 4), (height, width), mode="bilinear")
    return 0.9 * coarse + 0.1 * torch.rand(count, 3, height, width)


class Upscaler(nn.Module):
    """As in trained ones, the picture rides in the features, here on top of a large offset."""

    def __init__(self, finish=lambda y: y):
        super().__init__()
        self.head, self.body, self.finish = conv(3, 12), conv(12, 12), finish
        self.tail = nn.Conv2d(12, 12, 1)
        for layer in (self.head, self.body):
            layer.weight.data *= 0.05
        self.head.weight.data[:, :, 1, 1] += torch.eye(3).repeat_interleave(4, 0)
        self.tail.weight.data = torch.eye(12)[:, :, None, None]
        self.head.bias.data[:], self.tail.bias.data[:] = 8, -8
        self.body.bias.data = -8 * self.body.weight.data.sum((1, 2, 3))

    def forward(self, x):
        y = self.head(x)
        gate = self.body(F.pad(y[..., 1:-1, 1:-1], [1] * 4, "replicate")).sigmoid() - 0.5
        return self.finish(F.pixel_shuffle(self.tail(y + 0.05 * gate), 2))


def psnr(truth, value, peak=1):
    return -10 * ((truth.float() - value.float()) / peak).square().mean().log10().item()
