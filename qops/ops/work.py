"""Counts the multiply-adds of the matrix products and convolutions that run, ours and PyTorch's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from qops.ops.attention import ATTENTION
from qops.ops.conv import CONV2D
from qops.ops.dynamic import DYNAMIC_GEMM
from qops.ops.float_gemm import FLOAT_GEMM
from qops.ops.gemm import GEMM
from qops.ops.lstm import LSTM

aten = torch.ops.aten


def _rows(x: torch.Tensor, *weights: torch.Tensor) -> int:
    """The multiply-adds of multiplying each row of `x` once by each matrix in `weights`."""
    return math.prod(x.shape[:-1]) * sum(w.numel() for w in weights if w.ndim > 1)


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])


def _convolution(args: Any, result: torch.Tensor) -> int:
    return result.numel() * math.prod(args[CONV2D.position("weight")].shape[1:])


def _product(args: Any, result: torch.Tensor) -> int:
    return result.numel() * args[0].shape[-1]


# Formulas for the ops that PyTorch's `flop_registry` lacks.
_FORMULAS: dict[Any, Callable[[Any, Any], int]] = {
    CONV2D.overload: _convolution,
    **dict.fromkeys((GEMM.overload, DYNAMIC_GEMM.overload, FLOAT_GEMM), _product),
    ATTENTION.overload: lambda args, _: _attention(
        *(args[ATTENTION.position(name)] for name in ("query", "key", "value"))
    ),
    LSTM: lambda args, _: _rows(args[0], *args[3]),
    aten.mv.default: _product,
    aten.mkldnn_rnn_layer.default: lambda args, _: _rows(*args[:3]),
    aten._cudnn_rnn.default: lambda args, _: _rows(args[0], *args[1]),
    aten._scaled_dot_product_flash_attention_for_cpu.default: lambda a, _: _attention(*a[:3]),
    aten._native_multi_head_attention.default: lambda a, _: (
        _rows(a[0], a[5], a[7]) + _attention(*a[:3])
    ),
    aten._transformer_encoder_layer_fwd.default: lambda a, _: (
        _rows(a[0], *filter(torch.is_tensor, a[1:18])) + _attention(a[0], a[0], a[0])
    ),
}


class Work(TorchDispatchMode):
    """Passes each op that runs to `record`, with its result and its multiply-adds."""

    supports_higher_order_operators = True

    def __init__(self, record: Callable[[Any, Any, int], None]) -> None:
        super().__init__()
        self.record = record

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, count = kwargs or {}, 0
        if isinstance(op, torch._ops.OpOverload) and op.namespace == "aten":
            with self:  # Inference mode passes composite ops, such as `linear`, undecomposed.
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        if op in _FORMULAS:
            count = _FORMULAS[op](args, result)
        elif formula := flop_registry.get(getattr(op, "overloadpacket", None)):
            count = formula(*args, **kwargs, out_val=result) // 2
        # A size that depends on values is not known while tracing.
        self.record(op, result, count if isinstance(count, int) else 0)
        return result
