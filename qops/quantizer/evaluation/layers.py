"""The int8 layers of a q/dq graph, and the inputs that the float model gives such graphs."""

from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from qops.graphs.nodes import packet, readers
from qops.ops.lstm import LSTM
from qops.quantizer import internals
from qops.quantizer.copies import cloned
from qops.quantizer.graph import names, ops
from qops.quantizer.graph.marks import LOW_BYTE, adds_gains
from qops.quantizer.model.assembly import set_parts
from qops.quantizer.model.retracing import traces_for
from qops.quantizer.planning.chains import find_chains
from qops.quantizer.runtime.accelerator import Accelerator
from qops.quantizer.runtime.part import Part, parts_of
from qops.quantizer.tracing.signature import Call
from qops.quantizer.watching import Visit, unwatched, watched


def _gives_codes(value: Node, user: Node) -> bool:
    """Whether `user` reads `value` from a dequantize, perhaps through a change of gains."""
    source = value.all_input_nodes[0] if adds_gains(value) else value
    return packet(source) in ops.DEQUANTIZE_OPS and user in readers(value)


def _writes_codes(node: Node) -> bool:
    """Whether the chain that starts at `node` ends in a quantize or a change of gains."""
    users = readers(find_chains([node])[node][-1])
    return len(users) == 1 and (adds_gains(users[0]) or packet(users[0]) in ops.QUANTIZE_OPS)


def passes_on(node: Node) -> bool:
    """Whether `node` only views, quantizes, dequantizes or applies gains, and so is not a layer."""
    return packet(node) in (*ops.VIEWS, *ops.QUANTIZE_OPS, *ops.DEQUANTIZE_OPS) or adds_gains(node)


def int8_layers(graph: Graph) -> list[list[Node]]:
    """Each op that reads int8 data, with the ops that follow it before the next rounding."""
    heads = [
        node
        for node in graph.nodes
        if isinstance(node.target, internals.OpOverload)
        and not (passes_on(node) or LOW_BYTE in node.meta)
        and (node.target is LSTM or any(_gives_codes(a, node) for a in node.all_input_nodes))
    ]
    # A norm may read floats, and still be what writes the codes.
    heads += [n for n in graph.nodes if packet(n) in ops.NORMS and _writes_codes(n)]
    chains = find_chains(heads := sorted(set(heads)))
    inner = {node for chain in chains.values() for node in chain[1:]}
    return [chains.get(head, [head]) for head in heads if head not in inner]


def named_layers(graph: Graph) -> dict[str, list[Node]]:
    """The `int8_layers`, by the names that `compare` prints and `skip=` takes."""
    layers = int8_layers(graph)
    return dict(zip(names.layer_names(graph, layers), layers, strict=True))


def _fitting(part: Part, call: Call) -> tuple[Accelerator, list[Any]] | None:
    """The part's first accelerator whose trace serves `call`, with its inputs, or None."""
    named = part.binder.name(*call)
    found = ((each, each.form.inputs_for(part.binder, named)) for each in part.accelerators)
    return next(((each, inputs) for each, inputs in found if inputs is not None), None)


def traced_calls(
    model: nn.Module, quantized: nn.Module, visit: Visit
) -> tuple[Any, list[tuple[nn.Module, Accelerator, list[Any]]]]:
    """The float model's result, and each call of a part: its float module, trace and inputs.

    A call that fits no trace gets a spare one, which is added to `quantized`.
    """
    parts, calls, inside = parts_of(quantized), list[tuple[str, Call]](), list[str]()

    def enter(path: str, _: nn.Module, call: Call) -> None:
        if path in parts and not inside:
            inside.append(path)
            calls.append((path, cloned(call)))

    with watched(model, enter, lambda path: inside.clear() if inside == [path] else None):
        result = visit.run(model)
    for path, call in calls:
        if _fitting(part := parts[path], call) is None:
            module, setup = unwatched(model.get_submodule(path)), part.current()
            more = traces_for(module, [call], setup.stack, True)
            spares = [replace(each, is_calibrated=False, is_spare=True) for each in more]
            set_parts(quantized, {path: replace(setup, traces=[*setup.traces, *spares])}, False)
    found = [(path, _fitting(parts[path], call)) for path, call in calls]
    return result, [(model.get_submodule(path), *each) for path, each in found if each]
