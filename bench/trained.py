"""Other people's models, with inputs to calibrate on and others to judge by.

PHOTOS is a clone of the public repository EliSchwartz/imagenet-sample-images, which has one photo
of each ImageNet class. Speech is synthesized by espeak-ng, from Python's own manual.
"""

import random
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

CALIBRATION, JUDGED = 64, 300


@dataclass(frozen=True)
class Trial:
    """`score` takes the results for `judged`, joined."""

    model: nn.Module
    calibration: list[Tensor]
    judged: list[Tensor]
    score: Callable[[Tensor], str] = lambda _: ""
    is_transformer: bool = False


class Picking(nn.Module):
    """Gives one tensor from a model's result, so that every peer returns the same."""

    def __init__(self, model, pick):
        super().__init__()
        self.model, self.pick = model, pick

    def forward(self, x):
        return self.pick(self.model(x))


def photos(folder, count):
    """Each with its class."""
    paths = sorted(folder.glob("n*.JPEG"))
    if len(paths) != 1000:
        raise SystemExit(f"{folder} must hold one photo of each of the 1000 classes")
    classes = random.Random(1).sample(range(1000), CALIBRATION + JUDGED)[:count]
    return [Image.open(paths[each]).convert("RGB") for each in classes], torch.tensor(classes)


def crops(folder, count, side):
    """In 0..1."""
    prepare = timm.data.create_transform(side, crop_pct=1, mean=(0, 0, 0), std=(1, 1, 1))
    return [prepare(each)[None] for each in photos(folder, count)[0]]


def paragraphs(count):
    """Of prose, at least 900 characters long."""
    words = re.findall(r"\b[A-Za-z]+[,.]?(?=\s)", " ".join(map(topics.get, sorted(topics))))
    starts = random.Random(1).sample(range(0, len(words) - 200, 200), count)
    return [" ".join(words[start : start + 200]) for start in starts]


def classifier(name, folder):
    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images, classes = photos(folder, CALIBRATION + JUDGED)
    images = [prepare(each)[None] for each in images]

    def top_1(logits):
        return f"{100 * (logits.argmax(1) == classes[CALIBRATION:]).float().mean():.1f}"

    is_transformer = name.startswith(("vit", "swin"))
    return Trial(model, images[:CALIBRATION], images[CALIBRATION:], top_1, is_transformer)


def _hidden_state(model):
    return Picking(model, lambda result: result.last_hidden_state).eval()


def distilbert(_):
    name = "distilbert/distilbert-base-uncased"
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    words = [
        torch.tensor([tokenize.encode(p, max_length=128, truncation=True)]) for p in paragraphs(64)
    ]
    model = _hidden_state(transformers.AutoModel.from_pretrained(name))
    return Trial(model, words[:32], words[32:], is_transformer=True)


def whisper(_):
    name = "openai/whisper-tiny"
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)

    def spoken(index, text):
        voice = ("en-us", "en-gb+f3", "en-us+f2")[index % 3]
        wave = subprocess.run(["espeak-ng", "-v", voice, "--stdout", text], capture_output=True)
        sound = torch.from_numpy(np.frombuffer(wave.stdout[44:], np.int16) / 32768)
        sound = F.interpolate(sound[None, None], scale_factor=16000 / 22050, mode="linear")
        return extract(sound[0, 0].numpy(), sampling_rate=16000, return_tensors="pt").input_features

    # From 5 to 30 seconds long.
    sounds = [spoken(i, text[: 100 + 90 * (i % 5)]) for i, text in enumerate(paragraphs(14))]
    model = _hidden_state(transformers.AutoModel.from_pretrained(name).encoder)
    return Trial(model, sounds[:8], sounds[8:], is_transformer=True)


def upscaler(folder):
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import espcn

    originals = crops(folder, 2 * CALIBRATION, 256)
    small, truth = [espcn.downscale(each) for each in originals], torch.cat(originals[CALIBRATION:])

    def psnr(results):
        return f"PSNR {espcn.psnr(results, truth):.2f}"

    return Trial(espcn.load(), small[:CALIBRATION], small[CALIBRATION:], psnr)
