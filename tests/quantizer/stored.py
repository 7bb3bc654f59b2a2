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
