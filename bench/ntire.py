"""Trained ×4 upscalers, and the test set that they are judged on.

NTIRE is a clone of the public repository Amazingren/NTIRE2024_ESR, whose code this imports. IMDN is
one of Zheng222/IMDN, which holds Set5.
"""

import contextlib
import random
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

# The challenge's numbers for the entries that have weights there, and need no further package.
ENTRIES = {
    **{"RLFN": 0, "PFDNLite": 1, "LKFN": 3, "RCN": 4, "RLFN-mogai": 5, "SMRN": 10, "EFQN": 11},
    **{"RLFN-B": 13, "EMaxGMan": 15, "LightRLFN": 16, "ASR": 17, "SlimRLFN": 21, "GFMN": 22},
    **{"SAFMN++": 23, "SMFAN": 24, "EERN": 25, "RDEN": 26, "MSN": 28, "R2Net": 29, "RFDN": 30},
    **{"AGDN": 31, "IFADNet": 33, "SPAN": 38, "SPAN-tiny": 39, "DepthRLFN": 42, "EGFMN": 43},
    **{"LSANet": 44, "DIPNet": 45, "ERRN": 46},
}
TIMED = ("RLFN", "ASR", "SlimRLFN", "R2Net", "SAFMN++", "EFQN", "SPAN")
_UNUSED_IMPORTS = ("fvcore", "fvcore.nn", "utils", "utils.model_summary")
_LUMA = torch.tensor([65.481, 128.553, 24.966]).view(1, 3, 1, 1)


def upscaler(folder, name):
    """The float model as the challenge's own script builds it, and the largest pixel value."""
    folder = folder.resolve()
    stand_ins = {each: mock.Mock() for each in _UNUSED_IMPORTS if each not in sys.modules}
    sys.modules.update(stand_ins)
    with (
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        contextlib.chdir(folder),
        mock.patch.object(torch, "load", partial(torch.load, map_location="cpu")),
        # Some entries move themselves to a GPU as they are made.
        mock.patch.object(torch.nn.Module, "cuda", lambda self: self),
        mock.patch.object(torch.Tensor, "cuda", lambda self: self),
    ):
        from test_demo import select_model

        model, _, peak, _ = select_model(SimpleNamespace(model_id=ENTRIES[name]), "cpu")
    for each in stand_ins:
        del sys.modules[each]
    return model, peak


def _tensor(image):
    pixels = torch.from_numpy(np.array(image.convert("RGB")))
    return pixels.permute(2, 0, 1)[None].contiguous() / 255


def read(path):
    return _tensor(Image.open(path))


def set5(folder):
    """Each small photo with its original, in 0..1."""
    sets = folder / "Test_Datasets"
    originals = sorted((sets / "Set5").glob("*.bmp"))
    return [(read(sets / "Set5_LR" / "x4" / f"{p.stem}x4.bmp"), read(p)) for p in originals]


def drawings():
    """Text on white and on black, and coloured line art, in pairs as `set5` gives them."""
    pages, choice = [], random.Random(0)
    for ink, paper in (("black", "white"), ("white", "black")):
        draw = ImageDraw.Draw(page := Image.new("RGB", (320, 320), paper))
        for row, size in enumerate((18, 22, 26, 30, 36, 42, 48)):
            font = ImageFont.load_default(size)
            draw.text((6, 42 * row), "Quartz vow, 1907 jump by fox", ink, font)
        pages.append(page)
    draw = ImageDraw.Draw(page := Image.new("RGB", (1280, 1280), "white"))
    for _ in range(24):
        x, y = (sorted(choice.sample(range(1280), 2)) for _ in range(2))
        ink = choice.choice(["black", "black", "red", "blue", "green"])
        shape = choice.choice([draw.ellipse, draw.rectangle])
        shape((x[0], y[0], x[1], y[1]), outline=ink, width=choice.choice([8, 12, 16]))
    pages.append(page.resize((320, 320), Image.LANCZOS))
    return [(_tensor(page.resize((80, 80), Image.BICUBIC)), _tensor(page)) for page in pages]


def luma_psnr(upscale, peak, pairs):
    """The mean in dB, of 8-bit results without their border of four pixels."""
    found = []
    for small, original in pairs:
        large = (upscale(small * peak) / peak).clamp(0, 1).mul(255).round() / 255
        error = ((large - original[..., : large.shape[2], : large.shape[3]]) * _LUMA).sum(1)
        found.append(20 * torch.log10(255 / error[:, 4:-4, 4:-4].square().mean().sqrt()))
    return float(torch.stack(found).mean())
