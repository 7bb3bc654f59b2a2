"""A float graph of one module, with what must hold for it to stand for the module's code."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph

from qops.quantizer.tracing.signature import Form
from qops.quantizer.tracing.snapshot import Reads


@dataclass(frozen=True, eq=False)
class Trace:
    """It holds no weight and no rounding, so it serves any recipe for its architecture.

    Attributes:
        graph: In float32. It reads the module's parameters and buffers by their names.
        constants: The other tensors and the subgraphs that it reads.
        outputs: The structure of the module's result.
        reads: The attributes that the module's code read, or None if it may have been any.
        dtypes: By position, the results that have this dtype in any precision. Other float32
            results follow the model's.
        channels_last: The results that are channels-last when the images that go in are.
        examples: Export's fake tensors for the inputs and the costly ops, by their names. They
            spare the first fusing most of its time, and are then dropped.
        is_calibrated: Calibration has seen its values, so they take all of the recipe's roundings.
        is_spare: It runs only where the module's own code is not at hand.
        is_rigid: Its constants were worked out from one set of weights, or the user has edited it.
    """

    graph: Graph
    constants: dict[str, Any]
    form: Form
    outputs: Any
    reads: Reads | None = None
    dtypes: dict[int, torch.dtype] = field(default_factory=dict)
    channels_last: list[int] = field(default_factory=list)
    is_calibrated: bool = True
    is_spare: bool = False
    is_rigid: bool = False
    examples: dict[str, Any] = field(default_factory=dict)

    def constant(self, name: str, device: torch.device) -> Any:
        """A tensor with no dimensions stays where it is, since ops on any device take it."""
        value = self.constants[name]
        return value.to(device) if torch.is_tensor(value) and value.ndim else value

    def __deepcopy__(self, memo: Any) -> "Trace":
        return self
