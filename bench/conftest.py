"""Runs each benchmark on one and two CPU threads, and on CUDA where there is one."""

import os
from pathlib import Path

import pytest
import torch

from bench import store, timing
from bench.harness import Bench

THREADS = {"1 thread": 1, "2 threads": 2}
TARGETS = [pytest.param(target, id=f"cpu{threads}") for target, threads in THREADS.items()]
if torch.cuda.is_available():
    TARGETS.append(pytest.param("CUDA", id="cuda", marks=pytest.mark.cuda))


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default=store.DIRECTORY, help="where figures go")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on the GPU and needs no native build")
    config.option.benchmark_timer = "bench.harness.stopwatch"


@pytest.fixture(params=TARGETS)
def bench(request, benchmark, monkeypatch):
    for variable in ("TRITON_INTERPRET", "QOPS_MAX_ISA"):
        if variable in os.environ:
            pytest.exit(f"{variable} would spoil this machine's results", returncode=2)
    threads = torch.get_num_threads()
    torch.set_num_threads(THREADS.get(request.param, threads))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    timing.recycle_memory(True)
    torch.manual_seed(0)
    # Past eight variants of one function, Dynamo would stop compiling it.
    torch.compiler.reset()
    device = torch.device("cpu" if request.param in THREADS else "cuda")
    with torch.no_grad():
        yield Bench(benchmark, device, request.param, request.config.getoption("results"))
    torch.set_num_threads(threads)
