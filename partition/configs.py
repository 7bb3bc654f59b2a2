"""One config for each op that the delegate runs: which chains become that op, and when."""

import platform
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, final

import torch
from executorch.exir.backend.canonical_partitioners.config_partitioner import PartitionerConfig
from torch.export import ExportedProgram
from torch.fx import Node

from inductor_patterns.epilogue import ACTIVATIONS
from inductor_patterns.export import constant_inputs
from inductor_patterns.internals import unwrapped
from inductor_patterns.nodes import Declined, require, values
from inductor_patterns.registry import PATTERNS, Pattern
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE
from partition.graphs import constant_ancestors
from qops.graphs import table
from qops.ops.attention import ATTENTION
from qops.ops.cat import CAT
from qops.ops.conv import CONV2D
from qops.ops.gemm import GEMM
from qops.ops.lookup import LOOKUP
from qops.ops.norm import GROUP_NORM, LAYER_NORM
from qops.ops.pad import PAD
from qops.ops.pointwise import POINTWISE
from qops.ops.pool import ADAPTIVE_AVG_POOL2D, POOL2D
from qops.ops.schema import Op
from qops.ops.shuffle import PIXEL_SHUFFLE, PIXEL_UNSHUFFLE
from qops.ops.upsample import UPSAMPLE
from qops.ops.values import Epilogue, QParams, QTensor

# What `platform.machine()` calls each target.
_TARGETS = {"x86_64": "x86_64", "amd64": "x86_64", "arm64": "arm64", "aarch64": "arm64"}


class QopsConfig(PartitionerConfig):
    """Takes the fused op `op`, which the patterns of the ATen ops `replaces` make."""

    op: ClassVar[Op]
    replaces: ClassVar[Sequence[Any]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "op" in vars(cls) and "replaces" not in vars(cls):
            cls.replaces = table.targets_of(cls.op.name)

    @property
    def target_name(self) -> str:
        return f"{self.op.name}.default"

    def check(self, **arguments: Any) -> None:
        """Raises `Declined` to leave a chain alone. It gets the op's arguments, as fake tensors."""

    @final
    def accept(self, arguments: list[Any]) -> None:
        named = dict(zip(self.op.parameters, arguments, strict=True))
        given = [*named.get("parts", ()), *(v for k, v in named.items() if k != "weight")]
        operands = [each for each in given if isinstance(each, QTensor)]
        first = operands[0].data if operands else arguments[0]
        require(first.device.type == "cpu", "its input is not on the CPU")
        # XNNPACK finds a dynamic range itself, whereas we would need a portable kernel for it.
        for each in (*(operand.qparams for operand in operands), named["out"]):
            require(
                isinstance(each.scale, int | float) and isinstance(each.zero_point, int),
                "a scale or zero point is computed at run time",
            )
        self.check(**named)

    @final  # By now the chain is fused. `check` is asked while it can still be left whole.
    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        if unwrapped(node.target) is not self.op.overload:
            return False
        try:
            self.accept(self.op.unpack(values(node.args)))
        except Declined:
            return False
        return True

    def get_partition(self, node: Node, ep: ExportedProgram) -> list[Node]:
        return [node, *constant_ancestors([node], constant_inputs(ep))]

    def get_original_aten(self) -> Any:
        # The ATen ops are fused before any decomposition, so only the fused op is left to keep.
        return self.op.overload


class PixelShuffleConfig(QopsConfig):
    op = PIXEL_SHUFFLE


class PixelUnshuffleConfig(QopsConfig):
    op = PIXEL_UNSHUFFLE


class UpsampleConfig(QopsConfig):
    op = UPSAMPLE


class GemmConfig(QopsConfig):
    op = GEMM


class PointwiseConfig(QopsConfig):
    op = POINTWISE
    replaces = (*table.targets_of("pointwise"), *ACTIVATIONS, *QUANTIZE, *DEQUANTIZE)


class CatConfig(QopsConfig):
    op = CAT


class Pool2dConfig(QopsConfig):
    op = POOL2D


class AdaptiveAvgPool2dConfig(QopsConfig):
    op = ADAPTIVE_AVG_POOL2D


class LayerNormConfig(QopsConfig):
    op = LAYER_NORM


class GroupNormConfig(QopsConfig):
    op = GROUP_NORM


class AttentionConfig(QopsConfig):
    op = ATTENTION


class PadConfig(QopsConfig):
    op = PAD


class LookupConfig(QopsConfig):
    op = LOOKUP


def _xnnpack_runs_in_int8(epilogue: Epilogue, out: QParams) -> bool:
    """It needs a q straight after the product, or after a clamp that follows it."""
    plain = epilogue.residual is None and epilogue.gain == 1
    return plain and epilogue.activation in ("none", "relu", "hardtanh") and not out.is_float


class Conv2dConfig(QopsConfig):
    """Takes every convolution if `general`, and otherwise leaves some to XNNPACK."""

    op = CONV2D

    def __init__(self, *, general: bool = False) -> None:
        self.general = general

    def check(self, **arguments: Any) -> None:
        weight: QTensor = arguments["weight"]
        epilogue = arguments["epilogue"]
        if self.general or not _xnnpack_runs_in_int8(epilogue, arguments["out"]):
            return
        if arguments["shuffle"] > 1 and not epilogue.is_identity:
            return
        window = *weight.data.shape[2:], *arguments["stride"], arguments["groups"]
        require(
            max(window) == 1 and not any(arguments["padding"]),
            "general convolutions are left to XNNPACK; Conv2dConfig(general=True) takes them",
        )


class _FloatResultConfig(Conv2dConfig):
    """XNNPACK would run these convolutions in float, with weights of four times the size."""

    def check(self, **arguments: Any) -> None:
        residual = arguments["epilogue"].residual
        is_float = arguments["out"].is_float or (residual is not None and residual.qparams.is_float)
        is_wide = torch.int16 in (arguments["x"].qparams.dtype, arguments["out"].dtype)
        require(is_float or is_wide, "no config takes it for this target")


def default_configs(target: str | None = None) -> list[QopsConfig]:
    """What qops runs faster than XNNPACK on "x86_64" or "arm64", by default on this machine."""
    if target is not None and target not in _TARGETS:
        raise ValueError(f"target must be 'x86_64' or 'arm64', got {target!r}")
    movers = [PixelShuffleConfig(), PixelUnshuffleConfig(), UpsampleConfig()]
    if _TARGETS.get(target or platform.machine().lower()) != "x86_64":
        return [*movers, _FloatResultConfig()]
    # The small ops keep a network in one program.
    small: list[QopsConfig] = [
        PointwiseConfig(),
        CatConfig(),
        Pool2dConfig(),
        AdaptiveAvgPool2dConfig(),
    ]
    small += [PadConfig(), LookupConfig(), LayerNormConfig(), GroupNormConfig()]
    return [*movers, GemmConfig(), Conv2dConfig(general=True), AttentionConfig(), *small]


def patterns_of(configs: Iterable[QopsConfig]) -> list[Pattern]:
    wanted = {target for config in configs for target in config.replaces}
    return [pattern for pattern in PATTERNS if wanted.intersection(pattern.targets)]
