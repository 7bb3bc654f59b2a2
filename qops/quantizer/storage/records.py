"""Converts a quantized model's `Contents` to and from the record that files and pickles store."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from qops.quantizer.options import Options
from qops.quantizer.recipe import Layer
from qops.quantizer.runtime.part import Setup
from qops.quantizer.runtime.stored import ROLES
from qops.quantizer.storage import allowed
from qops.quantizer.storage.encoding import require_held
from qops.quantizer.storage.recipes import Packer, Unpacker
from qops.quantizer.tracing.program import Program
from qops.quantizer.tracing.signature import PLAIN, Form, Like
from qops.quantizer.tracing.trace import Trace

_Parameter = inspect.Parameter
_KINDS: Any = type(_Parameter.KEYWORD_ONLY)
_FLAGS = ("is_calibrated", "is_spare", "is_rigid")


@dataclass
class Contents:
    """Everything in a quantized model except its code. Names are paths from the model's root.

    Attributes:
        layers: The quantized weights.
        dtypes: The dtype of the float weight that each of those replaces.
        tensors: The other parameters and buffers.
        parameters: The names in `tensors` that are parameters.
        loose: The tensors that modules hold as plain attributes.
        setups: The `Setup` of each traced module, always with its `signature`.
        digests: For each traced module, a hash of the attributes that its traces read, if known.
        attributes: The root module's public attributes that are plain values.
        options: The options of `quantize`, if known.
    """

    layers: dict[str, Layer] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)
    loose: dict[str, Tensor] = field(default_factory=dict)
    setups: dict[str, Setup] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    options: Options | None = None


def is_plain(value: Any) -> bool:
    """Whether `value` is a number, a string or None, or a nested list or tuple of those."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return type(value) in PLAIN


def signature_from(rows: list[Any]) -> inspect.Signature:
    """Rebuilds the signature of a `forward` from its stored rows."""

    def parameter(name: str, kind: str, optional: bool, default: list[Any]) -> inspect.Parameter:
        # A default that is not a plain value is not stored. The graph has it built in, and `...`
        # only marks the parameter as optional.
        value = default[0] if default else ... if optional else _Parameter.empty
        return _Parameter(name, _KINDS[kind], default=value)

    return inspect.Signature([parameter(*row) for row in rows])


def form_from(record: dict[str, Any]) -> Form:
    """Rebuilds the `Form` of a stored trace."""
    inputs = {n: Like(*v) if isinstance(v, tuple) else v for n, v in record["inputs"].items()}
    given = (record[key] for key in ("names", "positional", "structures"))
    return Form(*given, inputs, record["conditions"], record.get("writes_inputs", False))  # type: ignore[call-arg]


def _describe_trace(trace: Trace) -> dict[str, Any]:
    form = trace.form
    own = ("graph", "constants", "outputs", "reads", "dtypes", "channels_last", *_FLAGS)
    calls = ("names", "positional", "inputs", "conditions", "writes_inputs")
    record = {key: getattr(trace, key) for key in own} | {key: getattr(form, key) for key in calls}
    return record | {"structures": form.specs}


def _trace(record: dict[str, Any], held: dict[str, Any]) -> Trace:
    require_held(record["graph"], held | record["constants"])
    given = (record[key] for key in ("outputs", "reads", "dtypes", "channels_last", *_FLAGS))
    return Trace(record["graph"], record["constants"], form_from(record), *given)


def _describe_part(setup: Setup, packer: Packer) -> dict[str, Any]:
    assert setup.signature is not None
    return {
        "traces": list(map(_describe_trace, setup.traces)),
        "uses": packer.uses(setup.uses),
        "stack": setup.stack,
        "programs": {digest: vars(program) for digest, program in setup.programs.items()},
        "signature": [
            [
                p.name,
                p.kind.name,
                p.default is not p.empty,
                [p.default] if is_plain(p.default) else [],
            ]
            for p in setup.signature.parameters.values()
        ],
        "outdated": setup.outdated,
        "is_incomplete": setup.is_incomplete,
        "is_entrance": setup.is_entrance,
    }


def describe(contents: Contents) -> dict[str, Any]:
    """Turns `contents` into a record of values that `Encoder` takes. `read` is the inverse."""
    packer, options = Packer(), contents.options
    layers = {
        name: packer.layer(layer) | {"codes": layer.codes, "scales": layer.scales}
        for name, layer in contents.layers.items()
    }
    parts = {path: _describe_part(setup, packer) for path, setup in contents.setups.items()}
    plain = ("dtypes", "tensors", "parameters", "loose", "digests", "attributes")
    return {
        **{key: getattr(contents, key) for key in plain},
        **{"layers": layers, "parts": parts, **packer.tables()},
        "options": vars(options) if options and options.is_plain else None,
    }


def _under(path: str, named: dict[str, Any]) -> dict[str, Any]:
    """The entries of `named` inside the module at `path`, with names relative to that module."""
    prefix = f"{path}." if path else ""
    return {name.removeprefix(prefix): v for name, v in named.items() if name.startswith(prefix)}


def read(record: dict[str, Any]) -> Contents:
    """Rebuilds `Contents` from a decoded record, and checks the names that its graphs read."""
    unpacker, layers, made = Unpacker(record), {}, dict[int, Layer]()
    for name, row in record["layers"].items():
        layer = unpacker.layer(row, row["codes"], row["scales"])
        layers[name] = made.setdefault(id(layer.codes), layer)  # A tied weight is one layer.
    held = record["tensors"] | {name: layer.codes for name, layer in layers.items()}
    held |= {f"{name}_{role}": layer.codes for name, layer in layers.items() for role in ROLES}
    for name in (*held, *record["loose"]):
        allowed.name(name, dotted=True)
    contents = Contents(
        layers, *(record[key] for key in ("dtypes", "tensors", "parameters", "loose"))
    )
    for path, part in record["parts"].items():
        contents.setups[path] = Setup(
            [_trace(each, _under(path, held)) for each in part["traces"]],
            unpacker.uses(part["uses"]),
            part["stack"],
            {digest: Program(**program) for digest, program in part["programs"].items()},
            signature_from(part["signature"]),
            part["outdated"],
            part["is_incomplete"],
            is_entrance=bool(part.get("is_entrance")),
        )
    options = Options(**record["options"]) if record["options"] else None
    return replace(
        contents, digests=record["digests"], attributes=record["attributes"], options=options
    )
