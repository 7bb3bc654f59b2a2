"""The model behind the stored training checkpoints. It must not change, as they cannot."""

import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

import qops


class Trainee(nn.Module):
    """Version 1 rounded nothing for its group norm or its mish, and later rules do."""

    def __init__(self, stem="plain"):
        super().__init__()
        norm = nn.BatchNorm2d(4) if stem == "batch norm" else nn.Identity()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), norm, nn.ReLU(True))
        self.body, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4)
        self.mixer, self.head = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 3, 1)

    def forward(self, input):
        y = self.stem(input)
        return self.head(F.mish(self.mixer(self.norm(self.body(y)) + y)))


def prepared(x, stem="plain"):
    return prepare_qat_pt2e(
        torch.export.export(Trainee(stem), (x,)).module(), qops.QopsQuantizer(qat=True)
    )


def train(model, x, steps, optimizer=None):
    optimizer, losses = optimizer or torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append((model(x) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]
