"""One config for each op that the delegate runs: which chains become that op, and when."""

from collections.abc import Sequence
from typing import Any, ClassVar, final

from executorch.exir.backend.canonical_partitioners.config_partitioner import PartitionerConfig
from torch.export import ExportedProgram
from torch.fx import Node

from inductor_patterns.nodes import Declined, require, values
from inductor_patterns.targets import RESIZES, aten
from partition import blob
from partition.graphs import constant_ancestors, constant_inputs, unwrapped
from qops.ops.conv import CONV2D
from qops.ops.gemm import GEMM
from qops.ops.schema import Op
from qops.ops.shuffle import PIXEL_SHUFFLE, PIXEL_UNSHUFFLE
from qops.ops.upsample import UPSAMPLE
from qops.ops.values import Epilogue, QParams, QTensor


class QopsConfig(PartitionerConfig):
    """Takes the fused op `op`, which the patterns of the ATen ops `replaces` make."""

    op: ClassVar[Op]
    replaces: ClassVar[Sequence[Any]]

    @property
    def target_name(self) -> str:
        return f"{self.op.name}.default"

    def check(self, **arguments: Any) -> None:
        """Raises `Declined` to leave a chain alone. It gets the op's arguments, as fake tensors."""

    @final
    def accept(self, arguments: list[Any]) -> None:
        blob.check(self.op, arguments)
        self.check(**dict(zip(self.op.parameters, arguments, strict=True)))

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
    replaces = (aten.pixel_shuffle.default,)


class PixelUnshuffleConfig(QopsConfig):
    op = PIXEL_UNSHUFFLE
    replaces = (aten.pixel_unshuffle.default,)


class UpsampleConfig(QopsConfig):
    op = UPSAMPLE
    replaces = tuple(RESIZES)


class GemmConfig(QopsConfig):
    op = GEMM
    replaces = (aten.linear.default, aten.matmul.default, aten.addmm.default)


def _xnnpack_runs_in_int8(epilogue: Epilogue, out: QParams) -> bool:
    """It needs a q straight after the product, or after a clamp that follows it."""
    plain = epilogue.residual is None and epilogue.gain == 1
    return plain and epilogue.activation in ("none", "relu", "hardtanh") and not out.is_float


class Conv2dConfig(QopsConfig):
    """Takes every convolution if `general`, and otherwise leaves some to XNNPACK."""

    op = CONV2D
    replaces = (aten.conv2d.default, aten.convolution.default)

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


def default_configs() -> list[QopsConfig]:
    return [
        PixelShuffleConfig(),
        PixelUnshuffleConfig(),
        UpsampleConfig(),
        GemmConfig(),
        Conv2dConfig(),
    ]
