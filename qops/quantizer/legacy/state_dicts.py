"""Reads the state dicts of formats 1 and 2.

They hold tensors and ranges, but not the q/dq graph that those belong to. So the float model is
traced, `legacy.planner` rebuilds that graph, and `legacy.graphs` turns it into a recipe.
"""

import copy
from collections.abc import Callable, Container, Iterator
from itertools import product
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from qops.quantizer import internals
from qops.quantizer.copies import duplicate, precision, tensors
from qops.quantizer.graph import names
from qops.quantizer.graph.marks import USES
from qops.quantizer.graph.ops import DEQUANTIZE_OPS, QUANTIZE_OPS
from qops.quantizer.legacy import graphs
from qops.quantizer.legacy.files import GENERATED, rigid_trace
from qops.quantizer.legacy.planner.rebuild import rebuild
from qops.quantizer.legacy.unfolding import Unfolding, note_sources
from qops.quantizer.options import Options
from qops.quantizer.planning.rules import custom
from qops.quantizer.process import TRACING, quiet
from qops.quantizer.recipe import LOST, Uses, joined
from qops.quantizer.runtime.part import Setup
from qops.quantizer.storage.records import Contents
from qops.quantizer.tracing import blocks
from qops.quantizer.tracing.capture import Captured, capture
from qops.quantizer.tracing.signature import Call

RANGES, VERSION_KEY = "activation_qparams", "qops_version"


def ranged_nodes(graph: Graph) -> list[torch.fx.Node]:
    """The per-tensor q and dq nodes, in the order of the rows of the `RANGES` entry.

    Each row is a scale and a zero point, or zeros for a node that was disabled.
    """
    return [
        n for n in graph.nodes if n.target in (QUANTIZE_OPS[0].default, DEQUANTIZE_OPS[0].default)
    ]


def set_ranges(graph: Graph, rows: Tensor) -> None:
    for node, (scale, zero_point) in zip(ranged_nodes(graph), rows.tolist(), strict=True):
        node.args = (node.args[0], scale, int(zero_point), *node.args[3:])
        node.target = node.target if scale else graphs.unrounded


def _by_order(keys: Any) -> dict[Any, str]:
    """Maps `(op, role, position among those)` to the name of each folded weight or bias.

    The number in a name such as `conv2d_3_weight` can differ between two traces of one model, so
    these tensors are matched by their order.
    """
    found = [m for key in keys if (m := GENERATED.fullmatch(key)) and m["op"]]
    found.sort(key=lambda match: int(match["count"] or 0))
    kinds = [(match["op"], match["role"]) for match in found]
    return {(*kind, kinds[:i].count(kind)): found[i][0] for i, kind in enumerate(kinds)}


