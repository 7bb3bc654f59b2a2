"""Times tiles on this GPU, and saves the fastest in its table."""

import argparse
import dataclasses
import json
import runpy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qops.spec.tuning import announce_new_tiles, autotuning
from qops.triton import devices, tuning
from qops.triton.tools.cases import CASES


def _with_memory(value: Any, device: torch.device) -> Any:
    """`value` with random data in place of its meta tensors. Zero points are 0."""
    if isinstance(value, Tensor):
        data = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        if data.is_floating_point():
            return data.uniform_(0.001, 0.002)
        return data.random_(128) if data.element_size() == 1 else data.zero_()
    if isinstance(value, list | tuple):
        return type(value)(_with_memory(item, device) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {name: _with_memory(field, device) for name, field in vars(value).items()}
        return dataclasses.replace(value, **fields)
    return value


def _run_cases(device: torch.device) -> None:
    # The 64-bit cases only repeat other calls on gigabytes of data.
    for name in (name for name in CASES if "64-bit" not in name):
        print(name, flush=True)
        _with_memory(CASES[name], device)()


def _run_script(command: Sequence[str]) -> None:
    sys.argv = list(command)
    runpy.run_path(command[0], run_name="__main__")


def tune(work: Callable[[], None], device: torch.device) -> None:
    """Times every launch of `work` afresh. Other entries of the table stay."""
    architecture = devices.architecture(device)
    path, saved = tuning.table_path(architecture), tuning.read_table(architecture)
    path.parent.mkdir(parents=True, exist_ok=True)
    entries = tuning.table(architecture)
    entries.clear()
    announce_new_tiles()
    try:
        with autotuning():
            work()
    finally:
        # An interrupted run keeps what it has measured.
        measured = len(entries)
        entries.update(saved | entries)
        announce_new_tiles()
        if measured:
            path.write_text(json.dumps(entries, indent=1, sort_keys=True) + "\n")
        print(f"Tuned {measured} launches for {path}")


def main(given: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("qops tune", description=__doc__)
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        help="a Python script and its arguments, whose calls are tuned instead of typical ones",
    )
    script = parser.parse_args(given).script
    if not torch.cuda.is_available():
        parser.error("tuning needs a CUDA device")
    device = torch.device("cuda", torch.cuda.current_device())
    tune(lambda: _run_script(script) if script else _run_cases(device), device)
