"""Times trained ×4 upscalers, as `qops.quantize` gives them by default, beside the peers."""

import argparse
import statistics
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

import inductor_patterns
import qops
from bench import accuracy, ntire, quantizers, speed, trained

SIZES = {"180p": (180, 320), "1080p": (1080, 1920)}
ROUNDS = {"180p": 5, "1080p": 1}  # A call at 1080p can take a minute.
PEERS = {
    "OpenVINO": partial(quantizers.with_nncf, sizes=[1, 3, -1, -1]),
    "ONNX Runtime": partial(quantizers.with_onnx_runtime, fused=True, free_dims=(2, 3)),
}


def photo(folder, size):
    """Crops of different photos side by side, since an enlarged one would lack their detail."""
    height, width = SIZES["180p"]
    rows, columns = size[0] // height, size[1] // width
    crops = [each[..., :height, :] for each in trained.crops(folder, rows * columns, width)]
    lines = [torch.cat(crops[row * columns : (row + 1) * columns], 3) for row in range(rows)]
    return torch.cat(lines, 2).contiguous()


def medians(runs, x, rounds):
    """The contenders take turns."""
    seconds = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.1 * (torch.get_num_threads() > 1))  # The last one's threads still spin.
            start = time.perf_counter()
            run(x)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


def rows(name, options):
    model, peak = ntire.upscaler(options.ntire, name)
    crops = [peak * each for each in trained.crops(options.photos, 24, 64)]
    quantized, peers = qops.quantize(model, crops), {}
    for peer, quantize in PEERS.items():
        with suppress(Exception):  # Each has many kinds of error for a model that it cannot take.
            peers[peer] = quantize(trained.Trial(model, crops, []))
    work = inductor_patterns.explain(model, crops[0]).multiply_adds / crops[0].numel()
    for size in options.size:
        x = peak * photo(options.photos, SIZES[size])
        for threads in options.threads:
            torch.set_num_threads(threads)
            runs = {"qops": quantized, **{peer: start(x.shape) for peer, start in peers.items()}}
            found = medians(runs, x, ROUNDS[size])
            ours, best = found["qops"], min(peers, key=found.get)
            times = [f"{1e3 * found[each]:,.0f}" if each in found else "" for each in PEERS]
            share = work * x.numel() / ours / threads / speed.peak_rate()
            cells = [name, size, str(threads), f"{1e3 * ours:,.0f}", *times]
            yield [*cells, f"{found[best] / ours:.2f}×", f"{share:.0%}"]
        peers = {best: peers[best]}  # The slower one would take minutes at the larger size.


@torch.no_grad()
def main():
    folders = "\n\n".join(each.__doc__.split("\n\n")[1] for each in (trained, ntire))
    parser = argparse.ArgumentParser(description=__doc__, epilog=folders)
    for name in ("photos", "ntire"):
        parser.add_argument(name, type=Path, metavar=name.upper())
    parser.add_argument("--model", nargs="+", choices=ntire.ENTRIES, default=ntire.TIMED)
    parser.add_argument("--size", nargs="+", choices=SIZES, default=[*SIZES])
    parser.add_argument("--threads", nargs="+", type=int, default=speed.THREADS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", qops.QuantizationWarning)
    table = []
    for name in options.model:
        for cells in rows(name, options):
            print(*cells, sep=" | ", flush=True)
            table.append(cells)
    print(f"One core's peak: {speed.peak_rate() / 1e9:.0f} billion multiply-adds a second")
    heads = ["Model", "Size", "Threads", "qops", *PEERS, "Best peer ÷ qops", "Of peak"]
    accuracy.print_table(heads, table)
    mean = statistics.geometric_mean(float(each[-2].rstrip("×")) for each in table)
    print(f"\nThe geometric mean is {mean:.2f}×.")


if __name__ == "__main__":
    main()
