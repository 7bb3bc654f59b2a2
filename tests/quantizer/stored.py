"""The models behind the stored fixtures. They must not change, as the fixtures cannot."""

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True))
        self.body, self.head = nn.Conv2d(4, 4, 3, padding=1), nn.Linear(4, 2)

    def forward(self, x):
        y = self.stem(x)
        y = F.interpolate(self.body(y) + y, scale_factor=2)
        return {"map": y, "classes": self.head(y.mean((2, 3)))}


class Boxes(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.scores = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 2, 1)

    def forward(self, x):
        return torch.cat([self.boxes(x).sigmoid() * 640, self.scores(x).sigmoid()], 1)


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        with torch.no_grad():
            y = self.backbone(x).relu()
        return self.head(y)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 12, 8, stride=8)

    def forward(self, x):
        if rest := x.shape[2] % 8:
            x = F.pad(x, (0, 0, 0, 8 - rest), mode="replicate")
        return F.pixel_shuffle(self.down(x).relu(), 2)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.lstm(x.flatten(1, 2))[0])


class Picky(nn.Module):
    """Only its layers trace."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
        self.dark, self.light = nn.Conv2d(4, 2, 1), nn.Conv2d(4, 2, 1)
        self.gain = nn.Parameter(torch.rand(()) + 1)

    def forward(self, x):
        y = self.body(x)
        return self.gain * (self.light(y) if x.mean() > 0.3 else self.dark(y))


# Each with the options that it is quantized with.
FIRST_RELEASE = {
    "residual": (Residual, {}),
    "boxes": (Boxes, {}),
    "frozen": (Frozen, {}),
    "grouped": (
        lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.ConvTranspose2d(4, 6, 2, groups=2)),
        {},
    ),
    "depthwise": (lambda: nn.ConvTranspose2d(3, 3, 2, groups=3), {}),
    "parallel": (lambda: nn.DataParallel(Residual()), {"skip": ["module.head"]}),
    "dynamic": (Reader, {"dynamic": True}),
}


class Mobile(nn.Module):
    """Has every kind of value with gains, and channels that differ a hundredfold."""

    def __init__(self):
        super().__init__()

        def layer(inputs, outputs, size, groups=1, gains=(1, 1)):
            norm = nn.BatchNorm2d(outputs)
            norm.weight.data = torch.logspace(*torch.tensor(gains).log10().tolist(), outputs)
            conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)
            return nn.Sequential(conv, norm)

        self.stem, self.depthwise = layer(3, 8, 3, 1, (30, 0.3)), layer(8, 8, 3, 8, (0.1, 10))
        self.squeeze, self.project = nn.Conv2d(8, 8, 1), layer(8, 6, 1, 1, (30, 0.3))
        self.branch, self.back = layer(6, 6, 3, 6, (0.1, 10)), layer(6, 6, 1, 1, (10, 0.1))
        self.mix = layer(6, 6, 1, 6, (0.1, 10))
        self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 5)

    def forward(self, x, features=False):
        y = self.depthwise(F.silu(self.stem(x))).relu()
        y = self.project(y * self.squeeze(y.mean((2, 3), keepdim=True)).sigmoid())
        if x.shape[2] % 2:
            y = F.pad(y, (0, 0, 0, 1), mode="replicate")
        y = y + self.back(F.hardswish(self.branch(y)))
        result = self.head(self.norm(self.mix(y).permute(0, 2, 3, 1)))
        return (result, y) if features else result


class Words(nn.Module):
    """Its head shares the large embedding."""

    def __init__(self):
        super().__init__()
        self.words, self.kinds = nn.Embedding(1024, 64), nn.Embedding(2, 64)
        self.mix, self.gain = nn.Linear(64, 64), nn.Parameter(torch.rand(64))
        self.drop, self.head = nn.Dropout(), nn.Linear(64, 1024, bias=False)
        self.head.weight = self.words.weight

    def forward(self, words):
        if words.shape[1] < 4:
            words = torch.cat([words, words], 1)
        x = self.words(words) + self.kinds(words % 2)
        return self.head(self.drop(self.mix(x)) * self.gain)


class Mixed(nn.Module):
    """Has the ops that the first release left in float, or rounded for no kernel."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8))
        self.up, self.video = nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.Conv3d(2, 2, 3, padding=1)
        self.line, self.stretch = nn.Conv1d(8, 8, 3, 4), nn.ConvTranspose1d(8, 8, 2, 2)
        self.norm, self.qkv, self.head = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 4)

    def forward(self, x):
        y = self.stem(x).relu()
        y = F.mish(self.up(y)) - F.interpolate(y, scale_factor=2, mode="bicubic")
        y = self.video(torch.stack(y.chunk(2, 1), 1)).flatten(1, 2)
        y = self.stretch(F.max_pool1d(self.line(y.flatten(2)), 2)).mT
        q, k, v = self.qkv(self.norm(y)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT * 0.5).softmax(-1) @ F.scaled_dot_product_attention(q, k, v)
        return self.head(y + mixed.transpose(1, 2).flatten(2))


