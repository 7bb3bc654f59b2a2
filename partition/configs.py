"""Configs, each of which says when the delegate takes one fused op.

An op that is taken whenever its pattern matches gets its config in the generated `op_configs.py`.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, final

from executorch.exir.backend.canonical_partitioners.config_partitioner import PartitionerConfig
from torch.export import ExportedProgram
from torch.fx import Node

from inductor_patterns.declining import Declined, require
from inductor_patterns.epilogue import ACTIVATIONS
from inductor_patterns.export import constant_inputs
from inductor_patterns.internals import unwrapped
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE
from partition.graphs import constant_ancestors
from qops.graphs.nodes import values
from qops.ops.conv import CONV2D
from qops.ops.families import targets_of
from qops.ops.pointwise import POINTWISE
from qops.ops.schema import Op
from qops.spec.values import BYTES, Epilogue, QParams, QTensor


class QopsConfig(PartitionerConfig):
    """Tells `QopsPartitioner` to delegate one fused op, and under which conditions.

    To narrow a config, subclass it and override `check`.

    Attributes:
        op: The fused qops op that this config delegates.
        replaces: The ATen ops whose fusion patterns the partitioner runs for this config. By
            default these are the ops that `op` declares it replaces.
    """

    op: ClassVar[Op]
    replaces: ClassVar[Sequence[Any]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "op" in vars(cls) and "replaces" not in vars(cls):
            cls.replaces = targets_of(cls.op.name)

    @property
    def target_name(self) -> str:
        return f"{self.op.name}.default"

    def check(self, **arguments: Any) -> None:
        """Decides whether to delegate one match. The default accepts every match.

        Args:
            **arguments: The fused op's arguments by name, with fake tensors in place of real ones.

        Raises:
            Declined: To leave the matched nodes to the next partitioner. The message appears in the
                partitioner's report.
        """

    @final
    def accept(self, arguments: list[Any]) -> None:
        """Raises `Declined` unless the delegate can run this call and `check` accepts it."""
        named = dict(zip(self.op.parameters, arguments, strict=True))
        given = [*named.get("parts", ()), *(v for k, v in named.items() if k != "weight")]
        operands = [each for each in given if isinstance(each, QTensor)]
        first = operands[0].data if operands else arguments[0]
        require(first.device.type == "cpu", "its input is not on the CPU")
        # Dynamic quantization is left to XNNPACK, which computes the range itself. The delegate
        # would need one of ExecuTorch's portable kernels for that.
        for each in (*(operand.qparams for operand in operands), named["out"]):
            require(
                isinstance(each.scale, int | float) and isinstance(each.zero_point, int),
                "a scale or zero point is computed at run time",
            )
        self.check(**named)

    # ExecuTorch calls this after fusion. Subclasses override `check` instead, which is also asked
    # before fusion, while the original nodes can still be left as they are.
    @final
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


class PointwiseConfig(QopsConfig):
    """Delegates `qops.pointwise`: elementwise arithmetic and activations.

    It also takes a quantize or a dequantize that no other op absorbs.
    """

    op = POINTWISE
    replaces = (*targets_of("pointwise"), *ACTIVATIONS, *QUANTIZE, *DEQUANTIZE)


def _xnnpack_runs_in_int8(x: QTensor, epilogue: Epilogue, out: QParams) -> bool:
    """XNNPACK runs a convolution in int8 only if a quantize follows it, at most after a clamp."""
    plain = epilogue.residual is None and epilogue.gain == 1
    has_bytes = x.qparams.dtype in BYTES and out.dtype in BYTES
    return plain and epilogue.activation in ("none", "relu", "hardtanh") and has_bytes


class Conv2dConfig(QopsConfig):
    """Delegates convolutions, as `qops.conv2d`.

    Args:
        general: Whether to take every convolution. If False, it takes only 1×1 convolutions with no
            stride, padding or groups, and those that XNNPACK would run in float: with 16-bit codes,
            a float result, a residual add or an activation other than a clamp. The rest are left
            to XNNPACK.
    """

    op = CONV2D

    def __init__(self, *, general: bool = False) -> None:
        self.general = general

    def check(self, **arguments: Any) -> None:
        weight: QTensor = arguments["weight"]
        epilogue = arguments["epilogue"]
        if self.general or not _xnnpack_runs_in_int8(arguments["x"], epilogue, arguments["out"]):
            return
        if arguments["shuffle"] > 1 and not epilogue.is_identity:
            return
        window = *weight.data.shape[2:], *arguments["stride"], arguments["groups"]
        require(
            max(window) == 1 and not any(arguments["padding"]),
            "general convolutions are left to XNNPACK; Conv2dConfig(general=True) takes them",
        )
