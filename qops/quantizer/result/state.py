"""The state dict of a part: the tensors that its graph reads, and its activations' ranges.

The ranges are literals in the graph, so that compilers see constants. `activation_qparams` has
a row of scale and zero point for each quantize and dequantize, and zeros where one is off.
"""

from itertools import product
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from qops.quantizer import transposed
from qops.quantizer.copies import tensors
from qops.quantizer.nodes import DEQUANTIZE_OPS, QUANTIZE_OPS, ROW, adds_gains, ungained, unrounded
from qops.quantizer.options import VERSION
from qops.quantizer.places import is_literal

ACTIVATIONS = "activation_qparams"
VERSION_KEY = "qops_version"  # Version 1 has none.


def activation_nodes(graph: Graph) -> list[Node]:
    ops = (QUANTIZE_OPS[0].default, DEQUANTIZE_OPS[0].default, unrounded)
    return [node for node in graph.nodes if node.target in ops]


def _rows(graph: Graph) -> list[list[float]]:
    return [[0, 0] if n.target is unrounded else [*n.args[1:3]] for n in activation_nodes(graph)]  # type: ignore[list-item]


def _set_row(node: Node, scale: float, zero_point: float) -> None:
    if not scale:
        node.target = unrounded
        return
    if node.target is unrounded:
        reads_codes = node.all_input_nodes[0].target is QUANTIZE_OPS[0].default
        node.target = (DEQUANTIZE_OPS if reads_codes else QUANTIZE_OPS)[0].default
    node.args = (node.args[0], scale, int(zero_point), *node.args[3:])


def save_rows(graph: Graph, state: dict[str, Any], prefix: str) -> None:
    rows = torch.tensor(_rows(graph), dtype=torch.float64, device="cpu")
    state[prefix + ACTIVATIONS] = rows.view(-1, 2)


def load_rows(traces: list[GraphModule], state: dict[str, Any], prefix: str, *rest: Any) -> None:
    *_, missing, _, errors = rest
    ours, rows = _rows(traces[0].graph), state.pop(prefix + ACTIVATIONS, None)
    if rows is None:
        missing.append(prefix + ACTIVATIONS)
    elif rows.shape != (len(ours), 2):
        errors.append(f"{prefix}{ACTIVATIONS} has {len(rows)} rows, not {len(ours)}")
    elif (rows := rows.tolist()) != ours:
        for module in traces:
            for node in activation_nodes(module.graph):
                if ROW in node.meta:
                    _set_row(node, *rows[node.meta[ROW]])
            module.recompile()


def _save(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    seen = set()
    for name, value in tensors(module).items():
        # safetensors takes neither other layouts nor one tensor under two names.
        if prefix + name in state and (not value.is_contiguous() or id(value) in seen):
            state[prefix + name] = value.detach().clone(memory_format=torch.contiguous_format)
        seen.add(id(value))
    part: Any = module._qops
    save_rows(part.first.module.graph, state, prefix)
    if part.version > 1:
        state[prefix + VERSION_KEY] = torch.tensor(part.version, device="cpu")


def _differs(ours: torch.Tensor, theirs: Any) -> bool:
    return torch.is_tensor(theirs) and (ours.is_meta or not torch.equal(ours, theirs.to(ours)))


def _drop_wrappers(held: list[str], state: dict[str, Any], prefix: str) -> None:
    """The first release kept the names of `DataParallel` and `torch.compile` in its keys."""
    for name, wrapper in product(held, ("module.", "_orig_mod.")):
        if prefix + name not in state and prefix + wrapper + name in state:
            state[prefix + name] = state.pop(prefix + wrapper + name)


def _fits(part: Any, state: dict[str, Any], prefix: str) -> bool:
    rows = state.get(prefix + ACTIVATIONS, ())
    alike = len(rows) == len(activation_nodes(part.first.module.graph))
    return alike and all(prefix + name in state for name in part.held)


def _become(module: nn.Module, other: Any) -> None:
    kept = {name: value for name, value in vars(module).items() if name.endswith("_hooks")}
    module.__class__ = type(other)
    vars(module).update(vars(other) | kept)
    other._qops.attach(module)


def _splits_into_parts(module: Any, state: dict[str, Any], prefix: str) -> bool:
    """Turns `module` into a float one with int8 parts, if `state` of version 1 is of that."""
    from qops.quantizer.parts import rebuilt_in_parts  # It builds on this module.

    inner = any(key.startswith(prefix) and key.endswith(f".{ACTIVATIONS}") for key in state)
    is_old = not any(key.startswith(prefix) and key.endswith(VERSION_KEY) for key in state)
    if prefix + ACTIVATIONS in state or not (inner and is_old):
        return False
    if (other := rebuilt_in_parts(module._qops, 1)) is None:
        return False
    hooks = {name: value for name, value in vars(module).items() if name.startswith("_forward")}
    module.__class__, module.__dict__ = type(other), vars(other) | hooks
    return True


def _match_version(module: Any, state: dict[str, Any], prefix: str) -> str | None:
    """Rebuilds `module` as the release that stored `state` built it. Gives the error, if any."""
    from qops.quantizer.calibration import rebuilt  # It builds on this module.

    part, version = module._qops, int(state.pop(prefix + VERSION_KEY, 1))
    if version > VERSION:
        return f"the state dict is from a newer qops (format {version}): upgrade qops"
    _drop_wrappers(part.held, state, prefix)
    if prefix + ACTIVATIONS not in state or (version == part.version == VERSION):
        return None
    if version == part.version and _fits(part, state, prefix):
        return None
    for other in rebuilt(part, version):
        _drop_wrappers(other._qops.held, stored := dict(state), prefix)
        if _fits(other._qops, stored, prefix):
            _become(module, other)
            state.clear()
            state |= stored
            return None
    if version == part.version:
        return None
    return (
        f"the state dict has format {version}, and this model has {part.version}. Load it into "
        "what qops.quantize returns for the same architecture and options."
    )


def _switch_gains(traces: list[GraphModule], state: dict[str, Any], prefix: str) -> None:
    for module in traces:
        for node in (nodes := list(filter(adds_gains, module.graph.nodes))):
            gains = state.get(prefix + node.args[1].target)
            if torch.is_tensor(gains) and not gains.is_meta:
                node.target = ungained if (gains == 1).all() else torch.ops.aten.mul.Tensor
        if nodes:
            module.recompile()


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    if _splits_into_parts(module, state, prefix):
        return None
    if error := _match_version(module, state, prefix):
        return rest[-1].append(error)
    part: Any = module._qops
    # The first release stored what a module with two names holds under one of them.
    given = {id(t): state[prefix + n] for n, t in tensors(module).items() if prefix + n in state}
    state |= {prefix + n: given[id(t)] for n, t in tensors(module).items() if id(t) in given}
    transposed.migrate(part.first.module.graph, state, prefix)
    if any(_differs(value, state.get(prefix + name)) for name, value in tensors(module).items()):
        part.stale, part.floats = True, None
        part.relink([t for t in list(part.traces())[1:] if all(map(is_literal, t.own))])
    traces = [trace.module for trace in part.traces()]
    _switch_gains(traces, state, prefix)
    load_rows(traces, state, prefix, *rest)


def register(module: nn.Module) -> None:
    module.register_state_dict_post_hook(_save)
    module.register_load_state_dict_pre_hook(_load)
