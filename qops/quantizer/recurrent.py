"""Keeps recurrent layers whole. PyTorch's shape functions unroll them to a fixed length."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from qops.ops.lstm import LSTM
from qops.quantizer.nodes import DEQUANTIZE_OPS, traced_shape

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


def _stand_in(op: torch._ops.OpOverload) -> torch._ops.OpOverload:
    """An op with the schema of `op` that has a shape function and nothing else."""
    name, schema = op.overloadpacket.__name__, str(op._schema)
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
        if func is torch._pack_padded_sequence or (func in _OPS and isinstance(args[3], list)):
            raise ValueError(PACKED)
        return (_STAND_INS[_OPS[func]] if func in _OPS else func)(*args, **kwargs or {})


def restore(graph: Graph) -> None:
    for op, stand_in in _STAND_INS.items():
        for node in graph.find_nodes(op="call_function", target=stand_in):
            node.target = op


def _is_int8_by_row(weight: Node) -> bool:
    by_channel = weight.target is DEQUANTIZE_OPS[1].default
    return by_channel and (weight.args[3], weight.args[6]) == (0, torch.int8)


def fuse(graph: Graph) -> None:
    """Swaps each LSTM that has int8 weights for qops's, which no later tracer unrolls."""
    for node in graph.find_nodes(op="call_function", target=aten.lstm.input):
        x, state, parameters, _, _, dropout, train, *flags = node.args
        biases = [each for each in parameters if len(traced_shape(each) or ()) == 1]
        weights = [each for each in parameters if each not in biases]
        if all(map(_is_int8_by_row, weights)) and not (train and dropout):
            lists = ([weight.args[i] for weight in weights] for i in range(3))
            node.target, node.args = LSTM, (x, *state, *lists, biases, *flags)