def _values(wanted: dict[str, Any], given: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Looks up each of the tensors `wanted` in `given`, under any name that it may have there."""
    # Keys of format 1 may have the prefixes of `DataParallel` and `torch.compile`.
    for key, wrapper in product(list(given), ("module.", "_orig_mod.")):
        given.setdefault(key.removeprefix(wrapper), given[key])
    held, theirs = tensors(model), _by_order(given)
    aliases = {ours: [theirs.get(place)] for place, ours in _by_order(wanted).items()}
    found = {}
    for name, value in wanted.items():
        others = aliases.get(name) or [name, *(n for n, t in held.items() if t is held.get(name))]
        if not torch.is_tensor(value):
            found[name] = value
        elif match := next((each for each in others if each in given), None):
            found[name] = given[match].to(value.device)
    return found


def _candidates(
    module: nn.Module,
    call: Call,
    stack: names.Stack,
    options: Options,
    version: int,
    computed: Container[str],
) -> Iterator[tuple[Captured, Any, GraphModule, dict[str, Any]]]:
    """Yields each q/dq graph that a state dict of this `version` may have been taken from.

    An item is the capture, its `Sources`, the q/dq module, and the tensors that its state dict
    would hold.
    """
    exports: list[GraphModule] = []
    sizes = options.sizes_for(stack[-1][0])
    captured = capture(
        module,
        call,
        sizes,
        stack,
        lambda each: exports.append(copy.deepcopy(each)),
        drops_effects=True,
    )
    uses = {node.name: node.meta[USES] for node in captured.graph.nodes if USES in node.meta}
    # Format 1 may have left `no_grad` and `autocast` blocks in float, so both ways are tried.
    for opens_blocks in (True, False)[: 3 - version]:
        with quiet():
            exported = copy.deepcopy(exports[0])
            if opens_blocks:
                blocks.inline(exported)
                for node in exported.graph.nodes:
                    node.meta |= {USES: uses[node.name]} if node.name in uses else {}
            names.nest(exported.graph, stack)
            sources = note_sources(exported)
            converted, gains = rebuild(exported, options, custom(options.rules), version, computed)
        read = (node.target for node in converted.graph.find_nodes(op="get_attr"))
        wanted = gains | {name: attrgetter(name)(converted) for name in read}
        yield captured, sources, converted, wanted


def _add_part(
    contents: Contents,
    module: nn.Module,
    path: str,
    given: dict[str, Any],
    missing: list[str],
    *setting: Any,
) -> None:
    """Converts one part's state dict entries, `given`, and adds the result to `contents`.

    If entries are lacking, it adds their names to `missing` instead.
    """
    call, stack, options, computed = setting
    version, rows, lacking = int(given.get(VERSION_KEY, 1)), given[RANGES], None
    for candidate in _candidates(module, call, stack, options, version, computed):
        captured, sources, converted, wanted = candidate
        values = _values(wanted, given, captured.model)
        fits = len(rows) == len(ranged_nodes(converted.graph))
        if fits and len(values) == len(wanted):
            break
        lacking = lacking or (sorted(wanted.keys() - values.keys()) if fits else None)
    else:
        if not lacking:
            raise ValueError(
                f"the state dict has format {version}, and is not of this architecture and options"
            )
        missing += [joined(path, name) for name in lacking]
        return
    set_ranges(converted.graph, rows)
    for node in converted.graph.find_nodes(op="call_function", target=DEQUANTIZE_OPS[1].default):
        if (scales := node.args[1].target) in wanted and len(values[scales]) > len(wanted[scales]):
            node.update_arg(3, 0)  # A grouped transposed convolution's codes, stored by output.
    found = graphs.strip(converted.graph, values)
    unfolding = Unfolding(duplicate(module), sources, values)
    layers, name_of = unfolding.solve(found)
    uses: Uses = {LOST: unfolding.lost} if unfolding.lost else {}
    trace, floats = captured.trace, unfolding.model.state_dict()
    graph, constants = graphs.finish(found, name_of, layers, uses, trace.form, stack)
    rigid = rigid_trace(graph, constants, trace.form, trace.outputs, floats)
    contents.setups[path] = Setup(
        [rigid], uses, stack, is_incomplete=unfolding.is_incomplete(module)
    )
    contents.layers |= {joined(path, name): layer for name, layer in layers.items()}
    contents.tensors |= {joined(path, n): t for n, t in floats.items() if n not in layers}
    contents.loose |= {
        joined(path, n): t.to(precision(module)) if t.is_floating_point() else t
        for n, t in unfolding.loose.items()
    }


def convert(
    floats: nn.Module,
    state: dict[str, Any],
    prefix: str,
    missing: list[str],
    example: Callable[[str], Call | None],
    around: names.Stack,
    options: Options,
    computed: frozenset[str],
) -> Contents | None:
    """Pops the traced parts' entries from `state`, and converts them to `Contents`.

    If entries are lacking, it adds their keys to `missing` and returns None.

    Args:
        floats: The float model, with any weights.
        example: Returns a dummy call of the module at a path.
        around: The place of `floats` in the model that was quantized.
        computed: The weights that the float model computed from others: see `Origin`.
    """
    keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    paths = [key.rpartition(".")[0] for key in keys if key.rpartition(".")[2] == RANGES]
    contents, lacking = Contents(), list[str]()
    for path in paths:
        inside = prefix + (f"{path}." if path else "")
        given = {k.removeprefix(inside): state.pop(k) for k in list(state) if k.startswith(inside)}
        if path not in dict(floats.named_modules()) or (call := example(path)) is None:
            raise ValueError(f"the state dict has a part {path!r} that this model does not run")
        inner = names.stack_of(floats, path)[1:]
        stack = around + [(joined(around[-1][0], each), kind) for each, kind in inner]
        whole = f"{stack[-1][0]}." if stack[-1][0] else ""
        own = {name.removeprefix(whole) for name in computed if name.startswith(whole)}
        with TRACING, internals.outside_modes():
            _add_part(
                contents,
                floats.get_submodule(path),
                path,
                given,
                lacking,
                call,
                stack,
                options,
                own,
            )
    missing += [prefix + name for name in lacking]
    return None if lacking else contents
