"""Counts what a plain call of a trained upscaler asks of a GPU, in the PTX simulator."""

import argparse
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import qops
from bench import accuracy, ntire
from qops.quantizer.runtime.weight import layers_of
from qops.triton import replay
from tests import models, simulator

SIZE = 64, 128


def float_layers(model, x):
    """By each convolution's name, its multiply-adds, and the elements that it reads and writes."""
    found, names = {}, {each: name for name, each in model.named_modules()}

    def note(layer, given, result):
        moved = given[0].numel() + result.numel() + layer.weight.numel()
        found[names[layer]] = result.numel() * layer.weight[0].numel(), moved

    hooks = [each.register_forward_hook(note) for each in names if isinstance(each, nn.Conv2d)]
    model(x)
    for hook in hooks:
        hook.remove()
    return found


def simulate(quantized, x, target):
    """The launches, their multiply-adds, and the bytes of the tensors that each is given."""
    sizes, write = [], replay._write

    def note(tensors, result, made):
        results = result if isinstance(result, list) else [result]
        distinct = {t.data_ptr(): t.nbytes for t in (*tensors, *results, *made.scratch)}
        sizes.append(sum(distinct.values()))
        return write(tensors, result, made)

    # Forgetting each record has every op come by `note`.
    with simulator.simulating(target) as driver, mock.patch.object(replay, "_write", note):
        driver.counts_costs = True
        with mock.patch.object(qops.ops.replay, "_MAX_PLANS", 0):
            quantized(x)
    return (
        len(driver.launches),
        sum(each.costs.multiply_adds for each in driver.launches),
        sum(sizes),
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=ntire.__doc__.split("\n\n")[1])
    parser.add_argument("ntire", type=Path, metavar="NTIRE")
    parser.add_argument("--model", nargs="+", choices=ntire.ENTRIES, default=["SPAN", "RLFN"])
    parser.add_argument("--ptx", nargs="+", choices=simulator.TARGETS, default=simulator.USUAL)
    options, rows = parser.parse_args(), []
    for name in options.model:
        model, peak = ntire.upscaler(options.ntire, name)
        x = peak * models.inputs("espcn", size=SIZE)[0]
        quantized = qops.quantize(model, [peak * each for each in models.crops()]).half()
        layers, rounded = float_layers(model, x), layers_of(quantized)
        own = sum(n * len(rounded[f"{k}.weight"].input.bytes) for k, (n, _) in layers.items())
        halves = 2 * sum(moved for _, moved in layers.values())
        for target in options.ptx:
            launches, issued, moved = simulate(quantized, x.half(), target)
            ratios = launches / len(layers), moved / halves, issued / own
            rows.append([name, target, *(f"{each:.2f}" for each in ratios)])
            print(*rows[-1], sep=" | ", flush=True)
    accuracy.print_table(["Model", "Target", "Launches", "Bytes", "Multiply-adds"], rows)


if __name__ == "__main__":
    main()
