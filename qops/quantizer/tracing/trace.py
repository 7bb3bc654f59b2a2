"""A float graph of one module, with the conditions under which it can replace the module's code."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph

from qops.quantizer.tracing.signature import Form
from qops.quantizer.tracing.snapshot import Reads


@dataclass(frozen=True, eq=False)
class Trace:
    """An exported module without weights or scales, so it serves any recipe for its architecture.

    Attributes:
        graph: The float32 graph. It reads the module's parameters and buffers by their names.
        constants: The other tensors and the subgraphs that the graph reads.
        form: The calls that the graph can serve.
        outputs: The pytree structure of the module's result.
        reads: The attributes that the module's code read, or None if that is unknown.
        dtypes: The results whose dtype does not depend on the model's precision, by position. Other
            float32 results are cast to the model's precision.
        channels_last: The positions of the results that are channels-last if the input images are.
        is_calibrated: Whether calibration has observed this graph. If not, only its layers' inputs
            and weights are quantized.
        is_spare: Whether the trace is a fallback, which runs only if the module's own code cannot,
            as in a file that is loaded without its architecture.
        is_rigid: Whether the graph is tied to one set of weights, because its constants were
            computed from them or because the user has edited it.
        examples: Export's fake tensors for the inputs and the costly ops, by node name. They save
            most of the time of the first fusion, and are then dropped.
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
        """A constant on `device`. A 0-dim tensor is not moved, since ops on any device take it."""
        value = self.constants[name]
        return value.to(device) if torch.is_tensor(value) and value.ndim else value

    def __deepcopy__(self, memo: Any) -> "Trace":
        return self
