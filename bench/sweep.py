"""Quantizes and compiles each model family, and compares it with float at a new size.

python -m bench.sweep [NAME ...] rewrites the table in docs/models.md. With names, it only prints.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import time
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import torch
from torch import nn

import inductor_patterns
import qops
from bench.families import FAMILIES, PHOTOS, Family
from qops.quantizer import closeness
from qops.quantizer.copies import cloned
from qops.quantizer.runtime.part import parts_of

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
HELD_OUT = len(PHOTOS) - 1
WRONG = 10.0  # In dB.
MUST_WORK = 0.95


def _call(model, batch):
    batch = cloned(batch)  # A model may write to its input.
    return model(**batch) if isinstance(batch, dict) else model(*batch)


def _keep_signals_alive(model: nn.Module, batch) -> None:
    """Untrained batch norms let a deep net's signal fade to nothing, unlike trained ones.

    Around a size of 1, SiLU and hardswish would turn a slightly larger input into a huge result.
    """

    def rescale(norm, args):
        norm.running_var.fill_(args[0].square().mean() / 9)

    norms = [each for each in model.modules() if getattr(each, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(rescale) for norm in norms]
    for name, weight in model.named_parameters():
        if name.endswith("weight") and not weight.any():  # It would cut its branch off.
            weight.normal_(0, 0.02) if weight.ndim > 1 else weight.fill_(0.3)
    _call(model, batch)
    for hook in hooks:
        hook.remove()


def worst_sqnr(expected, found) -> float:
    """Of the float result that is furthest off."""
    ratios = [
        closeness.sqnr(pairs) if pairs[0][0].shape == pairs[0][1].shape else -torch.inf
        for pairs in closeness.paired([expected], [found]).values()
        if pairs[0][0].is_floating_point()
        and not (closeness.is_ranked(expected) and pairs[0][0].ndim > 2)
    ]
    return min(ratios)


@torch.no_grad()
def measure(family: Family, backend: str = "qops") -> dict:
    torch.manual_seed(0)
    model = family.build()
    model.eval()
    calibration = [family.batch(index, False) for index in range(HELD_OUT)]
    if not family.trained:
        _keep_signals_alive(model, calibration[0])
    batch = family.batch(HELD_OUT, True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", qops.QuantizationWarning)
        quantized = qops.quantize(model, calibration)
        args, kwargs = ((), batch) if isinstance(batch, dict) else (cloned(batch), {})
        report = inductor_patterns.explain(quantized, *args, **kwargs)
        found = _call(torch.compile(quantized, backend=backend), batch)
    notes = [str(each.message) for each in caught if each.category is qops.QuantizationWarning]
    return {
        "parts": 0 if "" in parts_of(quantized) else len(parts_of(quantized)),
        "share": report.int8_share,
        "sqnr": worst_sqnr(_call(model, batch), found),
        "warned": any(
            re.search("far from|far beyond|so few samples|range of zero|agrees with", note)
            for note in notes
        ),
        "notes": notes,
    }


def _attempt(name: str, backend: str) -> dict:
    torch.set_num_threads(1)
    start = time.perf_counter()
    try:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            row = measure(FAMILIES[name], backend)
    except Exception:
        row = {"error": traceback.format_exc()}
    row = {"name": name, "seconds": round(time.perf_counter() - start), **row}
    print(json.dumps(row), flush=True)
    return row


def _works(row: dict) -> bool:
    return "error" not in row and row["share"] > 0


def _is_silently_wrong(row: dict) -> bool:
    return "error" not in row and row["sqnr"] < WRONG and not row["warned"]


def table(rows: list[dict]) -> str:
    lines = [
        "| Library | Model | Weights | Works | int8 share | SQNR | Warns |",
        "|---|---|---|---|--:|--:|---|",
    ]
    for row in rows:
        family, cells = FAMILIES[row["name"]], ["no", "", "", ""]
        if _works(row):
            works = f"in {row['parts']} parts" if row["parts"] else "whole"
            cells = [
                works,
                f"{row['share']:.0%}",
                f"{row['sqnr']:.1f} dB",
                "yes" if row["warned"] else "",
            ]
        weights = "trained" if family.trained else "random"
        lines.append(f"| {' | '.join([family.library, row['name'], weights, *cells])} |")
    works, silent = sum(map(_works, rows)), sum(map(_is_silently_wrong, rows))
    low = sum(_works(row) and row["sqnr"] < WRONG for row in rows)
    summary = (
        f"{works} of {len(rows)} work. {low} are below {WRONG:.0f} dB, "
        f"{silent} of them without a warning."
    )
    return "\n".join([summary, "", *lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patterns of model or library names")
    parser.add_argument("--backend", default="qops", help="'eager' skips Inductor, for speed")
    arguments = parser.parse_args()
    pattern = "|".join(arguments.names)
    names = [n for n, family in FAMILIES.items() if re.search(pattern, f"{family.library} {n}")]
    # Each model gets a process of its own, forked from one that has done the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["inductor_patterns", "qops.quantizer.flow", "torchvision"])
    with context.Pool(min(os.cpu_count(), 8), maxtasksperchild=1) as pool:
        rows = pool.starmap(_attempt, [(name, arguments.backend) for name in names], chunksize=1)
    print(text := table(rows))
    if not arguments.names and arguments.backend == "qops":
        head, mark, _ = PAGE.read_text(encoding="utf-8").partition("## Results\n\n")
        PAGE.write_text(head + mark + text, encoding="utf-8")
    sys.exit(any(map(_is_silently_wrong, rows)) or sum(map(_works, rows)) < MUST_WORK * len(rows))


if __name__ == "__main__":
    main()
