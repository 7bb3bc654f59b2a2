"""Int8 versions of `F.linear`, `F.conv2d` and the like, to which a `QuantizedWeight` dispatches.

Each takes the arguments of the PyTorch function. An eager call runs the int8 kernels. A call that
is being traced runs q, dq and float ops instead, which the backend then fuses. Dynamo traces this
file, and does not dispatch on a weight's `__torch_function__` again while it does.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qops import routes
from qops.graphs.nodes import per_axis
from qops.ops.lstm import LSTM
from qops.ops.providers import uses_triton
from qops.quantizer import internals
from qops.quantizer.conversion import spelling
from qops.quantizer.runtime import kernels
from qops.quantizer.runtime.exporting import checked, exported_weight, is_being_exported
from qops.quantizer.runtime.stored import Stored, stored_in, values_of
from qops.spec.gpus import has_kernels
from qops.spec.limits import MAX_REDUCTION
from qops.spec.values import HALVES

aten = torch.ops.aten


def _now(op: Any, *args: Any) -> Any:
    return op(*args)


def runs_kernels(*tensors: Any) -> bool:
    """False where q and dq ops must run instead: under a tracer, or in `qops.unfused()`."""
    if torch.compiler.is_dynamo_compiling() or routes.IS_UNFUSED.get():
        return False
    for each in tensors:
        if isinstance(each, Tensor) and not internals.holds_values(each):
            return False
    return True


def _takes_kernel(x: Tensor, stored: Stored) -> bool:
    """Whether an int8 kernel can run this layer on `x`. Raises if `x` is far out of range."""
    if not runs_kernels(x, stored.codes) or stored.input is None or stored.input.bits < 8:
        return False
    if not has_kernels(x.device):
        return False
    if stored.limit and stored.limit.is_broken_by(x):
        raise ValueError(f"{stored.limit.fault}. Calibrate on inputs like it.")
    kernels.wake(x.device)
    return x.numel() > 0 and stored.terms <= MAX_REDUCTION


def _float32(value: Any) -> Any:
    value = values_of(value)
    return value if value is None or value.dtype == torch.float32 else value.float()


def _for_kernel(weight: Any, x: Any, bias: Any) -> tuple[Any, Any]:
    """`x` and `bias` in the dtype that the kernel reads, which is usually float32.

    The GPU's kernels read and write a half-precision model's own dtype, with no cast.
    """
    given = values_of(x), values_of(bias)
    is_own = weight.float_dtype in HALVES and given[0].dtype == weight.float_dtype
    return given if is_own and uses_triton(given[0].device) else (_float32(x), _float32(bias))


def _without_autocast(function: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return function(x, *args)
    return function(x, *args)


def _run_qdq(
    op: Any, x: Tensor, stored: Stored, is_flipped: bool, bias: Any, *window: Any
) -> Tensor:
    """Runs a layer as q, dq and the float `op`. `window` is a convolution's other arguments."""
    is_compiled = torch.compiler.is_dynamo_compiling()
    is_exported = not is_compiled and is_being_exported(x)
    dequantized = exported_weight if is_exported else Stored.dequantized
    weights = [dequantized(stored, is_flipped) for _ in stored.bytes or [None]]

    def layer(values: Tensor, bias: Any) -> Tensor:
        return _without_autocast(op, values, weights.pop(), bias, *window)

    x, bias = _float32(x), _float32(bias)
    x = checked(stored.limit, x) if stored.limit else x
    x = x if stored.gains is None else x * stored.gains
    if not stored.bytes or (not is_compiled and routes.IS_UNROUNDED.get()):
        return layer(x, bias)
    high = spelling.quantize(_now, x, stored.bytes[0])
    if len(stored.bytes) == 1:
        return layer(_now(*high), bias)
    # A 16-bit input runs the layer on each of its two bytes, as in `conversion.wide`.
    rest = layer(_now(*spelling.quantize(_now, x - _now(*high), stored.bytes[1])), None)
    return layer(_now(*high), bias) + rest


def _product(x: Tensor, weight: Any, bias: Any, axis: int, op: Any) -> Tensor:
    """A linear layer or a matrix product, whose `weight` has its outputs on `axis` 0 or 1.

    `op` is the float equivalent. It runs on the dequantized weight if the scales are on the other
    axis.
    """
    stored, is_flipped = stored_in(weight)
    if stored is None or len(stored.shape) != 2 or (stored.axis != axis) != is_flipped:
        return op(values_of(x), values_of(weight), values_of(bias))
    given, bias = _for_kernel(weight, x, bias)
    if not (_takes_kernel(given, stored) and (bias is None or bias.dim() == 1)):
        return _run_qdq(op, given, stored, is_flipped, bias).to(weight.float_dtype)
    return kernels.linear(given, stored, bias).to(weight.float_dtype)


