"""Which configs the partitioner takes when it is given none."""

import platform
from collections.abc import Iterable
from typing import Any

import torch

from inductor_patterns.declining import require
from inductor_patterns.registry import PATTERNS, Pattern
from partition import op_configs
from partition.configs import Conv2dConfig, QopsConfig

# Maps the names that `platform.machine()` gives to our two targets.
_TARGETS = {"x86_64": "x86_64", "amd64": "x86_64", "arm64": "arm64", "aarch64": "arm64"}


class _FloatResultConfig(Conv2dConfig):
    """Takes only convolutions with a float result, a float residual or int16 activations.

    XNNPACK would run these in float, with weights of four times the size.
    """

    def check(self, **arguments: Any) -> None:
        residual = arguments["epilogue"].residual
        is_float = arguments["out"].is_float or (residual is not None and residual.qparams.is_float)
        is_wide = torch.int16 in (arguments["x"].qparams.dtype, arguments["out"].dtype)
        require(is_float or is_wide, "no config takes it for this target")


def default_configs(target: str | None = None) -> list[QopsConfig]:
    """Returns the configs that `QopsPartitioner` uses when it is given none.

    They take the ops that qops is expected to run faster than XNNPACK on the target: nearly all on
    x86-64, and on Arm mainly those that XNNPACK would run in float.

    Args:
        target: The processor that will run the program, "x86_64" or "arm64". The default is this
            machine's, where any processor but x86-64 counts as "arm64".

    Returns:
        A new list of configs, which may be edited and passed to `QopsPartitioner`.

    Raises:
        ValueError: `target` is unknown.
    """
    if target is not None and target not in _TARGETS:
        raise ValueError(f"target must be 'x86_64' or 'arm64', got {target!r}")
    processor = _TARGETS.get(target or platform.machine().lower(), "arm64")
    convolutions = Conv2dConfig(general=True) if processor == "x86_64" else _FloatResultConfig()
    others = [getattr(op_configs, name) for name in op_configs.__all__ if name != "Conv2dConfig"]
    return [convolutions, *(kind() for kind in others if processor in kind.op.delegated)]


def patterns_of(configs: Iterable[QopsConfig]) -> list[Pattern]:
    """The fusion patterns for the ATen ops that `configs` replace."""
    wanted = {target for config in configs for target in config.replaces}
    return [pattern for pattern in PATTERNS if wanted.intersection(pattern.targets)]
