"""Autotuning: a table for each GPU architecture, whose entries override the heuristic's tiles."""

import functools
import json
import os
import statistics
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from qops.spec.gpus import is_capturing
from qops.spec.tuning import AUTOTUNE, announce_new_tiles
from qops.triton import devices, tiles
from qops.triton.codes import Input
from qops.triton.launch import launch, recording
from qops.triton.tiles import Extent, Tile


def _gpu_milliseconds(run: Callable[[], None]) -> float:
    """The median time between events around `run`, on a flushed L2 cache."""
    run()
    ballast = torch.empty(2**26, dtype=torch.int32, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(15)]
    for start, end in events:
        # One pass flushes the cache. The others keep the GPU busy while Python launches `run`.
        for _ in range(6):
            ballast.zero_()
        start.record()
        run()
        end.record()
    end.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


# Times a launch, by the type of its device. The interpreter has no timer, so it is never tuned.
TIMERS: dict[str, Callable[[Callable[[], None]], float]] = {"cuda": _gpu_milliseconds}


def table_path(architecture: int) -> Path:
    folder = os.environ.get("QOPS_TILE_TABLES") or Path(__file__).parent / "tables"
    return Path(folder) / f"sm_{architecture}.json"


def read_table(architecture: int) -> dict[str, str]:
    """The name of a tile for each bucket of calls."""
    path = table_path(architecture)
    try:
        entries = json.loads(path.read_text()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not a table of tiles: {error}") from None
    if not isinstance(entries, dict) or not all(isinstance(v, str) for v in entries.values()):
        raise ValueError(f"{path} is not a table of tiles: it must map strings to strings")
    return entries


table = functools.cache(read_table)


@functools.lru_cache(maxsize=4096)
def _bucket(kernel: str, x: torch.dtype, out: torch.dtype, extent: Extent, tile: Tile) -> str:
    """The table's key for a call, in which sizes are rounded up to powers of two.

    The key includes the heuristic's tile, so that calls which share it have the same candidates.
    """
    sizes = "x".join(str(1 << (size - 1).bit_length()) for size in extent if size)
    types = f"{x} to {out}".replace("torch.", "")
    return f"{kernel} {types} {sizes} {tile.x_loads} {tile.weight_loads} {tile.name}"


def _time(run: Callable[[Tile], None], out: Tensor, tile: Tile) -> float:
    try:
        # A nested recording keeps the trial launches out of the op's own recording.
        with torch.cuda.device(out.get_device()), recording():
            return TIMERS[out.device.type](functools.partial(run, tile))
    except OutOfResources:
        return float("inf")


def _may_search(out: Tensor) -> bool:
    if not AUTOTUNE.get() or out.device.type not in TIMERS:
        return False
    # Timing waits for the GPU, which a CUDA graph cannot record.
    return not is_capturing(out)


def run_tuned(
    kernel: str,
    extent: Extent,
    choices: Sequence[Tile],
    x: torch.dtype,
    out: Tensor,
    run: Callable[[Tile], None],
) -> None:
    """Runs with the first of `choices`, unless the table holds a faster one.

    `run` must give the same result each time, whatever its tile.
    """
    architecture, tile = devices.architecture(out.device), choices[0]
    entries, searches = table(architecture), _may_search(out)
    if entries or searches:
        bucket = _bucket(kernel, x, out.dtype, extent, tile)
        if searches and bucket not in entries:
            entries[bucket] = min(choices, key=functools.partial(_time, run, out)).name
            announce_new_tiles()
        name, named = entries.get(bucket, tile.name), {each.name: each for each in choices}
        if name not in named:
            path = table_path(architecture)
            warnings.warn(f"{path} names an unknown tile, {name}; tune again", stacklevel=1)
        tile = named.get(name, tile)
    run(tile)


def launch_tuned(
    kernel: Any, extent: Extent, tile: Tile, out: Tensor, x: Input, *arguments: Any
) -> None:
    """One launch over `extent`, with `tile` or one like it. No argument may depend on the tile."""

    def run(chosen: Tile) -> None:
        programs = extent.batches * chosen.programs(extent.rows, extent.columns)
        launch(kernel, programs, chosen, out.device, x, *arguments)

    run_tuned(kernel.__name__.strip("_"), extent, tiles.like(tile), x.view.data.dtype, out, run)
