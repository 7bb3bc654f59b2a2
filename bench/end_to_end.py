"""Measures how much of other people's models runs in int8, how fast, and how accurately."""

import argparse
import importlib
from functools import partial
from pathlib import Path

import timm
import torch
from torch import nn

import inductor_patterns
import qops
from bench import accuracy, quantizers, timing, trained

CALIBRATION, JUDGED = 16, 8


def _trial(model, folder, side, centred=True, is_transformer=False):
    images = trained.crops(folder, CALIBRATION + JUDGED, side)
    images = [(each - 0.45) / 0.225 if centred else each for each in images]
    return trained.Trial(
        model.eval(), images[:CALIBRATION], images[CALIBRATION:], str, is_transformer
    )


def segmenter(name, folder):
    import segmentation_models_pytorch as smp

    return _trial(
        getattr(smp, name)("tu-resnet18", encoder_weights="imagenet", classes=8), folder, 256
    )


def upscaler(name, folder, **options):
    model = getattr(importlib.import_module(f"spandrel.architectures.{name}"), name)(**options)
    return _trial(model, folder, 64 if name != "SPAN" else 192, False, name == "SwinIR")


class UpToHeads(nn.Module):
    """What a detector does before it picks boxes."""

    def __init__(self, detector):
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x):
        results = self.head(list(self.backbone(x).values())).values()
        return torch.cat([(each - each.mean()).flatten(1) for each in results], 1)


def detector(name, folder):
    import torchvision

    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=8)
    weights = timm.create_model("resnet50.tv_in1k", pretrained=True).state_dict()
    model.backbone.body.load_state_dict({k: v for k, v in weights.items() if k[:3] != "fc."})
    return _trial(UpToHeads(model), folder, 320)


def classifier(name, folder):
    trial = trained.classifier(name, folder)
    few = trial.calibration[:CALIBRATION], trial.judged[:JUDGED]
    return trained.Trial(trial.model, *few, str, trial.is_transformer)


_SWIN_IR = {"embed_dim": 180, "depths": [6] * 2, "num_heads": [6] * 2, "window_size": 8}
_SWIN_IR |= {"mlp_ratio": 2, "upscale": 2, "upsampler": "pixelshuffle"}
# Each with its weights that are trained.
MODELS = {
    "U-Net": (partial(segmenter, "Unet"), "encoder"),
    "FPN": (partial(segmenter, "FPN"), "encoder"),
    "DeepLabV3+": (partial(segmenter, "DeepLabV3Plus"), "encoder"),
    "ESRGAN": (partial(upscaler, "ESRGAN", num_blocks=6), "none"),
    "SPAN": (partial(upscaler, "SPAN", num_in_ch=3, num_out_ch=3, norm=False), "none"),
    "SwinIR": (partial(upscaler, "SwinIR", **_SWIN_IR), "none"),
    "ConvNeXt-T": (partial(classifier, "convnext_tiny.fb_in1k"), "all"),
    "ViT-S": (partial(classifier, "vit_small_patch16_224.augreg_in21k_ft_in1k"), "all"),
    "Swin-T": (partial(classifier, "swin_tiny_patch4_window7_224.ms_in1k"), "all"),
    "RetinaNet": (partial(detector, "retinanet_resnet50_fpn"), "backbone"),
    "FCOS": (partial(detector, "fcos_resnet50_fpn"), "backbone"),
    "DistilBERT": (trained.distilbert, "all"),
    "Whisper-tiny's encoder": (trained.whisper, "all"),
}


@torch.no_grad()
def row(name, photos):
    torch.manual_seed(0)
    torch.compiler.reset()
    build, weights = MODELS[name]
    trial = build(photos)
    exact, x = accuracy.results(trial.model, trial), trial.judged[0]
    quantized = qops.quantize(trial.model, trial.calibration, precision="int8")
    share = inductor_patterns.explain(quantized, x).int8_share
    ours = quantizers.frozen_inductor(quantized, x, backend="qops")
    floats = quantizers.frozen_inductor(trial.model, x)
    peer = quantizers.with_nncf(trial)()
    sqnrs = [accuracy.sqnr(exact, accuracy.results(run, trial)) for run in (ours, peer)]

    profile = inductor_patterns.profile(ours, x)
    rounds = [
        [timing.host_seconds(partial(run, x), 0.3) for run in (ours, floats)] for _ in range(5)
    ]
    own, theirs = map(min, zip(*rounds, strict=True))
    outside = 1 - sum(layer.seconds for layer in profile.layers) / profile.seconds
    times = f"{outside:.1%}", f"{1e3 * own:.1f} ms", f"{theirs / own:.2f}×"
    cells = [name, weights, f"{share:.1%}", *times, *sqnrs]
    print(*cells, sep=" | ", flush=True)
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=trained.__doc__.split("\n\n")[1])
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    header = ["Model", "Trained", "In int8", "Outside", "qops", "Float ÷ qops", "SQNR", "NNCF's"]
    accuracy.print_table(header, (row(name, options.photos) for name in options.model))


if __name__ == "__main__":
    main()
