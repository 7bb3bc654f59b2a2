"""One int8 graph of a module, and the calls that it serves."""

import copy
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule

from qops.quantizer.signature import Form

_TABLES = ("_modules", "_parameters", "_buffers")


class Trace:
    """The graph reads its module's tensors by name, so all traces share one set of weights.

    Attributes:
        own: The constants and subgraphs that this graph alone reads.
        next: The trace to try when a call does not fit this one. Dynamo reads a link only when
            it needs it, whereas it would not see a list grow while it compiles.
    """

    def __init__(self, graph: Graph, form: Form, own: dict[str, Any]) -> None:
        self.form, self.own = form, list(own)
        self.next: Trace | None = None
        self.module = GraphModule(nn.Module(), Graph(), "QuantizedModel")
        self.module.graph = graph
        vars(self.module).update(own)

    def attach(self, owner: nn.Module) -> None:
        vars(self.module).update({table: vars(owner)[table] for table in _TABLES})

    def own_values(self) -> dict[str, Any]:
        return {name: vars(self.module)[name] for name in self.own}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Trace":
        twin = Trace(
            copy.deepcopy(self.module.graph), self.form, copy.deepcopy(self.own_values(), memo)
        )
        twin.next = copy.deepcopy(self.next, memo)
        return twin

    def run(self, owner: nn.Module, inputs: list[Any]) -> Any:
        module = self.module
        if getattr(owner, "_is_replica", False):  # DataParallel's, whose tensors are elsewhere.
            module = object.__new__(type(module))
            vars(module).update(vars(self.module) | vars(owner))
        if torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling():
            # As export runs a GraphModule, so that each op keeps the name of its layer.
            with torch.fx.traceback.preserve_node_meta():
                return torch.fx.Interpreter(module).run(*inputs)
        # Reading the code has Dynamo compile again when it changes, as with new ranges.
        return module.forward(*inputs) if module._code != "" else None
