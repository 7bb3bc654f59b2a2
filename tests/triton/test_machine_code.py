"""What the cases compile to. After a deliberate change, save the baseline again:

qops report --save tests/triton/baseline.jsonl
"""

import functools
from pathlib import Path
from unittest import mock

import pytest
from triton.runtime.jit import JITFunction

from qops.triton.launch import INTERPRETED
from qops.triton.tools import report
from qops.triton.tools.cases import CASES, kernel_names

pytestmark = [
    pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing"),
    pytest.mark.slow,
]

BASELINE = Path(__file__).with_name("baseline.jsonl")

# The cases that no kernel can load or store in wide runs, and why.
NARROW_LOADS = {
    *("shuffle ×3 NCHW", "shuffle ×3 NHWC", "unshuffle ×3 NCHW", "nearest ×3 NCHW"),  # Gathers.
    *("shuffle ×2 RGB NHWC", "nearest ×2 RGB NHWC", "bilinear ×1.5 NCHW"),
    "bilinear ×2 NCHW",  # Eight pixels give a thread's 16 results.
    *("packing RGB", "packing OIHW", "LSTM: steps, 250 cells"),  # Unaligned rows.
    "packing a model",  # Likewise.
    *("stem 3×3 3→64", "stem 7×7 3→64", "conv 3×3 4→32", "conv 3×3 8→32"),  # Short pixels.
    *("conv 3×3 24→32", "conv 3×3 40→32"),  # Pixels that are no multiple of 16 bytes.
    "group norm: statistics",  # Few.
}
NARROW_STORES = {
    *("one column, K=64", "bf16 one column, K=64", "global average pool"),  # Few.
    *("sums of weights", "rest of a split sum", "group norm: moments"),  # Likewise.
    "group norm: statistics",
    *("depthwise 3×3", "packing RGB"),  # A word for each thread, so that it holds few weights.
    *("dynamic GEMM: range", "dynamic GEMM: parameters"),  # Scalars.
    *("quantize RGB to NHWC", "LSTM: steps, 250 cells"),  # Unaligned rows.
    "walk: shuffle + resize",  # A pixel's four halves of one row.
}
PRODUCTS = ("GEMM 4", "GEMM M", "1×1", "product", "steps", "conv", "stem", "attention")

# The most that sm_90 may take, whatever the baseline says.
LIMITS = {
    "conv 3×3 64→64": ("per_64_deep", 90),
    "depthwise 3×3": ("per_byte", 7),
    "bilinear ×2 NCHW": ("per_result_byte", 7),
    **{f"conv 3×3 {inputs}→32": ("per_64_deep", 400) for inputs in (4, 8)},
    **{f"conv 3×3 {inputs}→32": ("per_64_deep", 100) for inputs in (24, 40)},
}

# Compiling takes seconds, so each of these is left to a case that holds all of its code.
# `report --check` compiles them too.
COVERED_BY = {
    "GEMM 4096³": "GEMM 4096³, uint8",
    "LSTM: steps": "LSTM: steps, projected",
    **{
        f"bilinear ×{r} {layout}": f"bilinear ×2 {layout}"
        for r, layout in ((4, "NCHW"), (8, "NCHW"), (1.5, "NHWC"), (4, "NHWC"), (8, "NHWC"))
    },
}
ON_SM_90 = [name for name in CASES if name not in COVERED_BY]

# Other kernels take the same tiles and nearly the same instructions on both architectures.
ON_SM_86 = [
    *("bilinear ×2 NHWC", "GEMM 4096³, uint8", "fp16 1×1 256→256", "dynamic GEMM: product"),
    *("LSTM: steps", "conv 3×3 64→64", "conv 3×3 24→32", "stem 3×3 3→64"),
    "walk: gate of 46 channels",
]


def broken_rules(name, figures):
    multiplies = any(word in name for word in PRODUCTS)
    rules = {
        "has no 128-bit load": name in NARROW_LOADS or 128 in figures.load_bits,
        "has no 128-bit store": name in NARROW_STORES or 128 in figures.store_bits,
        "uses no tensor core": figures.tensor_core or not multiplies,
        "has no asynchronous copy": figures.async_copies or not multiplies or "250 cells" in name,
    }
    return [f"{name} {fault}" for fault, holds in rules.items() if not holds]


@pytest.mark.parametrize(
    ("architecture", "names"),
    [(90, [*LIMITS]), (90, [n for n in ON_SM_90 if n not in LIMITS]), (86, ON_SM_86)],
    ids=["sm_90", "sm_90, the rest", "sm_86"],
)
@pytest.mark.long(but=["sm_90"])
def test_the_rules_hold_and_nothing_is_worse_than_the_baseline(architecture, names):
    figures = report.measure(names, architecture)
    faults = [fault for name in names for fault in broken_rules(name, figures[name])]
    for name in LIMITS.keys() & names if architecture == 90 else ():
        field, most = LIMITS[name]
        if not 0 < getattr(figures[name], field) <= most:
            faults.append(f"{name} has a {field} over {most}")
    faults += report.misfits(architecture, figures)
    assert faults + report.regressions(BASELINE, architecture, figures) == []


def test_every_kernel_has_a_case():
    with mock.patch.object(JITFunction, "run", autospec=True) as run:
        for case in CASES.values():
            case()
    launched = {call.args[0].__name__ for call in run.call_args_list}
    assert launched == kernel_names()


@functools.cache
def add_figures():
    return report.measure(["add"], 90)["add"]


@pytest.mark.parametrize(
    ("field", "before", "now"),
    [
        ("instructions", 100, 111),
        ("in_loop", 0, 50),
        ("registers", 32, 40),
        ("spilled_bytes", 0, 4),
        ("load_bits", [128], [8, 128]),
        ("store_bits", [8, 128], [8, 64]),
        ("tensor_core", 12, 0),
        ("async_copies", 32, 0),
    ],
)
def test_a_regression_is_reported_and_a_gain_is_not(tmp_path, field, before, now):
    path = tmp_path / "baseline.jsonl"
    good, bad = ({"add": add_figures()._replace(**{field: value})} for value in (before, now))
    report.save(path, 90, good)
    assert report.regressions(path, 90, bad) == [
        f"add on sm_90: {field} went from {before} to {now}"
    ]
    assert report.regressions(path, 80, good) == ["add on sm_80: not in the baseline"]
    report.save(path, 90, bad)
    assert report.regressions(path, 90, good) == []


def test_a_launch_that_does_not_fit_is_reported():
    figures = {"add": add_figures()._replace(spilled_bytes=8, shared_kib=100)}
    assert report.misfits(90, {"add": add_figures()}) == []
    assert report.misfits(90, figures) == ["add on sm_90 spills 8 bytes"]
    assert report.misfits(86, figures)[1] == "add on sm_86 needs 100 KiB of shared memory, of 99"


def test_the_command_prints_a_table_and_fails_on_a_regression(tmp_path, monkeypatch, capsys):
    path = tmp_path / "baseline.jsonl"
    report.save(path, 90, {"add": add_figures()._replace(registers=8)})
    monkeypatch.setattr("sys.argv", ["report", "add", "--sm", "90", "--check", str(path)])
    with pytest.raises(SystemExit, match="add on sm_90: registers went from 8"):
        report.main()
    assert f"| add | {add_figures().instructions} |" in capsys.readouterr().out
