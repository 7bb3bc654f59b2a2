"""Times each layer of the native programs that a call runs."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qops.native import library

_CALLS = 5


@dataclass(frozen=True)
class Layer:
    """The time that one layer took in a profiled call.

    Attributes:
        module: The name of the module that the layer came from, or "" for the model itself.
        op: The name of the qops op, such as `"conv2d"`.
        seconds: The total time of this op in this module.
        kernel: The algorithm in which a convolution or a GEMM spent most of its time, such as
            `"winograd"`. It is "" for other ops.
    """

    module: str
    op: str
    seconds: float
    kernel: str = ""


@dataclass(frozen=True)
class Profile:
    """The times of one call, as `profile` returns them. It prints as a table.

    Attributes:
        layers: The layers that ran on qops's CPU kernels, in the order in which they first ran.
        seconds: The time of the whole call, including the work outside those layers.
    """

    layers: list[Layer]
    seconds: float

    def __str__(self) -> str:
        rows = [
            (each.module or "(model)", f"qops.{each.op} {each.kernel}", each.seconds)
            for each in self.layers
        ]
        rows.append(("(outside qops's layers)", "", self.seconds - sum(row[2] for row in rows)))
        width = max(len(row[0]) for row in rows)
        lines = [
            f"{module:{width}}  {op:32}{1e3 * seconds:10.3f} ms{seconds / self.seconds:7.1%}"
            for module, op, seconds in [*rows, ("(all)", "", self.seconds)]
        ]
        if not self.layers:
            lines.append("No layer ran on qops's CPU kernels. Pass the compiled, quantized model.")
        return "\n".join(lines)


def _one_call(call: Callable[[], Any]) -> Profile:
    with library.timing() as timed:
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
    kernels: dict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for op, module, kernel, taken in timed:
        kernels[module, op][kernel] += taken
    layers = [
        Layer(*key, sum(times.values()), max(times, key=lambda name: (bool(name), times[name])))
        for key, times in kernels.items()
    ]
    return Profile(layers, seconds)


def profile(model: Callable[..., Any], *inputs: Any, **keywords: Any) -> Profile:
    """Times each layer of a model that runs on qops's CPU kernels.

    It calls the model five times and keeps the fastest call.

    Args:
        model: A quantized model compiled with `backend="qops"`, or the `module()` of a program from
            `fuse`.
        *inputs: The positional arguments to call the model with.
        **keywords: The keyword arguments to call the model with.

    Returns:
        The `Profile` of the fastest call.
    """
    calls = [_one_call(lambda: model(*inputs, **keywords)) for _ in range(_CALLS)]
    return min(calls, key=lambda each: each.seconds)