def _matmul_and_add(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    return x @ weight if bias is None else torch.addmm(bias, x, weight)


def linear(input: Tensor, weight: Any, bias: Any = None) -> Tensor:
    return _product(input, weight, bias, 0, F.linear)


def _matmul(input: Tensor, other: Any) -> Tensor:
    return _product(input, other, None, 1, _matmul_and_add)


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if beta != 1 or alpha != 1 or input.shape != mat2.shape[1:]:
        return beta * values_of(input) + alpha * _matmul(mat1, mat2)
    return _product(mat1, mat2, input, 1, _matmul_and_add)


def _batched(function: Callable[..., Tensor], x: Tensor, rank: int, *rest: Any) -> Tensor:
    """Calls `function`, which needs a batch dimension, on an `x` that may lack one."""
    return function(x, *rest) if x.dim() == rank else function(x[None], *rest)[0]


def _convolution(
    op: Any,
    input: Tensor,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    stored, window = stored_in(weight)[0], (stride, padding, dilation, groups)
    if stored is None or (stored.axis, stored.groups) != (0, 1):
        return op(values_of(input), values_of(weight), values_of(bias), *window)
    (x, bias), rank = _for_kernel(weight, input, bias), len(stored.shape)
    # Invalid arguments go to PyTorch's op, so that the user gets PyTorch's error message.
    fits = rank - 1 <= x.dim() <= rank and x.shape[1 - rank] == stored.shape[1] * groups
    fits = fits and (padding != "same" or set(per_axis(stride, 1)) == {1})
    if not (fits and _takes_kernel(x, stored)):
        return _run_qdq(op, x, stored, False, bias, *window).to(weight.float_dtype)
    return _batched(kernels.convolution, x, rank, stored, bias, *window).to(weight.float_dtype)


def _transposed(
    op: Any,
    input: Tensor,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    stored, window = stored_in(weight)[0], (stride, padding, output_padding, groups, dilation)
    if stored is None or (stored.axis, stored.groups) != (int(groups == 1), groups):
        return op(values_of(input), values_of(weight), values_of(bias), *window)
    x, bias, rank = _float32(input), _float32(bias), len(stored.shape)
    fits = rank - 1 <= x.dim() <= rank and x.shape[1 - rank] == stored.shape[0]
    if not (fits and _takes_kernel(x, stored)):
        return _run_qdq(op, x, stored, False, bias, *window).to(weight.float_dtype)
    return _batched(kernels.transposed, x, rank, stored, bias, *window).to(weight.float_dtype)


def _embedding(
    input: Tensor,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    *rest: Any,
    **more: Any,
) -> Tensor:
    stored, is_flipped = stored_in(weight)
    if stored is None or stored.axis or is_flipped or stored.gains is not None or max_norm:
        return F.embedding(input, values_of(weight), padding_idx, max_norm, *rest, **more)
    return spelling.rows(_now, stored.codes, stored.scales, input).to(weight.float_dtype)


def _lstm(x: Tensor, state: Any, parameters: Any, *rest: Any) -> Any:
    matrices = (
        [stored_in(each)[0] for each in parameters if each.dim() > 1]
        if isinstance(state, list | tuple)
        else [None]
    )
    # Packed sequences, float weights and active dropout all need PyTorch's own LSTM.
    if any(each is None for each in matrices) or (rest[2] and rest[3]):
        return torch.lstm(x, state, *values_of([parameters, *rest]))
    biases = [each.float() for each in parameters if each.dim() == 1]
    stored = [[getattr(each, role) for each in matrices] for role in ("codes", "scales", "zeros")]
    results = LSTM(x.float(), state[0].float(), state[1].float(), *stored, biases, *rest[-2:])
    return tuple(each.to(x.dtype) for each in results)


def _attention() -> Any:
    """A copy of `F.multi_head_attention_forward` whose projections call our `linear`.

    The copy skips the `__torch_function__` check, which would dispatch straight back here.
    """
    function: Any = F.multi_head_attention_forward
    scope = internals.attention_with(linear)
    return FunctionType(function.__code__.replace(), scope, "attention", function.__defaults__)


def _aliases(name: str) -> list[Any]:
    """The functions, methods and ATen overloads by which eager code or a graph calls one op."""
    op = getattr(aten, name)
    found = [getattr(home, name, None) for home in (torch, F, Tensor)]
    return [
        *filter(None, found),
        op,
        *(getattr(op, each) for each in op.overloads() if each in ("default", "padding", "input")),
    ]


_BY_NAME: dict[str, Any] = {
    **{f"conv{n}d": partial(_convolution, getattr(F, f"conv{n}d")) for n in (1, 2, 3)},
    **{
        f"conv_transpose{n}d": partial(_transposed, getattr(F, f"conv_transpose{n}d"))
        for n in (1, 2, 3)
    },
    **{"linear": linear, "addmm": _addmm, "mm": _matmul, "matmul": _matmul, "lstm": _lstm},
}
# Maps each PyTorch function that can take an int8 weight to its replacement in this file.
LAYERS: dict[Any, Callable[..., Any]] = {
    **{each: function for name, function in _BY_NAME.items() for each in _aliases(name)},
    Tensor.__matmul__: _matmul,
    Tensor.__rmatmul__: lambda weight, x: _matmul(x, weight),
    F.embedding: _embedding,
    aten.embedding.default: lambda weight, indices, *_: _embedding(indices, weight),
    F.multi_head_attention_forward: _attention(),
}
