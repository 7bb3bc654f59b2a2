"""Trains espcn.py's net on photos that ship with scikit-image, and writes espcn_x2.pt.

    python examples/train_espcn.py

The photos, by their names in `skimage.data`:

    chelsea               Stefan van der Walt, CC0
    coffee                Rachel Michetti, courtesy of Pikolo Espresso Bar, CC0
    camera                Lav Varshney, CC0
    rocket                SpaceX, public domain
    immunohistochemistry  Center for Microscopy and Molecular Imaging, no known restrictions
    astronaut             NASA, public domain; held out, and used only for the final score
"""

import random

import torch
import torch.nn.functional as F
from espcn import ESPCN, SCALE, WEIGHTS, downscale, psnr
from skimage import data
from torch.nn.utils import parametrize

PHOTOS = ("chelsea", "coffee", "camera", "rocket", "immunohistochemistry")
STEPS, BATCH, PATCH = 6000, 8, 24


def photo(name: str) -> torch.Tensor:
    pixels = torch.atleast_3d(torch.from_numpy(getattr(data, name)())).expand(-1, -1, 3)
    height, width = (n - n % SCALE for n in pixels.shape[:2])
    return pixels[:height, :width].permute(2, 0, 1)[None] / 255


def start_near_identity(model: ESPCN) -> None:
    """Carries the image through three channels, so that training starts at nearest upscaling."""
    with torch.no_grad():
        for conv in (model.features, model.mapping):
            centre = conv.kernel_size[0] // 2
            conv.weight[:3] = 0
            conv.weight[:3, :3, centre, centre] = torch.eye(3)
            conv.bias.zero_()
        # Filters that ignore flat colour learn detail sooner.
        model.features.weight[3:] -= model.features.weight[3:].mean((2, 3), keepdim=True)
        model.subpixels.weight *= 0.1
        model.subpixels.weight[:, :3] = 0
        model.subpixels.weight[:, :3, 1, 1] = torch.eye(3).repeat_interleave(SCALE**2, 0)
        model.subpixels.bias.zero_()


class Rounded(torch.nn.Module):
    """Rounds each filter to int8 steps, and lets the gradient through unchanged.

    Without it the net leans on many tiny weights beside the large ones that carry the image,
    and loses 3 dB when int8 rounds them away.
    """

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        step = weight.abs().amax((1, 2, 3), keepdim=True) / 127
        return weight + ((weight / step).round() * step - weight).detach()


def sample(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.Tensor]:
    """A batch of small and large patches, turned and with their colours permuted."""
    patches = []
    for small, large in random.choices(pairs, k=BATCH):
        y, x = (random.randrange(n - PATCH + 1) for n in small.shape[2:])
        colours, turns = torch.randperm(3), random.randrange(4)
        crops = (
            image[..., k * y : k * (y + PATCH), k * x : k * (x + PATCH)]
            for image, k in ((small, 1), (large, SCALE))
        )
        patches.append([crop[:, colours].rot90(turns, (2, 3)) for crop in crops])
    return [torch.cat(side) for side in zip(*patches, strict=True)]


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    images = [photo(name) for name in PHOTOS]
    images += [downscale(image) for image in images]  # Sharper, with more edges per patch.
    pairs = [(downscale(image), image) for image in images]

    model = ESPCN()
    start_near_identity(model)
    model.to(memory_format=torch.channels_last)
    convs = (model.features, model.mapping, model.subpixels)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS, pct_start=0.1)
    for step in range(STEPS):
        if step == STEPS * 3 // 4:
            for conv in convs:
                parametrize.register_parametrization(conv, "weight", Rounded())
        small, large = sample(pairs)
        optimizer.zero_grad()
        F.mse_loss(model(small), large).sqrt().backward()
        optimizer.step()
        schedule.step()
    for conv in convs:
        parametrize.remove_parametrizations(conv, "weight")
    torch.save(model.to(memory_format=torch.contiguous_format).state_dict(), WEIGHTS)

    truth = photo("astronaut")
    small = downscale(truth)
    bicubic = F.interpolate(small, scale_factor=SCALE, mode="bicubic")
    print(
        f"astronaut: bicubic {psnr(bicubic, truth):.2f} dB, net {psnr(model(small), truth):.2f} dB"
    )


if __name__ == "__main__":
    main()
