"""What qops's defaults cost trained ×4 upscalers: in PSNR beside NNCF, or in time."""

import argparse
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image

import qops
from bench import accuracy, ntire, quantizers, routes, trained
from qops.quantizer.runtime.weight import layers_of


def picture_row(model, peak, crops, set5):
    def lost(upscale, pairs):
        return ntire.luma_psnr(model, peak, pairs) - ntire.luma_psnr(upscale, peak, pairs)

    quantized = qops.quantize(model, crops)
    widths = [layer.input.bits for layer in set(layers_of(quantized).values())]
    losses = [lost(quantized, set5), lost(quantized, ntire.drawings())]
    try:
        trial = trained.Trial(model, crops, [])
        peer = f"{lost(quantizers.with_nncf(trial, [1, 3, -1, -1])(), set5):.2f}"
    except Exception:  # OpenVINO has many kinds of error for a model that it cannot convert.
        peer = "fails"
    cells = [f"{each:.2f}" for each in (ntire.luma_psnr(model, peak, set5), *losses)]
    return [*cells, f"{len(widths) - widths.count(8)} of {len(widths)}", peer]


def speed_row(model, peak, crops, set5, x):
    models, waits = [], []
    for precision in ("int8", "auto"):
        start = time.perf_counter()
        models.append(qops.quantize(model, crops, precision=precision))
        waits.append(time.perf_counter() - start)
    floats, plain, ours = routes.medians([partial(each, peak * x) for each in (model, *models)])
    lost = ntire.luma_psnr(model, peak, set5) - ntire.luma_psnr(models[0], peak, set5)
    ratios = (f"{each:.2f}×" for each in (floats / ours, ours / plain, waits[1] / waits[0]))
    return [*ratios, f"{lost:.2f}"]


def draw_crops(model, peak, crops, path):
    """Rows of text, line art and a gradient. Each result has its difference beside it, times 16."""
    ramp = torch.linspace(0, 1, 80)
    gradient = torch.stack([ramp.expand(80, 80), ramp.expand(80, 80).T, torch.full((80, 80), 0.6)])
    text, _, art = (small for small, _ in ntire.drawings())
    x = peak * torch.cat([text, art, (0.3 + 0.3 * gradient)[None].mul(255).round() / 255])
    panels = [(model(x) / peak).clamp(0, 1)]
    for precision in ("auto", "int8"):
        found = (qops.quantize(model, crops, precision=precision)(x) / peak).clamp(0, 1)
        panels += [found, 0.5 + 16 * (found - panels[0])]
    framed = [F.pad(each[..., 32:160, 64:224], [2] * 4, value=1) for each in panels]
    pixels = torch.cat(list(torch.cat(framed, 3)), 1).clamp(0, 1).mul(255).round().byte()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path, optimize=True)


@torch.no_grad()
def main():
    folders = "\n\n".join(each.__doc__.split("\n\n")[1] for each in (trained, ntire))
    parser = argparse.ArgumentParser(description=__doc__, epilog=folders)
    for name in ("photos", "ntire", "imdn"):
        parser.add_argument(name, type=Path, metavar=name.upper())
    parser.add_argument("--model", nargs="+", choices=ntire.ENTRIES)
    parser.add_argument("--speed", action="store_true", help="time them against plain int8")
    parser.add_argument("--crops", type=Path, help="only draw SPAN's results into this file")
    options = parser.parse_args()
    warnings.simplefilter("ignore", qops.QuantizationWarning)
    torch.set_num_threads(1)
    crops, set5 = trained.crops(options.photos, 24, 64), ntire.set5(options.imdn)
    if options.crops:
        model, peak = ntire.upscaler(options.ntire, "SPAN")
        return draw_crops(model, peak, [peak * each for each in crops], options.crops)
    large = trained.crops(options.photos, 1, 320)[0][..., :180, :].contiguous()
    row, rows = partial(speed_row, x=large) if options.speed else picture_row, []
    for name in options.model or (ntire.TIMED if options.speed else ntire.ENTRIES):
        model, peak = ntire.upscaler(options.ntire, name)
        rows.append([name, *row(model, peak, [peak * each for each in crops], set5)])
        print(*rows[-1], sep=" | ", flush=True)
    if options.speed:
        times = ["Float ÷ qops", "qops ÷ int8", "Quantizing ÷ int8's"]
        return accuracy.print_table(["Model", *times, "int8 loses"], rows)
    accuracy.print_table(["Model", "Float", "Set5", "Drawings", "In 16 bits", "NNCF"], rows)
    print(f"\nThe median loses {statistics.median(float(each[2]) for each in rows):.2f} dB.")


if __name__ == "__main__":
    main()