class Merged(nn.Module):
    """Works its layer's weights out on each call. The first release traced only that layer."""

    def __init__(self):
        super().__init__()
        self.wide, self.thin, self.both = (nn.Conv2d(3, 4, size) for size in (3, 1, 3))

    def forward(self, x):
        self.both.weight.data = self.wide.weight.data + F.pad(self.thin.weight.data, [1] * 4)
        self.both.bias.data = self.wide.bias.data + self.thin.bias.data
        return self.both(x).relu()


# Each version of the formats has these, each with the options that it is quantized with.
EVERY_VERSION = {
    "mobile": (Mobile, {}),
    "mixed": (Mixed, {}),
    "merged": (Merged, {}),
    "words": (Words, {"dynamic": True}),
}


def _uneven(norm):
    """Gives a batch norm factors of both signs, and one of zero."""
    norm.weight.data = torch.linspace(-2, 1.5, len(norm.weight)).index_fill(0, torch.tensor(1), 0)
    for value in (norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(value, 0.5, 2)
    return norm


class Pyramid(nn.Module):
    """One layer before two norms, and a norm that is written as a multiply and an add."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 6, 3, bias=False), nn.Conv2d(6, 4, 1, bias=False)
        self.near, self.far = _uneven(nn.BatchNorm2d(4)), nn.BatchNorm2d(4)
        self.register_buffer("variance", torch.rand(6) + 0.5)
        self.register_buffer("shift", torch.randn(6))

    def forward(self, x):
        y = self.stem(x) * self.variance.rsqrt().view(1, -1, 1, 1) + self.shift.view(1, -1, 1, 1)
        y = y.relu()
        return self.near(self.head(y)), self.far(self.head(F.max_pool2d(y, 2)))


class Gated(nn.Module):
    """An upscaler with a gate, a cat, a filter that it makes itself and a skip path."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 8, 3, padding=1))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), _uneven(nn.BatchNorm2d(8)))
        self.last, self.mean = nn.Conv2d(16, 12, 1), torch.full((1, 3, 1, 1), 0.4)

    def forward(self, x):
        y = F.leaky_relu(self.first(x - self.mean), 0.1)
        gate = self.body(y)
        z = (gate + y) * (gate.sigmoid() - 0.5)
        z = F.conv2d(z, torch.tensor([[0.25, 0.5, 0.25]]).expand(8, 1, 1, 3), None, 1, (0, 1), 1, 8)
        return F.pixel_shuffle(self.last(torch.cat([y, z], 1)), 2) + F.interpolate(x, None, 2)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
        self.cross = nn.MultiheadAttention(8, 2, batch_first=True)
        self.matrix, self.offset = nn.Parameter(torch.randn(8, 4)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        y = self.block(x.flatten(1, 2))
        y = self.cross(y[:, :2], y, y, need_weights=False)[0]
        return torch.addmm(self.offset, y.flatten(0, 1), self.matrix)


class Noting(nn.Module):
    """The second release traced it whole, and so lost its note."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        self.features = self.body(x).relu()
        return self.head(self.features)


# Each has a state dict, a file and a pickle of version 2.
SECOND_RELEASE = FIRST_RELEASE | {
    "padded": (Padded, {}),
    "picky": (Picky, {}),
    "pyramid": (Pyramid, {}),
    "gated": (Gated, {}),
    "attending": (Attending, {}),
    "noting": (Noting, {}),
    "seven bits": (Mobile, {"weight_bits": 7, "skip": ["depthwise.1", "branch"]}),
    "histogram": (Residual, {"observer": "histogram", "dynamic_shapes": False}),
    "half": (lambda: Residual().half(), {}),
}

THIRD_FORMAT = ["pyramid", "picky", "gated", "padded", "dynamic", "seven bits"]
