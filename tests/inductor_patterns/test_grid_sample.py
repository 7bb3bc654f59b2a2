import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_patterns
import qops
from tests.contract import unfused
from tests.inductor_patterns.harness import check_close, check_declined, check_exact, codes, dq, q
from tests.quantizer.graphs import sqnr

pytestmark = pytest.mark.oldest


def positions(device="cpu"):
    return torch.randn(2, 5, 6, 2, device=device)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_nearest(padding):
    def model(x, grid):
        return q(F.grid_sample(dq(x), grid, "nearest", padding, align_corners=True))

    check_exact(model, codes(2, 3, 9, 8), positions(), fused=["grid_sample"])


def test_bilinear_with_an_epilogue_through_inductor(device):
    def model(x, grid, other):
        return (F.grid_sample(dq(x), grid, align_corners=False) + dq(other)).relu()

    given = codes(2, 3, 9, 8, device=device), positions(device), codes(2, 3, 5, 6, device=device)
    check_close(model, *given, fused=["grid_sample"], inductor=True, dynamic=True)


@pytest.mark.parametrize(
    ("shape", "grid", "mode", "reason"),
    [
        ((2, 3, 4, 4), (2, 3, 3, 2), "bicubic", "bicubic"),
        ((2, 3, 4, 4, 4), (2, 3, 3, 3, 3), "bilinear", "[N, C, H, W]"),
    ],
)
def test_declined(shape, grid, mode, reason):
    def model(x, grid):
        return q(F.grid_sample(dq(x), grid, mode, align_corners=False))

    check_declined(model, codes(*shape), torch.randn(grid), op="grid_sampler", reason=reason)


class Warper(nn.Module):
    """Doubles an image by sampling its features at offsets that it predicts."""

    def __init__(self):
        super().__init__()
        self.head, self.tail = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 8, 3, padding=1)
        self.offsets = nn.Conv2d(16, 8, 1)

    def forward(self, x):
        features = self.head(x).relu()
        height, width = x.shape[2:]
        across = (torch.arange(width) + 0.5).expand(height, -1)
        down = (torch.arange(height) + 0.5)[:, None].expand(-1, width)
        centres = torch.stack([across / width, down / height]).repeat_interleave(4, 0)
        grid = F.pixel_shuffle(2 * centres - 1 + self.offsets(features) / width, 2)
        return self.tail(F.grid_sample(features, grid.permute(0, 2, 3, 1), align_corners=False))


@torch.no_grad()
def test_a_quantized_model_keeps_its_coordinates_unrounded():
    model, x = Warper().eval(), torch.rand(1, 3, 20, 300)
    quantized = qops.quantize(model, [torch.rand(2, 3, 24, 32)], precision="int8")
    report = inductor_patterns.explain(quantized, x)
    assert report.routes[0].is_traced
    assert "grid_sample" in {each.op for each in report.fused}
    assert sqnr(model(x), quantized(x)) > 30
    assert sqnr(unfused(quantized, x), quantized(x)) > 40
