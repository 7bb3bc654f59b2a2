"""Times whole models beside OpenVINO with NNCF and ONNX Runtime."""

import argparse
import functools
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import inductor_patterns
from bench import accuracy, quantizers, timing, trained, untrained
from tests import models

THREADS, ROUNDS = (1, 2), 7
JUDGED = 8  # Inputs for the SQNR, which only shows what seven bits cost.


def in_batches(name, folder):
    trial = accuracy.MODELS[name](folder)
    joined = [list(torch.cat(each).split(8)) for each in (trial.calibration, trial.judged[:32])]
    return trained.Trial(trial.model, *joined)


def full_hd(folder):
    trial = trained.upscaler(folder)
    images = [
        F.interpolate(x, (1080, 1920), mode="bilinear") for x in trained.crops(folder, 3, 512)
    ]
    return replace(trial, calibration=images[:2], judged=images[2:], score=lambda _: "")


def _random(build, side, *branch_ends):
    return partial(untrained.trial, build, side, branch_ends)


_CLASSIFIERS = ("MobileNetV3-Large", "EfficientNet-B0", "ConvNeXt-Atto", "ResNet-50", "ViT-S")
MODELS = {
    **{name: accuracy.MODELS[name] for name in (*_CLASSIFIERS, "DistilBERT")},
    "ResNet-50, batch 8": partial(in_batches, "ResNet-50"),
    "ESPCN, 1080p to 4K": full_hd,
    "Compact upscaler, random weights": _random(partial(models.build, "compact"), 180, "body.34"),
    "ESRGAN, random weights": _random(untrained.esrgan, 64, "conv5.0"),
    "U-Net, random weights": _random(untrained.UNet, 256),
    "Style transfer, random weights": _random(untrained.style_transfer, 256),
    "YOLO-style detector, random weights": _random(untrained.Detector, 416),
}
CONTENDERS = {
    "qops": partial(quantizers.with_qops, frozen=True, precision="int8"),
    "qops, 7 bits": partial(quantizers.with_qops, frozen=True, precision="int8", weight_bits=7),
    "OpenVINO": quantizers.with_nncf,
    "ONNX Runtime": partial(quantizers.with_onnx_runtime, fused=True),
}


@functools.cache
def peak_rate():
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.cpp"), Path(folder, "peak")
        subprocess.run(["c++", "-O2", "-march=native", source, "-o", program], check=True)
        return float(subprocess.check_output(program))


def rounds_of(runs, x):
    """Each contender's fastest call in each round."""
    seconds = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(0.1 * (torch.get_num_threads() > 1))  # The last one's threads still spin.
            seconds[name].append(timing.host_seconds(partial(run, x), 0.15))
    return seconds


@torch.no_grad()
def rows(name, photos):
    """One for each number of threads."""
    torch.manual_seed(0)
    torch.compiler.reset()
    trial = MODELS[name](photos)
    trial = replace(trial, judged=trial.judged[:JUDGED])
    exact, x = accuracy.results(trial.model, trial), trial.judged[0]
    work = inductor_patterns.explain(trial.model, x).multiply_adds
    starters = {contender: quantize(trial) for contender, quantize in CONTENDERS.items()}
    for threads in THREADS:
        torch.set_num_threads(threads)
        runs = {contender: start() for contender, start in starters.items()}
        rounds = rounds_of(runs, x)
        ours, seven, *peers = medians = [statistics.median(each) for each in rounds.values()]
        quartiles = [statistics.quantiles(each) for each in rounds.values()]
        spread = max((high - low) / middle for low, middle, high in quartiles)
        ratios = [f"{min(peers) / own:.2f}×" for own in (ours, seven)]
        shares = f"{spread:.0%}", f"{work / ours / threads / peak_rate():.0%}"
        noise = (accuracy.sqnr(exact, accuracy.results(run, trial)) for run in [*runs.values()][:2])
        times = (f"{1e3 * seconds:.1f}" for seconds in medians)
        yield [name, str(threads), *times, *ratios, *shares, ", ".join(noise)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=trained.__doc__.split("\n\n")[1])
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    table = []
    for name in options.model:
        for cells in rows(name, options.photos):
            print(*cells, sep=" | ", flush=True)
            table.append(cells)
    print(f"One core's peak: {peak_rate() / 1e9:.0f} billion multiply-adds a second")
    ratios = "Best peer ÷ qops", "÷ 7 bits", "Spread", "Of peak", "SQNR: 8 and 7 bits"
    accuracy.print_table(["Model", "Threads", *CONTENDERS, *ratios], table)


if __name__ == "__main__":
    main()
