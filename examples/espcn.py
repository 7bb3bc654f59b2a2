"""A small super-resolution net (ESPCN) that doubles the size of an RGB image."""

from pathlib import Path

import skimage.data
import torch
import torch.nn.functional as F
from torch import nn

SCALE = 2
WEIGHTS = Path(__file__).with_name("espcn_x2.pt")


class ESPCN(nn.Module):
    """Maps [N, 3, H, W] to [N, 3, 2H, 2W]. Values are in 0..1, and the result is not clamped."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Conv2d(3, 64, 5, padding=2)
        self.mapping = nn.Conv2d(64, 32, 3, padding=1)
        self.subpixels = nn.Conv2d(32, 3 * SCALE**2, 3, padding=1)
        self.shuffle = nn.PixelShuffle(SCALE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.relu(self.features(x))
        x = F.relu(self.mapping(x))
        return self.shuffle(self.subpixels(x))


def load() -> ESPCN:
    """The net with the weights that train_espcn.py wrote, in eval mode."""
    model = ESPCN()
    model.load_state_dict(torch.load(WEIGHTS, weights_only=True))
    return model.eval()


def sample(name: str) -> torch.Tensor:
    """A corner of one of scikit-image's photos."""
    pixels = getattr(skimage.data, name)()[:256, :256]
    return torch.tensor(pixels).permute(2, 0, 1)[None].contiguous() / 255


def downscale(image: torch.Tensor, scale: int = SCALE) -> torch.Tensor:
    """The reduction that the net was trained to undo."""
    size = [side // scale for side in image.shape[2:]]
    return F.interpolate(image, size, mode="bicubic", antialias=True).clamp(0, 1)


def psnr(image: torch.Tensor, truth: torch.Tensor) -> float:
    """In dB, after clamping `image` to 0..1."""
    return -10 * F.mse_loss(image.clamp(0, 1), truth).log10().item()
