"""`fuse`: applies the rewrites to an exported program."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from inductor_patterns import internals, regions
from inductor_patterns.chain import Accept
from inductor_patterns.editing import erase_unused
from inductor_patterns.gates import open_gates
from inductor_patterns.mutation import Writes
from inductor_patterns.regions.encoder import is_constant
from inductor_patterns.registry import PATTERNS, Pattern
from inductor_patterns.rewrite import rewrite
from qops.graphs.nodes import value


def _snapshot(held: Any) -> Any:
    """Detached aliases of the tensors in `held`, which a later in-place reshape leaves alone."""
    return internals.tree_map_only(torch.Tensor, torch.Tensor.detach, held)


def _propagate(graph: Graph) -> None:
    """Recomputes the example values, since those of a loaded program do not show aliasing."""
    live: dict[Node, Any] = {node: value(node) for node in graph.nodes}
    with internals.fake_mode_of(list(live.values())):
        for node in graph.nodes:
            held = live[node]
            gives_tensors = any(isinstance(t, torch.Tensor) for t in internals.tree_leaves(held))
            runs = isinstance(node.target, internals.OpOverload) or node.name.startswith("getitem")
            if node.op == "call_function" and runs and gives_tensors:
                if not internals.depends_on_data(held):
                    args, kwargs = map_arg((node.args, node.kwargs), live.__getitem__)
                    live[node] = node.target(*args, **kwargs)
                    node.meta["val"] = _snapshot(live[node])
            else:
                live[node] = _snapshot(held)


def copy_program(program: ExportedProgram) -> ExportedProgram:
    duplicate = copy.deepcopy(program)
    # `deepcopy` renames a node called `input`, as `nn.Sequential`'s argument is, but leaves the old
    # name in the signature.
    for node, original in zip(duplicate.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name
    return duplicate


def rewrite_program(
    program: ExportedProgram, patterns: list[Pattern] = PATTERNS, accept: Accept | None = None
) -> None:
    """Rewrites `program` in place, keeping its signature and its example values correct."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            with internals.renaming_outputs(program, module):
                _propagate(module.graph)
                rewrite(module.graph, patterns, accept)
                _propagate(module.graph)
            module.recompile()


def constant_inputs(program: ExportedProgram) -> dict[str, Tensor]:
    """The placeholders whose values are fixed when the program is lowered, by name."""
    signature, held = program.graph_signature, {**program.state_dict, **program.constants}
    written = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
    fixed = [spec for spec in signature.input_specs if spec.target not in written]
    return {s.arg.name: held[s.target] for s in fixed if torch.is_tensor(held.get(s.target))}


def _hold_as_constant(program: ExportedProgram, blob: Tensor, _: Node) -> Node:
    """Adds a native program's blob to `program` as a constant, and returns its placeholder."""
    specs, graph = program.graph_signature.input_specs, program.graph
    place = next((i for i, s in enumerate(specs) if s.kind is InputKind.USER_INPUT), len(specs))
    with graph.inserting_before(list(graph.nodes)[place]):
        node = graph.placeholder("qops_program")
    node.target, node.meta["val"] = node.name, internals.fake_like(blob, graph)
    specs.insert(place, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), node.name))
    program.constants[node.name] = blob
    return node


def _freeze(program: ExportedProgram) -> None:
    """Groups the CPU's ops into native programs, and drops the weights that nothing else reads."""
    graph, specs = program.graph, program.graph_signature.input_specs
    writes, constants = Writes(graph), constant_inputs(program)
    fixed = {
        n.name: constants[n.name]
        for n in graph.find_nodes(op="placeholder")
        if n.name in constants and not writes.is_written(n)
    }
    with internals.renaming_outputs(program, program.graph_module):
        regions.group(graph, partial(_hold_as_constant, program), fixed)
    erase_unused(node for node in graph.nodes if is_constant(node, fixed))
    for spec in [spec for spec in specs if spec.arg.name in fixed]:
        if not graph.find_nodes(op="placeholder", target=spec.arg.name):
            specs.remove(spec)
            program.state_dict.pop(spec.target, None)
            program.constants.pop(spec.target, None)
    program.graph_module.recompile()


def fuse(program: ExportedProgram, *, freeze: bool = False) -> ExportedProgram:
    """Replaces an exported program's dequantize → op → quantize chains with qops ops.

    Args:
        program: The result of `torch.export.export` for a quantized model. It is not changed.
        freeze: Whether to turn each connected region of qops ops on the CPU into one native program
            that holds its weights. That is the fastest form, but those weights can no longer be
            replaced or moved to another device.

    Returns:
        A new program, for inference only, with the same dynamic shapes.

    Raises:
        TypeError: If `program` is not an `ExportedProgram`.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must come from torch.export, got {type(program).__name__}")
    fused = copy_program(program)
    open_gates(fused.graph)
    rewrite_program(fused)
    if freeze:
        _freeze(fused)
    fused.validate()
    return fused
