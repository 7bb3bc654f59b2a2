"""The rewrites on an exported program."""

import copy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from inductor_patterns import internals
from inductor_patterns.chain import Accept
from inductor_patterns.nodes import value
from inductor_patterns.registry import PATTERNS, Pattern
from inductor_patterns.rewrite import rewrite


def _snapshot(held: Any) -> Any:
    return internals.tree_map_only(torch.Tensor, torch.Tensor.detach, held)


def _propagate(graph: Graph) -> None:
    """Recomputes the example values: a loaded program's do not tell which of them share memory."""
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
    # A copy renames a node that is called `input`, as `nn.Sequential`'s is, but not its signature.
    for node, original in zip(duplicate.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name
    return duplicate


def rewrite_program(
    program: ExportedProgram, patterns: list[Pattern] = PATTERNS, accept: Accept | None = None
) -> None:
    """Rewrites `program` in place, keeping its signature and its example values true."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            with internals.renaming_outputs(program, module):
                _propagate(module.graph)
                rewrite(module.graph, patterns, accept)
                _propagate(module.graph)
            module.recompile()


def fuse(program: ExportedProgram) -> ExportedProgram:
    """A copy of `program` for inference, in which qops ops stand for the chains that fit."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must come from torch.export, got {type(program).__name__}")
    fused = copy_program(program)
    rewrite_program(fused)
    fused.validate()
    return fused
