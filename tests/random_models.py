"""Seeded float models, of the layers and glue that people write."""

import os
import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.quantizer.graphs import Net, norm

ACTIVATIONS = (
    *(nn.Identity, nn.ReLU, lambda: nn.ReLU(True), nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.GELU),
    *(nn.SiLU, nn.Hardswish, nn.Sigmoid, nn.Tanh, nn.ELU, nn.Mish, lambda: nn.Softmax(1)),
)


def seeds(count):
    """QOPS_RANDOM_MODELS=FIRST:STOP asks for others."""
    return range(*map(int, os.environ.get("QOPS_RANDOM_MODELS", f"0:{count}").split(":")))


def _conv(pick, channels, outputs=None):
    size, groups = pick([1, 3, 3, 5]), pick([1, 1, 2, channels])
    options = {"padding": size // 2, "groups": groups, "bias": pick([True, False])}
    return nn.Conv2d(channels, outputs or channels, size, **options)


def _faint_norm(channels):
    """One channel is all bias, as in many trained MobileNets."""
    layer = norm(channels)
    layer.weight.data[0] = 1e-6
    return layer


def _attend(m, x, attention=F.scaled_dot_product_attention):
    tokens = x.flatten(2).mT
    heads = m.a(F.layer_norm(tokens, x.shape[1:2])).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    mixed = attention(*heads.unbind()).transpose(1, 2).flatten(2)
    return (tokens + m.b(mixed)).mT.unflatten(2, x.shape[2:])


def _attend_by_hand(m, x):
    return _attend(m, x, lambda q, k, v: ((q * 0.5) @ k.mT).softmax(-1) @ v)


def _block(pick, c):
    """A module that keeps the number of channels."""

    def act():
        return pick(ACTIVATIONS)()

    def two(function):
        return Net(function, a=_conv(pick, c), b=_conv(pick, c), act=act())

    def upsample():
        return nn.Upsample(scale_factor=2, mode=pick(["nearest", "bilinear"]))

    blocks = [
        lambda: [_conv(pick, c), act()],
        lambda: [_conv(pick, c), pick([norm, _faint_norm])(c), act()],
        lambda: [_conv(pick, c), nn.GroupNorm(2, c), act()],
        lambda: [nn.InstanceNorm2d(c, affine=True), act()],
        lambda: [nn.ReflectionPad2d(1), nn.Conv2d(c, c, 3), act()],
        lambda: [nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(c, c, 3, 2, 1), act()],
        lambda: [nn.ConvTranspose2d(c, c, 2, pick([1, 2]), groups=pick([1, 2, c])), act()],
        lambda: [_conv(pick, c, 4 * c), nn.PixelShuffle(2), act()],
        lambda: [pick([nn.MaxPool2d, nn.AvgPool2d])(3, 2, 1), upsample()],
        lambda: [two(lambda m, x: m.act(m.a(m.b(x)) + x))],
        lambda: [two(lambda m, x: m.act(m.a(x)) * 0.2 + m.b(x))],
        lambda: [two(lambda m, x: m.a(x) * m.b(x.mean((2, 3), keepdim=True)).sigmoid())],
        lambda: [two(lambda m, x: x * m.act(m.b(F.adaptive_avg_pool2d(m.a(x), 1))))],
        lambda: [Net(lambda m, x: x * m.a(x).sigmoid(), a=nn.Conv2d(c, 1, 3, padding=1))],
        lambda: [two(lambda m, x: m.act(y := m.a(x)) - m.b(y))],
        lambda: [two(lambda m, x: torch.cat([m.act(m.a(x)), m.b(x)], 1)), nn.Conv2d(2 * c, c, 1)],
        lambda: [two(lambda m, x: torch.cat(m.a(x).chunk(2, 1)[::-1], 1))],
        lambda: [two(lambda m, x: m.a(x).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2))],
        lambda: [
            Net(
                lambda m, x: m.act(m.a(x.flatten(2))).unflatten(2, x.shape[2:]),
                a=nn.Conv1d(c, c, 3, padding=1),
                act=act(),
            )
        ],
        lambda: [nn.ConvTranspose2d(c, c, pick([3, 4]), 2, 1), nn.InstanceNorm2d(c), act()],
        lambda: [_conv(pick, c), nn.Upsample(scale_factor=1.5, mode="bicubic")],
        lambda: [Net(lambda m, x: m.a(x[:, None]).flatten(1, 2), a=nn.Conv3d(1, 1, 3, padding=1))],
        lambda: [two(lambda m, x: m.b((m.a(x).sigmoid() - 0.5) * x))],
        lambda: [Net(pick([_attend, _attend_by_hand]), a=nn.Linear(c, 3 * c), b=nn.Linear(c, c))],
        lambda: [
            Net(
                lambda m, x: x + m.a(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
                a=nn.Sequential(nn.LayerNorm(c), nn.Linear(c, 2 * c), act(), nn.Linear(2 * c, c)),
            )
        ],
    ]
    return nn.Sequential(*pick(blocks)())


def random_model(seed):
    """A model and an image for it, in either memory format."""
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    c = pick([4, 8])
    heads = [
        nn.Identity(),
        nn.Conv2d(c, pick([1, 3]), 3, padding=1),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(c, 5)),
        Net(lambda m, x: (m.a(x), F.avg_pool2d(x, 2)), a=nn.Conv2d(c, 2, 1)),
        Net(
            lambda m, x: torch.cat([m.a(x).sigmoid() * 640, x.sigmoid()], 1),
            a=nn.Conv2d(c, 4, 3, 1, 1),
        ),
    ]
    body = [_block(pick, c) for _ in range(pick([1, 2, 3]))]
    model = nn.Sequential(nn.Conv2d(3, c, 3, padding=1), *body, pick(heads))
    x = torch.rand(pick([1, 2]), 3, pick([8, 11]), 12)
    return model.eval(), x.to(memory_format=pick([torch.contiguous_format, torch.channels_last]))
