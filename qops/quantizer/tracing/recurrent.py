"""Keeps recurrent layers whole. PyTorch's shape functions unroll them to a fixed length."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from qops.quantizer import internals

aten = torch.ops.aten

PACKED = "packed sequences cannot be quantized, as their shapes depend on data: pass padded tensors"


def _shapes(x: torch.Tensor, hx: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, batch_first = options
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    width = states[0].shape[2] * (2 if bidirectional else 1)
    if batch_first:  # Eager's result is time-major in memory either way.
        output = x.new_empty(x.shape[1], x.shape[0], width).transpose(0, 1)
    else:
        output = x.new_empty(x.shape[0], x.shape[1], width)
    return output, *(state.new_empty(state.shape) for state in states)


def _stand_in(op: internals.OpOverload) -> internals.OpOverload:
    """An op with the schema of `op` that has a shape function and nothing else."""
    name, schema = op.overloadpacket.__name__, str(internals.schema_of(op))
    torch.library.define(f"qops_tracing::{name}", schema[schema.index("(") :])
    torch.library.register_fake(f"qops_tracing::{name}", _shapes)
    return getattr(torch.ops.qops_tracing, name).default


_OPS = {
    torch.lstm: aten.lstm.input,
    torch.gru: aten.gru.input,
    torch.rnn_tanh: aten.rnn_tanh.input,
    torch.rnn_relu: aten.rnn_relu.input,
}
_STAND_INS = {op: _stand_in(op) for op in _OPS.values()}


class StandIns(TorchFunctionMode):
    """Swaps each recurrent op for its stand-in while a model is traced."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is internals.PACK_SEQUENCE or (func in _OPS and isinstance(args[3], list)):
            raise ValueError(PACKED)
        return (_STAND_INS[_OPS[func]] if func in _OPS else func)(*args, **kwargs or {})


def restore(graph: Graph) -> None:
    for op, stand_in in _STAND_INS.items():
        for node in graph.find_nodes(op="call_function", target=stand_in):
            node.target = op
