"""The activations that an epilogue can apply.

A new one is a row here, a branch of `activate` in `qops/triton/epilogue.py`, and a case of
`activate` in `qops/native/csrc/kernels/epilogue.h`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from qops.spec.choices import choices

# Maps an ATen op's arguments after the input to fields of `Epilogue`. Returns None if those
# arguments select another activation, as gelu's `approximate` can.
Spelling = Callable[..., dict[str, Any] | None]


@dataclass(frozen=True)
class Activation:
    """An elementwise function of `x` that an epilogue can apply.

    Attributes:
        formula: What it computes, for the documentation.
        spellings: The ATen ops that compute it, by name. By default, the op of the same name.
        slope: How it uses the epilogue's `slope`. A "parameter" is required by the formula. A
            "scale" is optional and multiplies the result: where a per-channel factor cannot be
            moved ahead of the activation, this still applies it in the same kernel.
    """

    name: str
    formula: str
    spellings: Mapping[str, Spelling] | None = None
    slope: Literal["none", "scale", "parameter"] = "none"

    @property
    def aten_ops(self) -> Mapping[str, Spelling]:
        return {self.name: dict} if self.spellings is None else self.spellings


def _bounds(low: Any = 0.0, high: Any = 6.0) -> dict[str, Any]:
    return {"alpha": -math.inf if low is None else low, "beta": math.inf if high is None else high}


def _gelu(form: str) -> dict[str, Spelling]:
    return {"gelu": lambda approximate: {} if approximate == form else None}


ACTIVATIONS = (
    Activation("none", "x", {}),
    Activation("relu", "max(x, 0)"),
    Activation(
        "hardtanh", "clamp(x, alpha, beta)", {"relu6": _bounds, "hardtanh": _bounds}, "scale"
    ),
    Activation("leaky_relu", "x if x > 0 else alpha * x", {"leaky_relu": lambda a: {"alpha": a}}),
    Activation(
        "prelu", "x if x > 0 else slope * x", {"prelu": lambda s: {"slope": s}}, "parameter"
    ),
    Activation("sigmoid", "1 / (1 + exp(-x))"),
    Activation("hardsigmoid", "clamp(x + 3, 0, 6) / 6"),
    Activation("hardswish", "x * hardsigmoid(x)", slope="scale"),
    Activation("silu", "x * sigmoid(x)", slope="scale"),
    Activation("gelu", "F.gelu(x)", _gelu("none"), "scale"),
    Activation("gelu_tanh", 'F.gelu(x, approximate="tanh")', _gelu("tanh"), "scale"),
    Activation("tanh", "tanh(x)"),
)

ACTIVATION_NAMES = choices("activation", (each.name for each in ACTIVATIONS))
SCALABLE = tuple(each.name for each in ACTIVATIONS if each.slope == "scale")
SLOPE_RULE = f"slope must be given for prelu, and may be for {', '.join(SCALABLE)}"


def aten_names(activations: tuple[str, ...] = ACTIVATION_NAMES) -> list[str]:
    """The names of the ATen ops that compute any of `activations`."""
    return list({op: None for a in ACTIVATIONS if a.name in activations for op in a.aten_ops})
