"""A part as plain values, which files and pickles share."""

import inspect
from typing import Any

import torch
from torch import nn

from qops.quantizer.capture import take_inputs_flat
from qops.quantizer.copies import tensors
from qops.quantizer.options import Options
from qops.quantizer.result.dropin import Quantized, assemble
from qops.quantizer.result.encoding import require_held
from qops.quantizer.result.floats import Spare
from qops.quantizer.result.part import CHECKS, Part
from qops.quantizer.result.trace import Trace
from qops.quantizer.signature import PLAIN, Binder, Form, Like

_Parameter = inspect.Parameter
_KINDS: Any = type(_Parameter.KEYWORD_ONLY)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in PLAIN


def _parameter(name: str, kind: str, optional: bool, default: list[Any]) -> inspect.Parameter:
    # A default that is no plain value was built into the graph, and is known only to exist.
    value = default[0] if default else ... if optional else _Parameter.empty
    return _Parameter(name, _KINDS[kind], default=value)


def _describe_trace(trace: Trace) -> dict[str, Any]:
    form = trace.form
    return {
        "graph": trace.module.graph,
        "outputs": trace.module._out_spec,
        "own": trace.own_values(),
        "names": form.names,
        "positional": form.positional,
        "structures": form.specs,
        "inputs": form.inputs,
        "conditions": form.conditions,
    }


def _trace(record: dict[str, Any]) -> Trace:
    inputs = {n: Like(*v) if isinstance(v, tuple) else v for n, v in record["inputs"].items()}
    form = Form(
        record["names"], record["positional"], record["structures"], inputs, record["conditions"]
    )
    take_inputs_flat(record["graph"], record["outputs"])
    return Trace(record["graph"], form, record["own"])


def describe(module: Quantized) -> dict[str, Any]:
    part, held = module._qops, tensors(module)
    return {
        "traces": [_describe_trace(trace) for trace in part.traces()],
        "signature": [
            [p.name, p.kind.name, p.default is not p.empty, [p.default] * _is_plain(p.default)]
            for p in part.binder.signature.parameters.values()
        ],
        "tensors": {name: held[name] for name in part.held},
        "parameters": [name for name in part.held if isinstance(held[name], nn.Parameter)],
        "spares": {name: [*vars(spare).values()] for name, spare in part.spares.items()},
        "attributes": {
            name: value
            for name, value in vars(module).items()
            if not name.startswith("_") and _is_plain(value)
        },
        "stack": part.stack,
        "fixed": part.fixed,
        "dtype": part.dtype,
        "stale": part.stale,
        "version": part.version,
        "options": vars(part.options) if part.options and part.options.is_plain else None,
    }


def restore(record: dict[str, Any], skeleton: nn.Module | None) -> Quantized:
    held = record["tensors"]
    held |= {name: nn.Parameter(held[name], False) for name in record["parameters"]}
    for trace in record["traces"]:
        require_held(trace["graph"], held | trace["own"])
    first, *others = map(_trace, record["traces"])
    signature = inspect.Signature([_parameter(*entry) for entry in record["signature"]])
    part = Part(
        first,
        Binder(signature if skeleton is None else inspect.signature(skeleton.forward)),
        list(held),
        {name: Spare(*fields) for name, fields in record["spares"].items()},
        record["stack"],
        record["fixed"],
        next((value.device for value in held.values()), torch.device("cpu")),
        record["dtype"],
        skeleton,
        record["stale"],
        record.get("version", 1),
        Options(**record["options"]) if record.get("options") else None,
        checks=CHECKS,
    )
    module = assemble(part, held)
    part.relink(others)
    vars(module).update({n: v for n, v in record["attributes"].items() if not n.startswith("_")})
    return module
