"""Ops that stand in for PyTorch's while a graph is traced, where those would fix its sizes.

A recurrent layer would be unrolled, and an adaptive max pool takes only constant sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from qops.ops.layout import format_of
from qops.quantizer import internals

aten = torch.ops.aten

PACKED = "packed sequences cannot be quantized, as their shapes depend on data: pass padded tensors"


def _recurrent(x: torch.Tensor, hx: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """The shape function of the recurrent ops."""
    *_, bidirectional, batch_first = options
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    width = states[0].shape[2] * (2 if bidirectional else 1)
    if batch_first:  # Eager's result is time-major in memory either way.
        output = x.new_empty(x.shape[1], x.shape[0], width).transpose(0, 1)
    else:
        output = x.new_empty(x.shape[0], x.shape[1], width)
    return output, *(state.new_empty(state.shape) for state in states)


def _pooled(x: torch.Tensor, size: Any) -> tuple[torch.Tensor, ...]:
    kind: Any = {"device": x.device, "memory_format": format_of(x)}
    shape = *x.shape[:-2], *size
    return tuple(torch.empty(shape, dtype=each, **kind) for each in (x.dtype, torch.int64))


def _stand_in(op: internals.OpOverload, shapes: Callable[..., Any]) -> internals.OpOverload:
    """An op with the arguments of `op` that has a shape function and nothing else."""
    name, schema = op.overloadpacket.__name__, str(internals.schema_of(op))
    torch.library.define(
        f"qops_tracing::{name}", schema[schema.index("(") :].replace("int[2]", "SymInt[2]")
    )
    torch.library.register_fake(f"qops_tracing::{name}", shapes)
    return getattr(torch.ops.qops_tracing, name).default


_OPS = {
    torch.lstm: aten.lstm.input,
    torch.gru: aten.gru.input,
    torch.rnn_tanh: aten.rnn_tanh.input,
    torch.rnn_relu: aten.rnn_relu.input,
}
_STAND_INS = {op: _stand_in(op, _recurrent) for op in _OPS.values()}
POOL = aten.adaptive_max_pool2d.default
FREE_POOL = _STAND_INS[POOL] = _stand_in(POOL, _pooled)


class StandIns(TorchFunctionMode):
    """Swaps each of those ops for its stand-in while a model is traced."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is internals.PACK_SEQUENCE or (func in _OPS and isinstance(args[3], list)):
            raise ValueError(PACKED)
        if func is F.adaptive_max_pool2d and len(args) == 2:
            x, size = args
            size = list(size) if isinstance(size, Sequence) else [size] * 2
            is_free = any(isinstance(n, torch.SymInt) for n in size)
            if is_free and len(size) == 2 and all(n is not None for n in size):
                return FREE_POOL(x, size)[0]
        return (_STAND_INS[_OPS[func]] if func in _OPS else func)(*args, **kwargs or {})


def restore(graph: Graph) -> None:
    """Replaces the stand-ins in a traced graph by the ATen ops that they stood for."""
    for op, stand_in in _STAND_INS.items():
        for node in graph.find_nodes(op="call_function", target=stand_in):
            node.target = op
