"""Reads photos as a viewer shows them, for the examples."""

import io
import os
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageOps


class PhotoError(Exception):
    """The message is one line for the user."""


def as_rgb(photo: Image.Image) -> Image.Image:
    """With 8 bits to a colour, and on white where it is transparent."""
    if photo.mode.startswith(("I", "F")):  # Pillow would clip these to 255.
        levels, white = np.array(photo), 1 if photo.mode == "F" else 65535
        if not (levels.min() >= 0 and levels.max() <= white):
            raise ValueError(f"its levels are not all between 0 and {white}")
        photo = Image.fromarray((levels / white * 255).round().astype(np.uint8))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")


def read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as photo:
            return as_rgb(ImageOps.exif_transpose(photo))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PhotoError(f"cannot read the photo {path}: {error}") from None


def sample(name: str) -> Image.Image:
    """One of the photos that ship with scikit-image."""
    return Image.fromarray(getattr(skimage.data, name)())


def require_writable(path: Path) -> None:
    """Raises now what saving a colour image there would, before the user waits for one."""
    if not os.access(path.parent, os.W_OK) or path.is_dir():
        raise PhotoError(
            f"cannot write {path}: it must be a file in a folder that you may write to"
        )
    try:
        Image.new("RGB", (16, 16)).save(
            io.BytesIO(), Image.registered_extensions()[path.suffix.lower()]
        )
    except (KeyError, OSError, ValueError):
        raise PhotoError(f"cannot write {path}: end its name in .png or .jpg, say") from None


def to_frame(photo: Image.Image) -> torch.Tensor:
    """uint8 [H, W, 3]."""
    return torch.from_numpy(np.array(as_rgb(photo)))


def to_tensor(photo: Image.Image) -> torch.Tensor:
    """[1, 3, H, W] in 0..1."""
    return to_frame(photo).permute(2, 0, 1)[None].contiguous() / 255


def to_image(tensor: torch.Tensor) -> Image.Image:
    levels = tensor[0].permute(1, 2, 0).clamp(0, 1).mul(255).round()
    return Image.fromarray(levels.byte().cpu().numpy())
