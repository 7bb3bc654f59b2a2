"""Trained ×4 upscalers, and the test set that they are judged on.

NTIRE is a clone of the public repository Amazingren/NTIRE2024_ESR, whose code this imports. IMDN is
one of Zheng222/IMDN, which holds Set5.
"""

import importlib.util
from unittest import mock

import numpy as np
import torch
from PIL import Image

# Each entry's file, class and arguments, its checkpoint, and the largest value of its pixels.
ENTRIES = {
    "SPAN": ("team38_SPAN", "SPAN30", (3, 3, 28), "team38_span_ch28_slim.pth", 1),
    "RLFN": ("team00_RLFN", "RLFN_Prune", (), "team00_rlfn.pth", 255),
}
_LUMA = torch.tensor([65.481, 128.553, 24.966]).view(1, 3, 1, 1)


def upscaler(folder, name):
    """The float model, and the largest value of its pixels."""
    file, cls, arguments, checkpoint, peak = ENTRIES[name]
    spec = importlib.util.spec_from_file_location(file, folder / "models" / f"{file}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    # SPAN moves itself to a GPU as it is made.
    with (
        mock.patch.object(torch.nn.Module, "cuda", lambda self: self),
        mock.patch.object(torch.Tensor, "cuda", lambda self: self),
    ):
        model = getattr(module, cls)(*arguments)
    state = torch.load(folder / "model_zoo" / checkpoint, "cpu")
    assert not model.load_state_dict(state.get("params_ema", state), strict=False).missing_keys
    return model.eval().requires_grad_(False), peak


def read(path):
    pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB")))
    return pixels.permute(2, 0, 1)[None].contiguous() / 255


def set5(folder):
    """Each small photo with its original, in 0..1."""
    sets = folder / "Test_Datasets"
    originals = sorted((sets / "Set5").glob("*.bmp"))
    return [(read(sets / "Set5_LR" / "x4" / f"{p.stem}x4.bmp"), read(p)) for p in originals]


def luma_psnr(upscale, peak, pairs):
    """The mean in dB, of 8-bit results without their border of four pixels."""
    found = []
    for small, original in pairs:
        large = (upscale(small * peak) / peak).clamp(0, 1).mul(255).round() / 255
        error = ((large - original[..., : large.shape[2], : large.shape[3]]) * _LUMA).sum(1)
        found.append(20 * torch.log10(255 / error[:, 4:-4, 4:-4].square().mean().sqrt()))
    return float(torch.stack(found).mean())
