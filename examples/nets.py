"""The upscaler that the examples run: their own small one, or any that spandrel opens."""

import argparse
from pathlib import Path

import espcn
import photos
import torch
from torch import nn

import qops

CALIBRATION_PHOTOS = ("coffee", "chelsea", "rocket", "immunohistochemistry")
CROP = 64


class NetError(Exception):
    """The message is one line for the user."""


class Described(nn.Module):
    """A net as spandrel calls it, with the padding that it needs. A grey one takes each colour."""

    def __init__(self, descriptor) -> None:
        super().__init__()
        self.model, self.descriptor = descriptor.model, descriptor

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        # Without the inference mode around it, in which `quantize` could take no gradient.
        call = type(self.descriptor).__call__.__wrapped__
        if self.descriptor.input_channels == 3:
            return call(self.descriptor, image)
        return call(self.descriptor, image.transpose(0, 1)).transpose(0, 1)


class Frames(nn.Module):
    """Takes and gives uint8 [H, W, 3]. Quantized as a whole, it never makes a float image."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, frame: torch.Tensor) -> torch.Tensor:
        image = self.net(frame.permute(2, 0, 1)[None].float() / 255)
        return (image[0].permute(1, 2, 0).clamp(0, 1) * 255).round().byte().contiguous()


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint", type=Path, help="any that spandrel opens; default: a small ×2 net"
    )


def load(checkpoint: Path | None) -> tuple[nn.Module, int]:
    """A float net for [1, 3, H, W] in 0..1, and its scale."""
    if checkpoint is None:
        return espcn.load(), espcn.SCALE
    import spandrel

    try:
        found = spandrel.ModelLoader().load_from_file(checkpoint)
    except Exception as error:  # Each kind of file fails in its own way.
        cause = str(error).partition("\n")[0] or "spandrel does not know its architecture"
        raise NetError(f"cannot open the checkpoint {checkpoint}: {cause}") from None
    channels = found.input_channels, found.output_channels
    if not isinstance(found, spandrel.ImageModelDescriptor) or channels not in ((1, 1), (3, 3)):
        raise NetError(f"{checkpoint} must map a colour or grey picture to one of its kind")
    return Described(found).float().eval(), found.scale


def calibration_frames() -> list[torch.Tensor]:
    """Crops of scikit-image's photos, which are halved to be as sharp as small pictures are."""
    halved = (photos.to_frame(photos.sample(name).reduce(2)) for name in CALIBRATION_PHOTOS)
    grids = [each.unfold(0, CROP, CROP).unfold(1, CROP, CROP).flatten(0, 1)[:6] for each in halved]
    crops = [crop.permute(1, 2, 0).contiguous() for row in zip(*grids, strict=True) for crop in row]
    crops[-1][0, 0], crops[-1][-1, -1] = 0, 255  # So that the range of the input holds any pixel.
    return crops


def quantized_for_frames(net: nn.Module) -> nn.Module:
    return qops.quantize(Frames(net), calibration_frames())
