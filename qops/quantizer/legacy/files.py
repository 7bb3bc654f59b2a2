"""Reads the files and pickles of formats 1 and 2, which hold q/dq graphs and no recipe."""

import re
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from qops.graphs.nodes import packet
from qops.quantizer.graph import names
from qops.quantizer.graph.marks import CHANGING, GAINS, MODULES
from qops.quantizer.legacy import graphs
from qops.quantizer.legacy.graphs import INDICES, Product, ungained, unrounded
from qops.quantizer.options import Options
from qops.quantizer.recipe import Layer, Uses, along, joined, times_inputs
from qops.quantizer.runtime.part import Setup
from qops.quantizer.storage import allowed, records
from qops.quantizer.storage.encoding import Decoder, require_held
from qops.quantizer.storage.records import Contents
from qops.quantizer.tracing.trace import Trace

# Matches the names of tensors that quantization created, which the float model does not have.
GENERATED = re.compile(
    r"_frozen_param\d+|_scale_\d+|_zero_point_\d+|qops_gains_\d+|(.*\.)?lifted_tensor_\d+"
    r"|(?P<op>conv(_transpose)?[123]d|linear)(_(?P<count>\d+))?_(?P<role>weight|bias)_*"
)


class OldDecoder(Decoder):
    """Also accepts the no-op functions and the `meta` keys of graphs in formats 1 and 2."""

    functions: ClassVar[dict[str, Any]] = {"unrounded": unrounded, "ungained": ungained}
    kept_meta: ClassVar[tuple[str, ...]] = (MODULES, GAINS, INDICES)


def _spare(
    held: dict[str, Tensor],
    values: Any,
    scales: Any = None,
    axis: int = 0,
    factor: Any = None,
    gains: Any = None,
    output_gains: Any = None,
) -> Tensor:
    """Rebuilds a float tensor that the graphs do not read, from its entry in a file's "spares".

    A string argument names a tensor in `held`. With `scales`, `values` are codes to dequantize. The
    gains that were folded into the tensor are taken out again.
    """
    values, scales = (held[each] if isinstance(each, str) else each for each in (values, scales))
    if scales is None:
        return values if output_gains is None else values / held[output_gains]
    scales = (
        scales
        * (1 if factor is None else factor)
        / (1 if output_gains is None else held[output_gains])
    )
    weight = (values * along(axis, scales, values.ndim)).contiguous()
    return weight if gains is None else times_inputs(weight, held[gains])


def _own_layers(
    record: dict[str, Any], products: list[Product]
) -> tuple[dict[str, Layer], dict[Any, str]]:
    """Finds the quantized weights that replace the model's own.

    Returns them by weight name, and a lookup of that name by either the stored name of the codes or
    `(names.kind(op), shape)`.
    """
    by_source = {each.source: each for each in reversed(products)}
    held, made = record["tensors"], dict[str, Layer]()
    layers, named = dict[str, Layer](), dict[Any, str]()
    for name, (values, scales, axis, factor, *_) in record["spares"].items():
        if not isinstance(values, str) or scales is None:
            continue
        if product := by_source.get(values):
            layer = (
                product.layer
                if factor is None
                else graphs.divided(product.layer, 1 / factor.where(factor != 0, 1))
            )
            named.setdefault((names.kind(product.node), layer.shape), name)
        else:  # An LSTM's weight, which has no dequantize since the op takes the codes.
            layer = Layer(held[values], held[scales], axis)
        layers[name] = made.setdefault(values, layer)
        named.setdefault(values, name)
    return layers, named


def _add_part(contents: Contents, path: str, record: dict[str, Any]) -> None:
    """Converts the stored part at `path`, and adds its layers, tensors and traces to `contents`."""
    held, dtype = record["tensors"], record["dtype"]
    for trace in record["traces"]:
        require_held(trace["graph"], held | trace["own"])
    stripped = [graphs.strip(trace["graph"], held | trace["own"]) for trace in record["traces"]]
    layers, named = _own_layers(record, [p for each in stripped for p in each.products])
    floats = {n: _spare(held, *fields) for n, fields in record["spares"].items() if n not in layers}
    floats |= {
        n: t for n, t in held.items() if n in record["parameters"] or not GENERATED.fullmatch(n)
    }

    def name_of(product: Product) -> str | None:
        # A layer that is called twice has separate codes for each call, so it is also looked up by
        # its module, op and shape.
        is_shared = packet(product.node) in graphs.FOLDS_INTO
        key = names.kind(product.node), product.layer.shape
        return named.get(product.source) or (named.get(key) if is_shared else None)

    uses: Uses = {}
    traces = []
    for found, stored in zip(stripped, record["traces"], strict=True):
        form = records.form_from(stored)
        graph, constants = graphs.finish(found, name_of, layers, uses, form, record["stack"])
        traces.append(rigid_trace(graph, constants, form, stored["outputs"], floats))
    signature = records.signature_from(record["signature"])
    contents.setups[path] = Setup(
        traces, uses, record["stack"], {}, signature, None, record["stale"]
    )
    contents.layers |= {joined(path, name): layer for name, layer in layers.items()}
    contents.dtypes |= {joined(path, name): dtype for name in layers}
    contents.tensors |= {
        joined(path, n): t.to(dtype) if t.is_floating_point() else t for n, t in floats.items()
    }
    contents.parameters += [joined(path, name) for name in record["parameters"]]
    if not path:
        contents.attributes = record["attributes"]
    if options := record.get("options"):
        contents.options = Options(options["skip"], sizes=options["sizes"], **options["quantizer"])


def rigid_trace(
    graph: torch.fx.Graph, constants: dict[str, Any], form: Any, outputs: Any, floats: Any
) -> Trace:
    """Wraps a converted graph as a `Trace` that is tied to these weights (`is_rigid`).

    The trace keeps its own constants, but shares with the model the buffers that it writes to.
    """
    changing = {n.target for n in graph.find_nodes(op="get_attr") if CHANGING in n.meta}
    constants = {n: t for n, t in constants.items() if not (n in changing and n in floats)}
    form = replace(
        form, writes_inputs=any(CHANGING in n.meta for n in graph.find_nodes(op="placeholder"))
    )
    return Trace(graph, constants, form, outputs, is_rigid=True)


def convert(parts: dict[str, Any], floats: dict[str, Tensor]) -> Contents:
    """Converts the stored `parts`, by path. `floats` are the tensors outside any part."""
    contents = Contents(tensors={name: t for name, t in floats.items() if name != "_precision"})
    for path, record in parts.items():
        _add_part(contents, path, record)
    for name in (*contents.tensors, *contents.layers):
        allowed.name(name, dotted=True)
    return contents


def read(body: Any, tensors: list[Tensor]) -> Contents:
    record = OldDecoder(tensors).value(body)
    return convert(record["parts"], record["floats"])
