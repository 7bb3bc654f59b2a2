"""Clocks for the CPU and the GPU, and peak memory."""

import ctypes
import functools
import gc
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def recycle_memory(enabled):
    """Has glibc keep freed memory mapped, as CUDA's and ONNX Runtime's allocators do.

    By default a large result is fresh memory on every call, and its page faults take longer than
    a kernel or a copy does, which pulls every ratio towards 1.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0 if enabled else 2**16)
    mallopt(_M_MMAP_THRESHOLD, 2**17)
    mallopt(_M_TRIM_THRESHOLD, -1 if enabled else 2**17)


def host_seconds(function, budget):
    """The fastest call in about `budget` seconds, on warm caches. Short calls are batched."""

    def sample(calls):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    deadline = time.perf_counter() + budget
    calls = max(1, int(3e-4 / sample(1)))
    best = sample(calls)
    while time.perf_counter() < deadline:
        best = min(best, sample(calls))
    return best


@functools.cache
def _ballast():
    return torch.ones(2**28, device="cuda")


def cuda_seconds(function, budget):
    """The median time between events around a call, on a flushed L2 cache."""

    def sample():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Reading a gigabyte evicts the cache, and keeps the GPU busy while Python launches.
        _ballast().sum()
        start.record()
        function()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    sample()
    deadline = time.perf_counter() + budget
    samples = [sample() for _ in range(3)]
    while time.perf_counter() < deadline:
        samples.append(sample())
    return statistics.median(samples)


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(function, device):
    """The most memory that a warm call holds at once, beyond its inputs and weights."""
    function()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before

    @torch.no_grad()
    def resident_growth(threads):
        torch.set_num_threads(threads)
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        before = _status_bytes("VmRSS")
        function()
        return _status_bytes("VmHWM") - before

    # A new thread has no freed memory to reuse and no scratch buffers yet, so both are counted.
    gc.collect()  # What it freed during the call would hide as much.
    recycle_memory(False)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(resident_growth, torch.get_num_threads()).result()
    finally:
        recycle_memory(True)
