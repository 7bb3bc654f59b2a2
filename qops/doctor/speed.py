"""Times a pixel shuffle against a plain copy, and a quantized upscaler against its float model."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import qops
from qops.doctor import checks


def _seconds(call: Callable[[], Any], device: torch.device) -> float:
    """The median time of `call`. A GPU replays a CUDA graph, so that Python's time is left out."""
    call()
    repeats = 1
    if device.type == "cuda":
        graph, repeats = torch.cuda.CUDAGraph(), 10
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                call()

        def call() -> None:
            graph.replay()
            torch.cuda.synchronize()

    def once() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) / repeats

    return statistics.median(once() for _ in range(9))


def _shuffle(device: torch.device) -> str:
    # The tensor is large, so that the timing shows bandwidth rather than the cost of a call.
    shape = 32 if device.type == "cuda" else 2, 64, 270, 480
    x = qops.QTensor(torch.randint(128, shape, dtype=torch.int8, device=device), checks.CODES)
    ours = _seconds(partial(qops.pixel_shuffle, x, 2, out=checks.CODES), device)
    share = _seconds(x.data.clone, device) / ours
    return f"{2e-9 * x.data.numel() / ours:.0f} GB/s, {share:.0%} of a copy's"


def _upscaler(device: torch.device) -> str:
    dtype, size = (torch.half, (720, 1280)) if device.type == "cuda" else (torch.float, (180, 320))
    model, quantized = (each.to(device, dtype) for each in checks.upscaler())
    x, form = torch.rand(1, 3, *size, dtype=dtype, device=device), torch.channels_last
    ours = _seconds(partial(quantized, x), device)
    theirs = partial(model.to(memory_format=form), x.contiguous(memory_format=form))
    peer = f"{_seconds(theirs, device) / ours:.1f}× as fast as eager {str(dtype)[6:]}"
    return f"{1e3 * ours:.2f} ms for {size[0]}×{size[1]}, {peer}, with random weights"


TIMINGS = {"speed of a shuffle": _shuffle, "speed of an upscaler": _upscaler}
