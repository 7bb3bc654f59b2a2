"""The tensor subclass that replaces a quantized weight, so that the model's own code runs int8."""

from typing import Any

import torch
from torch import Tensor, nn

from qops.quantizer import internals
from qops.quantizer.recipe import Layer
from qops.quantizer.runtime.functions import LAYERS
from qops.quantizer.runtime.stored import RoundedTensor, Stored, values_of

_T: Any = Tensor
_TRANSPOSES = (_T.T.__get__, _T.mT.__get__, _T.t, torch.t, torch.ops.aten.t.default)
# The properties that return values. Any other property only describes the tensor.
_COMPUTED = (*_TRANSPOSES, _T.data.__get__, _T.H.__get__, _T.mH.__get__, _T.real.__get__)
# The functions that touch only metadata, and so need no dequantized values.
_DESCRIBING = (
    *(
        _T.size,
        _T.dim,
        _T.stride,
        _T.numel,
        _T.nelement,
        _T.ndimension,
        _T.element_size,
        _T.__len__,
    ),
    *(_T.storage_offset, _T.is_contiguous, _T.untyped_storage, _T.data_ptr, _T.get_device),
    *(_T.is_floating_point, _T.is_complex, _T.is_conj, _T.is_neg, _T.is_inference, _T.__hash__),
    *(_T.requires_grad_, _T.requires_grad.__set__, _T.grad.__set__, torch.numel),
    *(torch.is_floating_point, torch.is_complex, *internals.DESCRIBING_METHODS),
)
# The functions that may return the quantized weight itself.
_SAME = (_T.data.__get__, _T.detach, _T.contiguous, torch.detach)
_CASTS = (_T.to, _T.float, _T.half, _T.bfloat16, _T.double, _T.type_as, _T.cpu, _T.cuda)
# The in-place methods whose names do not end in a single underscore.
_WRITING = (
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__idiv__",
    "__ipow__",
)


def _target(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensor that a call writes to, if it does."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in _WRITING or (name.endswith("_") and not name.endswith("__")):
        return args[0] if args else kwargs.get("tensor")  # As `torch.nn.init` passes it.
    return kwargs.get("out")


def _in_float(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*values_of(args), **{key: values_of(each) for key, each in kwargs.items()})


class _View(Tensor):
    """A view of a quantized weight's float values. A write to it requantizes the weight."""

    source: tuple[Stored, Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(each, RoundedTensor) for each in types):
            return NotImplemented
        with internals.as_plain_tensors():
            result = func(*args, **(kwargs or {}))
            if isinstance(target := _target(func, args, kwargs or {}), _View):
                target.source[0].assign(target.source[1])
            is_ours = args and isinstance(args[0], _View) and result is not args[0]
            return _as_view(result, *args[0].source) if is_ours else result


def _as_view(result: Any, stored: Stored, values: Tensor) -> Any:
    """Wraps each tensor in `result` that shares memory with `values` as a `_View`."""
    if type(result) in (list, tuple):
        return type(result)(_as_view(each, stored, values) for each in result)
    is_dense = type(result) is Tensor and result.layout == torch.strided
    if is_dense and result.untyped_storage() is values.untyped_storage():
        result = result.as_subclass(_View)
        result.source = stored, values
    return result


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `func` on the dequantized weight, and requantizes it if `func` writes to it."""
    target = _target(func, args, kwargs)
    weight = target if isinstance(target, QuantizedWeight) else args[0] if args else None
    if not isinstance(weight, QuantizedWeight) or not internals.holds_values(weight.stored.codes):
        return _in_float(func, args, kwargs)
    values = weight.stored.values().to(weight.dtype)
    given = values.T if weight.is_flipped else values
    kwargs = {key: given if each is weight else each for key, each in kwargs.items()}
    result = _in_float(func, [given if each is weight else each for each in args], kwargs)
    if weight is not target:
        return _as_view(result, weight.stored, values)
    weight.stored.assign(values)
    return None if result is None else weight


class QuantizedWeight(RoundedTensor):
    """A stand-in with a float weight's shape, dtype and device, backed by int8 codes.

    A convolution, a matrix product, an embedding or an LSTM that is given it runs in int8. Any
    other function sees the dequantized values. Its own storage is a single NaN, so code that
    bypasses `__torch_function__` gets an obviously wrong result.

    Attributes:
        flipped: The stand-in for its transpose, if it is a matrix and not itself a transpose.
    """

    flipped: "QuantizedWeight | None"

    @staticmethod
    def of(stored: Stored, dtype: torch.dtype, device: torch.device) -> "QuantizedWeight":
        def blank(shape: Any, is_flipped: bool) -> Any:
            nothing = torch.full((), torch.nan, dtype=dtype, device=device)
            weight: Any = nothing.expand(shape).as_subclass(QuantizedWeight)
            weight.stored, weight.is_flipped, weight.float_dtype = stored, is_flipped, dtype
            weight.flipped = None
            return weight

        weight = blank(stored.shape, False)
        # The transpose is made in advance, since Dynamo cannot trace the creation of one.
        weight.flipped = blank(stored.shape[::-1], True) if len(stored.shape) == 2 else None
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in LAYERS and "out" not in kwargs:
            return LAYERS[func](*args, **kwargs)
        if func in _DESCRIBING or (
            getattr(func, "__name__", "") == "__get__" and func not in _COMPUTED
        ):
            with internals.as_plain_tensors():
                return func(*args, **kwargs)
        if args and isinstance(weight := args[0], QuantizedWeight):
            swaps_axes = (
                func in (_T.transpose, torch.transpose)
                and len(args) == 3
                and (args[1] - args[2]) % 2
            )
            if weight.flipped is not None and (func in _TRANSPOSES or swaps_axes):
                return weight.flipped
            if func in _SAME or (
                func in _CASTS and _changes_nothing(weight, func, args[1:], kwargs)
            ):
                return weight
            if func == _T.data.__set__:
                return _assign(weight, args[1])
        elif func in (_T.to, _T.type_as) and isinstance(args[-1], QuantizedWeight):
            return args[0].to(args[-1].stored.codes.device, args[-1].float_dtype)
        if torch.compiler.is_dynamo_compiling() and _target(func, args, kwargs) is None:
            return _in_float(func, args, kwargs)
        return _on_values(func, args, kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.stored.codes) if self.is_meta else repr(values_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Copies as a float tensor. A module's `__deepcopy__` keeps its weights quantized."""
        return values_of(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return values_of(self).__reduce_ex__(protocol)


def _changes_nothing(weight: Any, cast: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `cast` would keep the weight's dtype and device, tried on an empty tensor."""
    probe = weight.stored.scales[:0].to(weight.float_dtype)
    result = cast(probe, *values_of(args), **kwargs)
    return bool(result.dtype == probe.dtype and result.device == probe.device)


def _assign(weight: QuantizedWeight, values: Tensor) -> None:
    if values is not weight and internals.holds_values(weight.stored.codes):
        weight.stored.assign(values_of(values))


def weights_of(module: nn.Module) -> dict[str, QuantizedWeight]:
    """The quantized weights of `module` itself, without its submodules', by attribute name."""
    return {name: each for name, each in vars(module).items() if isinstance(each, QuantizedWeight)}


def layers_of(model: nn.Module) -> dict[str, Layer]:
    """All quantized weights in `model`, by path. A tied weight is one `Layer` under each path."""
    layers: dict[Stored, Layer] = {}
    return {
        f"{path}.{name}".lstrip("."): layers.setdefault(weight.stored, weight.stored.layer())
        for path, module in model.named_modules(remove_duplicate=False)
        for name, weight in weights_of(module).items()
    }
