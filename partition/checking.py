"""Compares a `.pte` file with the model that it was exported from."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from executorch.exir._serialize import _deserialize_pte_binary

from inductor_patterns.internals import tree_leaves
from partition.runtime import load_runtime
from qops.quantizer import closeness
from qops.quantizer.copies import cloned, eval_copy
from qops.routes import unfused


def _require_exported_order(data: bytes, method: str, inputs: list[Any]) -> None:
    """Checks the inputs' dim orders, since the runtime reads their bytes and ignores strides."""
    plans = {plan.name: plan for plan in _deserialize_pte_binary(data).program.execution_plan}
    if method not in plans:
        raise ValueError(f"method must be one of {sorted(plans)}, got {method!r}")
    wanted = [plans[method].values[index].val for index in plans[method].inputs]
    if len(wanted) != len(inputs):
        raise ValueError(f"the program takes {len(wanted)} inputs, but got {len(inputs)}")
    for index, (spec, given) in enumerate(zip(wanted, inputs, strict=True)):
        order = list(getattr(spec, "dim_order", ()))
        if order and not (given.ndim == len(order) and given.permute(order).is_contiguous()):
            raise ValueError(f"input {index} must have the dim order {order}, as it had at export")


def check(
    pte: bytes | str | os.PathLike[str],
    model: Callable[..., Any],
    *inputs: Any,
    sqnr: float = closeness.FAR_OFF,
    method: str = "forward",
) -> float:
    """Runs a `.pte` program and its source model on the same inputs, and compares the results.

    This calls `load_runtime`, so its first use needs a C++ compiler.

    Args:
        pte: The program's bytes, or its path.
        model: The model to compare with, float or quantized. A quantized one runs unfused.
        *inputs: The model's arguments, in the memory formats that they had at export.
        sqnr: The lowest signal-to-quantization-noise ratio, in dB, that a float result may have.
        method: The name of the program's method to run.

    Returns:
        The SQNR of the program's worst float result in dB, or infinity if it has none.

    Raises:
        AssertionError: A result has the wrong shape, a float result is below `sqnr` or has channels
            below 6 dB, or an integer result differs in too many values.
        ValueError: The program has no such method, or the number of inputs or their dim orders do
            not match it.
    """
    load_runtime()
    from executorch.runtime import Runtime  # Imported late: lowering does not need it.

    data = Path(pte).read_bytes() if isinstance(pte, str | os.PathLike) else bytes(pte)
    _require_exported_order(data, method, flat := tree_leaves(inputs))
    program = Runtime.get().load_program(data)
    found = cloned(list(program.load_method(method).execute(cloned(flat))))
    with torch.no_grad(), unfused():
        model = eval_copy(model) if isinstance(model, torch.nn.Module) else model
        expected = tree_leaves(model(*cloned(inputs)))
    # Inputs that the model writes to come first among a program's results.
    found = found[max(len(found) - len(expected), 0) :]
    if faults := closeness.faults([expected], [found], sqnr):
        raise AssertionError(f"the program differs from the model: {'; '.join(faults)}")
    pairs = closeness.paired([expected], [found]).values()
    return min((closeness.sqnr(p) for p in pairs if p[0][0].is_floating_point()), default=torch.inf)
