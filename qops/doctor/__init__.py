"""Checks and times qops on this machine, and prints a block for a bug report."""

import importlib.metadata
import platform
import warnings
from collections.abc import Callable

import torch

from qops.doctor import checks, speed
from qops.native import library
from qops.spec.gpus import why_no_kernels

_PACKAGES = ("qops", "torch", "triton", "torchao", "executorch", "numpy")


def _versions() -> str:
    found = (each for name in _PACKAGES for each in importlib.metadata.distributions(name=name))
    return ", ".join(dict.fromkeys(f"{each.name} {each.version}" for each in found))


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{library.supported_isas()[-1]} kernels, {torch.get_num_threads()} threads"
    gpu = torch.cuda.get_device_properties(device)
    kind = f"sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors"
    return f"{gpu.name}, {kind}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"


def _report(name: str, find: Callable[[], str | None]) -> bool:
    """Prints what `find` returns or raises, and returns whether it succeeded."""
    try:
        line, is_fine = find(), True
    except Exception as error:  # Compilers and drivers raise errors of many types.
        reason = next(iter(str(error).strip().splitlines()), "")[:200]
        kind = "WRONG" if isinstance(error, checks.Wrong) else f"FAILED, {type(error).__name__}"
        line, is_fine = f"{kind}: {reason}", False
    print(f"{name:<24}{line or 'ok'}", flush=True)
    return is_fine


def examine(device: torch.device, times: bool = True) -> bool:
    """Prints each check on `device`, and each timing if `times`. Returns whether all passed."""
    steps = {name: lambda check=check: check(device) for name, check in checks.CHECKS.items()}
    if times:
        steps |= {name: lambda time=time: time(device) for name, time in speed.TIMINGS.items()}
    with torch.no_grad(), warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        outcomes = [_report(f"  {name}", step) for name, step in steps.items()]
    return all(outcomes)


def main() -> int:
    """Prints the report, and returns the exit status: 1 if anything was wrong, and otherwise 0."""
    print(f"```\nPython {platform.python_version()} on {platform.platform()}\n{_versions()}")
    devices, is_fine = [torch.device("cpu")], True
    if torch.cuda.is_available():
        devices.append(torch.device("cuda", torch.cuda.current_device()))
    for device in devices:
        is_there = _report(device.type.upper(), lambda device=device: _describe(device))  # type: ignore[misc]
        if reason := why_no_kernels(device):
            print(f"  Models run as stock PyTorch here: {reason}")
        else:
            is_fine &= is_there and examine(device)
    print("" if len(devices) > 1 else f"{'CUDA':<24}none\n", end="```\n")
    return int(not is_fine)
