"""Times each route of a call, on trained models that are saved and then loaded."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers

import qops
from bench import accuracy, ntire, timing, trained

ROUNDS = 7
FIRST_PICTURE = """
import sys, time, torch, qops
torch.set_num_threads(1)
x, start = torch.rand(1, 3, 180, 320) * float(sys.argv[2]), time.perf_counter()
model = qops.load(sys.argv[1])
model(x)
first = time.perf_counter()
model(x)
print(2 * first - start - time.perf_counter())
"""


def medians(runs):
    """Of the fastest call in each round. The rounds take the contenders in turn."""
    rounds = [[timing.host_seconds(run, 0.3) for run in runs] for _ in range(ROUNDS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def once(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def layer_by_layer(file, model):
    """The loaded model, with a hook that keeps its trace from serving."""
    loaded = qops.load(file, model)
    next(loaded.children()).register_forward_pre_hook(lambda *_: None)
    return loaded


def speed_row(name, model, file, x):
    torch.compiler.reset()
    loaded, hooked = qops.load(file), layer_by_layer(file, model)
    compiled = [torch.compile(each, backend="qops") for each in (loaded, hooked)]
    runs = [partial(each, x) for each in (model, loaded, hooked, *compiled)]
    for run in runs:
        run()
    floats, plain, alone, traced, fused = medians(runs)
    # The worst over three sizes that neither route has met.
    news = [x[..., rows:, rows + 2 :].contiguous() for rows in (1, 6, 11)]
    firsts = [[once(partial(each, new)) for each in (model, loaded, hooked)] for new in news]
    first = max(max(ours) / theirs for theirs, *ours in firsts)
    ratios = plain / traced, first, floats / alone, fused / traced
    return [name, *(f"{each:.2f}×" for each in ratios)]


def picture_row(name, model, peak, file, pairs, target):
    loaded = qops.load(file)
    routes = [model, qops.unfused()(lambda x: loaded(x)), loaded]
    routes += [torch.compile(loaded, backend="qops", dynamic=True), layer_by_layer(file, model)]
    cells = [f"{ntire.luma_psnr(each, peak, pairs):.2f}" for each in routes]
    command = [sys.executable, "-c", FIRST_PICTURE, file, str(peak)]
    waits = [float(subprocess.check_output(command)) for _ in range(3)]
    cells.append(f"{statistics.median(waits):.2f} s")
    if target:
        from tests import simulator

        crop = peak * pairs[2][0][..., 20:37, 20:43].contiguous()
        with simulator.simulating(target) as driver:
            on_gpu = qops.load(file)(crop)
        assert driver.launches
        cells += [accuracy.sqnr(model(crop), each) for each in (loaded(crop), on_gpu)]
    return [name, *cells]


def generators():
    name = "distilbert/distilgpt2"
    tokenize = partial(transformers.AutoTokenizer.from_pretrained(name), return_tensors="pt")
    prompts = [tokenize(text[:120]) for text in trained.paragraphs(9)]
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    yield "distilgpt2", model, [dict(each, pad_token_id=50256) for each in prompts]
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    sounds = trained.whisper(None).calibration
    yield "Whisper-tiny", model, [{"input_features": each, "language": "en"} for each in sounds[:5]]


def generate_row(name, model, prompts):
    def generate(each, prompt):
        return each.generate(**prompt, min_new_tokens=32, max_new_tokens=32, do_sample=False)

    quantized = qops.quantize(model.eval(), lambda each: [generate(each, p) for p in prompts[1:]])
    floats, ours = medians([partial(generate, each, prompts[0]) for each in (model, quantized)])
    return [name, f"{ours:.2f} s", f"{floats / ours:.2f}×"]


@torch.no_grad()
def main():
    folders = "\n\n".join(each.__doc__.split("\n\n")[1] for each in (trained, ntire))
    parser = argparse.ArgumentParser(description=__doc__, epilog=folders)
    for name in ("photos", "ntire", "imdn"):
        parser.add_argument(name, type=Path, metavar=name.upper())
    parser.add_argument("--ptx", metavar="TARGET", help="also run a crop in the PTX simulator")
    parser.add_argument("--only", choices=["pictures", "speed", "generate"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", qops.QuantizationWarning)
    torch.set_num_threads(1)
    tables = {"pictures": [], "speed": [], "generate": []}

    def add(table, row, *arguments):
        if options.only in (None, table):
            tables[table].append(row(*arguments))
            print(*tables[table][-1], sep=" | ", flush=True)

    crops, pairs = trained.crops(options.photos, 24, 64), ntire.set5(options.imdn)
    (large,) = trained.crops(options.photos, 1, 320)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.qops")
        for name in ("SPAN", "RLFN") if options.only != "generate" else ():
            model, peak = ntire.upscaler(options.ntire, name)
            qops.save(qops.quantize(model, [peak * each for each in crops]), file)
            add("pictures", picture_row, name, model, peak, file, pairs, options.ptx)
            add("speed", speed_row, name, model, file, peak * large[..., :180, :].contiguous())
        if options.only in (None, "speed"):
            trial = trained.classifier("resnet50.a1_in1k", options.photos)
            qops.save(qops.quantize(trial.model, trial.calibration[:16]), file)
            add("speed", speed_row, "ResNet-50", trial.model, file, trial.judged[0])
    for generator in generators() if options.only in (None, "generate") else ():
        add("generate", generate_row, *generator)

    routes = ["Float", "Unfused", "Plain", "Compiled", "Layer by layer", "Wait"]
    ratios = ["Plain ÷ compiled", "First call ÷ float", "Float ÷ layers"]
    headers = {
        "pictures": ["Model", *routes, *(["Crop: CPU", "Crop: PTX"] if options.ptx else [])],
        "speed": ["Model", *ratios, "Compiled: layers ÷ trace"],
        "generate": ["Model", "32 tokens", "Float ÷ qops"],
    }
    for table, rows in tables.items():
        if rows:
            accuracy.print_table(headers[table], rows)


if __name__ == "__main__":
    main()
