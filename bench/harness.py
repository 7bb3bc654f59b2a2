"""Times qops beside its peers, and records the figures."""

import functools
import importlib.metadata
import math
import platform
import time
from dataclasses import dataclass
from pathlib import Path

import cpuinfo
import torch

from bench import store, timing
from bench.turns import Turns
from qops import QParams, QTensor
from qops.native import library
from qops.spec.values import CODE_RANGES

QOPS, ONNX_RUNTIME = "qops", "ONNX Runtime"
BETWEEN_LAYERS = "Between layers"
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
CODES = QParams(0.02, 64, torch.uint8)
RESCALED = QParams(0.031, 117, torch.uint8)

# Contenders take turns, so that a slow spell of the machine falls on all of them.
_ROUNDS = {"cpu": 9, "cuda": 3}
_CUDA_BATCH = 8
_PACKAGES = ("torch", "triton", "torchao", "onnxruntime", "executorch")


_elapsed = 0.0


def stopwatch():
    """pytest-benchmark's timer. It advances by what our clocks measured, CUDA events included."""
    return _elapsed


@functools.cache
def machine(device):
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            versions[package] = distribution.version
    cpu = cpuinfo.get_cpu_info()
    if device.type == "cuda":
        versions.update(cuda=torch.version.cuda, cudnn=torch.backends.cudnn.version())
        name, details = torch.cuda.get_device_name(), f"host {cpu['brand_raw']}"
    else:
        # Virtual machines give one brand to many generations.
        name = f"{cpu['brand_raw']}, family {cpu.get('family')} model {cpu.get('model')}"
        details = f"{cpu['count']} cores, {library.supported_isas()[-1]}"
    return {"name": name, "device": device.type, "details": details, "versions": versions}


def inductor(function, *arguments, **settings):
    """A call of `function` as stock `torch.compile` builds it."""
    compiled = torch.compile(function, dynamic=False, fullgraph=True, **settings)
    return lambda: compiled(*arguments)


def shape_label(tensor):
    return "×".join(map(str, tensor.shape))


@dataclass
class Bench:
    benchmark: object
    device: torch.device
    target: str
    directory: Path
    turns: Turns
    is_rehearsal: bool = False  # Of the GPU's run, on CPU tensors in the simulator.

    @property
    def on_cuda(self):
        return self.target == "CUDA"

    @property
    def batch(self):
        """A GPU takes this many times the work, to fill the chip."""
        return _CUDA_BATCH if self.on_cuda and not self.is_rehearsal else 1

    def sized(self, shape):
        """`shape`, or in a rehearsal a small one with the same channels."""
        if not self.is_rehearsal:
            return shape
        if len(shape) == 4:
            return min(shape[0], 2), shape[1], *(min(size, 12 + size % 12) for size in shape[2:])
        return *(min(size, 16) for size in shape[:-1]), shape[-1]

    def operand(self, shape, q=CODES, layout="nchw", *, grows=True):
        """Random codes. Unless it is a weight, its first dimension `grows` on a GPU."""
        low, high = CODE_RANGES[q.dtype]
        if q.dtype == torch.uint8:
            high = 127  # Without VNNI, oneDNN's sums saturate on larger ones.
        if grows:
            shape = self.sized((shape[0] * self.batch, *shape[1:]))
        codes = torch.randint(low, high + 1, shape, dtype=q.dtype, device=self.device)
        return QTensor(codes.contiguous(memory_format=LAYOUTS[layout]), q)

    def weight(self, shape):
        """Per-channel codes and a bias, scaled so that results spread over `RESCALED`."""
        size = 0.015 / torch.Size(shape[1:]).numel() ** 0.5
        scales = size * (0.5 + torch.rand(shape[0], device=self.device))
        layout = "nhwc" if len(shape) == 4 else "nchw"
        weight = self.operand(shape, QParams(scales), layout, grows=False)
        return weight, torch.randn(shape[0], device=self.device)

    def copy_of(self, size):
        return torch.randint(256, (size,), dtype=torch.uint8, device=self.device).clone

    def op(self, table, case, ours, unfused, inputs, peers=(), yardsticks=()):
        """Times `ours()` beside `unfused(*inputs)`, eager and compiled, and a copy.

        `peers` must compute the same result, and are checked. `yardsticks` do other work.
        """
        contenders = {
            QOPS: ours,
            **dict(peers),
            "Inductor": inductor(unfused, *inputs),
            "eager": lambda: unfused(*inputs),
        }
        expected = unfused(*inputs)
        for name, function in contenders.items():
            # Only that the work is the same: tests/ holds qops to its contract.
            error = torch.as_tensor(function()).float().sub_(expected).abs_().max()
            assert error <= (2 if name == ONNX_RUNTIME else 1), f"{name} is off by {error}"
        # A copy moves each byte twice, once in and once out.
        moved = sum(tensor.nbytes for tensor in (*inputs, expected))
        copy = {"copy": self.copy_of(moved // 2)}
        self.time(table, case, {QOPS: ours, **copy, **dict(yardsticks), **contenders})

    def time(self, table, case, contenders, *, budget=0.03, on_host=False):
        """Records microseconds for each call. `on_host` times launches rather than the GPU."""
        if self.is_rehearsal:
            for function in contenders.values():
                function()
            return self.record(table, case, contenders)
        clock = timing.cuda_seconds if self.on_cuda and not on_host else timing.host_seconds
        best = dict.fromkeys(contenders, float("inf"))

        def one_round():
            global _elapsed
            for name, function in contenders.items():
                seconds = clock(function, budget)
                best[name] = min(best[name], seconds)
                if name == QOPS:
                    _elapsed += seconds
                if name == ONNX_RUNTIME:
                    time.sleep(0.1)  # Its threads spin for a while, on the next one's cores.
                if self.on_cuda:
                    torch.cuda.synchronize()

        self.benchmark.group = table
        with self.turns.alone():
            if self.on_cuda:  # Under xdist, pytest-benchmark would run a single round.
                for _ in range(_ROUNDS["cuda"]):
                    one_round()
            else:
                self.benchmark.pedantic(one_round, rounds=_ROUNDS["cpu"])
            self._save(table, case, {name: seconds * 1e6 for name, seconds in best.items()})

    def record(self, table, case, figures):
        with self.turns.alone():
            self._save(table, case, figures)

    def _save(self, table, case, figures):
        key = table, case, self.target
        if self.is_rehearsal:
            # The rows show what a run would save, in a folder that no report reads.
            nothing = dict.fromkeys(figures, math.nan)
            store.record(self.directory / "rehearsal", {"name": "not measured"}, key, nothing)
        else:
            self.benchmark.extra_info.update(figures)
            store.record(self.directory, machine(self.device), key, figures)
