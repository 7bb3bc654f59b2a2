"""Compares the accuracy of qops's defaults with other int8 quantizers', on trained models."""

import argparse
import time
from functools import partial
from pathlib import Path

import torch

from bench import quantizers, trained

MODELS = {
    "EfficientNet-B0": partial(trained.classifier, "efficientnet_b0.ra_in1k"),
    "MobileNetV3-Large": partial(trained.classifier, "mobilenetv3_large_100.ra_in1k"),
    "ConvNeXt-Atto": partial(trained.classifier, "convnext_atto.d2_in1k"),
    "ResNet-50": partial(trained.classifier, "resnet50.a1_in1k"),
    "ViT-S": partial(trained.classifier, "vit_small_patch16_224.augreg_in21k_ft_in1k"),
    "Whisper-tiny's encoder": trained.whisper,
    "DistilBERT": trained.distilbert,
    "ESPCN": trained.upscaler,
}


QUANTIZERS = {
    "qops": quantizers.with_qops,
    "NNCF": quantizers.with_nncf,
    "ONNX Runtime": quantizers.with_onnx_runtime,
}


def results(run, trial):
    return torch.cat([run(x) for x in trial.judged])


def sqnr(exact, found):
    return f"{20 * (exact.norm() / (found - exact).norm()).log10():.1f} dB"


@torch.no_grad()
def row(name, options):
    trial = MODELS[name](options.photos)
    exact = results(trial.model, trial)
    cells = [name, trial.score(exact)]
    for quantizer in options.quantizer:
        start = time.perf_counter()
        run = QUANTIZERS[quantizer](trial)()
        seconds = time.perf_counter() - start
        found = results(run, trial)
        figures = trial.score(found), sqnr(exact, found), f"{seconds:.0f} s"
        cells.append(", ".join(filter(None, figures)))
    print(*cells, sep=" | ", flush=True)
    return cells


def print_table(header, rows):
    done = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    print("".join(f"\n| {' | '.join(cells)} |" for cells in done))


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=trained.__doc__.split("\n\n")[1])
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--quantizer", nargs="+", choices=QUANTIZERS, default=QUANTIZERS)
    parser.add_argument("--judged", type=int, default=trained.JUDGED, help="photos, up to 936")
    options = parser.parse_args()
    trained.JUDGED = options.judged
    rows = (row(name, options) for name in options.model)
    print_table(["Model", "Float", *options.quantizer], rows)


if __name__ == "__main__":
    main()
