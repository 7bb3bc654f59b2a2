"""Runs each benchmark on one and two CPU threads, and on CUDA where there is one."""

import contextlib
import os
import re
from pathlib import Path

import pytest
import torch

from bench import store, timing
from bench.harness import Bench
from bench.turns import Turns
from tests import simulator

THREADS = {"1 thread": 1, "2 threads": 2}
TARGETS = [pytest.param(target, id=f"cpu{threads}") for target, threads in THREADS.items()]
TARGETS.append(pytest.param("CUDA", id="cuda", marks=pytest.mark.cuda))

# A run on a GPU may be cut, so what its targets are set for comes first, one of each kind ahead
# of the others. These are patterns of test ids.
MOST_VALUABLE = (
    r"test_trained",
    r"test_shuffle\[cuda-shuffle-shape[02]-|test_(nearest|bilinear)\[cuda-shape[01]-",
    r"test_conv_relu",
    r"test_time\[cuda-(edsr|unet|compact)",
    r"test_(shuffle|upsample|cat|call)\.py",
    r"test_time",
    r"test_(gemm|pointwise|pool)\.py",
    r"",
)


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default=store.DIRECTORY, help="where figures go")
    parser.addoption("--trained", type=Path, help="holds the clones NTIRE2024_ESR and IMDN")
    parser.addoption("--rehearse", action="store_true", help="simulate the GPU, and time nothing")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on the GPU and needs no native build")
    # On the GPU, `Bench` times its rounds itself.
    config.addinivalue_line("filterwarnings", "ignore:Benchmark fixture was not used")
    config.option.benchmark_timer = "bench.harness.stopwatch"


def pytest_collection_modifyitems(config, items):
    def rank(item):
        return [bool(re.search(each, item.nodeid)) for each in MOST_VALUABLE].index(True)

    items.sort(key=rank)
    if not (torch.cuda.is_available() or config.getoption("rehearse")):
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def turns(tmp_path_factory):
    # Each of xdist's workers has a folder of its own in the run's.
    with contextlib.closing(Turns(tmp_path_factory.getbasetemp().parent)) as turns:
        turns.enter()
        yield turns


@pytest.fixture(params=TARGETS)
def bench(request, benchmark, monkeypatch, turns):
    for variable in ("TRITON_INTERPRET", "QOPS_MAX_ISA", "QOPS_KERNEL"):
        if variable in os.environ:
            pytest.exit(f"{variable} would spoil this machine's results", returncode=2)
    threads = torch.get_num_threads()
    torch.set_num_threads(THREADS.get(request.param, threads))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    timing.recycle_memory(True)
    torch.manual_seed(0)
    # Past eight variants of one function, Dynamo would stop compiling it.
    torch.compiler.reset()
    rehearses = request.config.getoption("rehearse") and request.param == "CUDA"
    device = torch.device("cpu" if request.param in THREADS or rehearses else "cuda")
    with torch.no_grad(), simulator.simulating("sm_90") if rehearses else contextlib.nullcontext():
        results = request.config.getoption("results")
        yield Bench(benchmark, device, request.param, results, turns, rehearses)
    torch.set_num_threads(threads)
