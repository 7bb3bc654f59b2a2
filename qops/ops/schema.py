"""Registers ops with PyTorch, and converts their dataclass arguments to and from flat schemas."""

import ast
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Saved programs call its quantize ops too.
from torch import Tensor
from torch.fx import Node

from qops.native import library
from qops.ops import direct
from qops.ops.families import FAMILIES, Family, Obstacle, overloads
from qops.ops.layout import with_padding
from qops.ops.providers import triton_kernels, uses_triton
from qops.ops.replay import Replay
from qops.spec.values import FLOAT, Epilogue, Gained, QParams, QTensor, Resize

_LIBRARY = torch.library.Library("qops", "DEF")
OPS: list["Op"] = []
NATIVE_SCHEMAS: list[str] = []  # The schemas of the ops that a native program may hold.


@dataclass(frozen=True)
class Kind:
    """How one Python argument, such as a `QTensor`, is flattened into arguments of a schema.

    Attributes:
        fields: The schema's declarations, in which `{0}` stands for the argument's name. A field
            with a default moves to the end of the schema, so that saved programs may omit it.
        pack: Turns the argument into a value for each field.
        unpack: Rebuilds the argument from those values.
    """

    fields: tuple[str, ...]
    pack: Callable[[Any], tuple[Any, ...]]
    unpack: Callable[..., Any]


def plain(schema_type: str) -> Kind:
    """The `Kind` of an argument that the schema takes unchanged."""
    return Kind((schema_type + " {0}",), lambda value: (value,), lambda value: value)


def _pack_affine(qparams: QParams) -> tuple[Any, ...]:
    """The scale and the zero point as `_AFFINE` fields: two numbers, then two optional tensors."""
    scale, zero_point = qparams.scale, qparams.zero_point
    if type(scale) is float and type(zero_point) is int:  # The usual case, for speed.
        return scale, zero_point, None, None
    scale = float(scale) if isinstance(scale, Real) else scale  # NumPy scalars too.
    zero_point = int(zero_point) if isinstance(zero_point, Integral) else zero_point
    scale_is_number = isinstance(scale, float | torch.SymFloat)
    zero_point_is_number = isinstance(zero_point, int | torch.SymInt)
    if not (scale_is_number or isinstance(scale, Tensor | Node)):
        raise TypeError(f"its scale must be a number or a tensor, got {scale!r}")
    if not (zero_point_is_number or isinstance(zero_point, Tensor | Node | None)):
        raise TypeError(f"its zero point must be an integer or a tensor, got {zero_point!r}")
    return (
        scale if scale_is_number else 1.0,
        zero_point if zero_point_is_number else 0,
        None if scale_is_number else scale,
        None if zero_point_is_number else zero_point,
    )


def _unpack_affine(
    scale: float, zero_point: int, scale_tensor: Tensor | None, zero_point_tensor: Tensor | None
) -> tuple[float | Tensor, int | Tensor]:
    return (
        scale if scale_tensor is None else scale_tensor,
        zero_point if zero_point_tensor is None else zero_point_tensor,
    )


def _pack_operand(operand: QTensor | None) -> tuple[Any, ...]:
    if operand is None:
        return None, *_pack_affine(FLOAT)
    if not isinstance(operand, QTensor):
        raise TypeError(f"expected a QTensor, got {type(operand).__name__}")
    if isinstance(operand, Gained):
        scale, zero_point, _, zero_points = _pack_affine(operand.qparams)
        return operand.data, scale, zero_point, operand.gains, zero_points
    return operand.data, *_pack_affine(operand.qparams)


def _unpack_operand(data: Tensor | None, *affine: Any) -> QTensor | None:
    return None if data is None else QTensor(data, QParams(*_unpack_affine(*affine), data.dtype))


def _unpack_gained(data: Tensor | None, *affine: Any) -> QTensor | None:
    """Unpacks an operand whose scale tensor may hold per-channel gains.

    A tensor of several elements multiplies the scalar scale, and a tensor of one replaces it.
    """
    scale, zero_point, scales, zero_points = affine
    if data is None or scales is None or scales.numel() <= 1:
        return _unpack_operand(data, *affine)
    qparams = QParams(*_unpack_affine(scale, zero_point, None, zero_points), data.dtype)
    return Gained(data, qparams, gains=scales)


def _pack_result(out: QParams) -> tuple[Any, ...]:
    if not isinstance(out, QParams):
        raise TypeError(f"expected a QParams, got {type(out).__name__}")
    return out.dtype, *out.bounds, *_pack_affine(out)


def _unpack_result(dtype: torch.dtype, qmin: int, qmax: int, *affine: Any) -> QParams:
    return QParams(*_unpack_affine(*affine), dtype, qmin, qmax)


def _pack_epilogue(epilogue: Epilogue) -> tuple[Any, ...]:
    scalars = epilogue.activation, epilogue.gain, epilogue.alpha, epilogue.beta
    return *scalars, epilogue.slope, *_pack_operand(epilogue.residual)


def _unpack_epilogue(
    activation: str, gain: float, alpha: float, beta: float, slope: Tensor | None, *residual: Any
) -> Epilogue:
    return Epilogue(activation, _unpack_gained(*residual), gain, alpha, beta, slope)


_AFFINE = (
    "float {0}_scale",
    "int {0}_zero_point",
    "Tensor? {0}_scale_tensor",
    "Tensor? {0}_zero_point_tensor",
)
OPERAND = Kind(("Tensor {0}", *_AFFINE), _pack_operand, _unpack_operand)
GAINED = Kind(OPERAND.fields, _pack_operand, _unpack_gained)
OPTIONAL_OPERAND = Kind(("Tensor? {0}", *_AFFINE), _pack_operand, _unpack_operand)
RESULT = Kind(
    ("ScalarType {0}_dtype", "int {0}_qmin", "int {0}_qmax", *_AFFINE), _pack_result, _unpack_result
)
EPILOGUE = Kind(
    (
        *("str activation", "float gain", "float alpha", "float beta", "Tensor? slope"),
        *(field.format("residual") for field in OPTIONAL_OPERAND.fields),
    ),
    _pack_epilogue,
    _unpack_epilogue,
)
WINDOWS = plain("SymInt[]?")
RESIZE = Kind(
    ("str mode", "SymInt[]? size", "float[]? scale_factors", "bool align_corners"),
    lambda resize: (resize.mode, resize.size, resize.scale_factors, resize.align_corners),
    Resize,
)


def register(
    schema: str,
    shape_function: Callable[..., Any],
    run: Callable[..., Any] | None = None,
    *,
    is_native: bool = True,
) -> Any:
    """Defines an op that has no gradient, and returns its overload.

    `run` launches the op's Triton kernels. `is_native` says that the native library implements the
    op for the CPU.
    """
    name = _LIBRARY.define(schema, tags=torch.Tag.flexible_layout)
    overload = getattr(torch.ops.qops, name).default
    if run and is_native:
        NATIVE_SCHEMAS.append(schema)

    def before_loading(*arguments: Any) -> Any:
        """The default kernel. On the CPU it loads the native library, which then overrides it."""
        device = _first_tensor(arguments).device
        if run and (uses_triton(device) or not is_native):
            return run(*arguments)
        shape_function(*arguments)
        if device.type != "cpu":
            raise NotImplementedError(f"qops has no kernels for {device}")
        library.serve()
        return overload(*arguments)

    _LIBRARY.impl(name, before_loading, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, run or shape_function, "CUDA")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"qops::{name}", shape_function, lib=_LIBRARY)
    return overload


def _first_tensor(arguments: Sequence[Any]) -> Any:
    return arguments[0][0] if isinstance(arguments[0], list) else arguments[0]


def call_checked(op: Any, shape_function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Calls `op`. On a `ValueError`, prefers the shape function's error, which is more detailed."""
    try:
        return op(*arguments)
    except ValueError as error:
        refusal = error
    shape_function(*arguments)
    raise refusal


class Op:
    """Registers `torch.ops.qops.<name>`, and calls it with unflattened arguments.

    Args:
        parameters: The `Kind` of each argument. `out` and `memory_format` are appended to them.
        allocate: Takes all the arguments, checks them and returns the empty result. It is the shape
            function too.
        compute: Takes the Triton kernels, the `parameters` and the result, and fills the result.
        reads_floats: Whether the op's inputs may be floats as well as codes.
        delegated: The processors on which ExecuTorch's partitioner takes the op by default, or None
            if the delegate has no config for it.
        is_native: Whether the native library runs the op, and not only Triton.
        word: If above 1, the result is channels-last, with its channels padded to a multiple of
            this. The extra channels hold anything.
    """

    def __init__(
        self,
        name: str,
        parameters: dict[str, Kind],
        allocate: Callable[..., Tensor],
        compute: Callable[..., None],
        *,
        reads_floats: bool = True,
        delegated: tuple[str, ...] | None = ("x86_64",),
        is_native: bool = True,
        word: int = 1,
    ) -> None:
        self.name, self.is_native, self.word = name, is_native, word
        self.reads_floats, self.delegated = reads_floats, delegated
        self.parameters = {**parameters, "out": RESULT, "memory_format": plain("MemoryFormat?")}
        self._allocate = allocate
        self._compute = compute
        self._packers = [(key, kind.pack) for key, kind in self.parameters.items()]
        fields = [f.format(key) for key, kind in self.parameters.items() for f in kind.fields]
        self._defaults = [ast.literal_eval(f.partition("=")[2]) for f in fields if "=" in f]
        self._order = sorted(range(len(fields)), key=lambda i: "=" in fields[i])
        fields = [fields[i] for i in self._order]
        types, self.names = zip(*(f.partition("=")[0].split() for f in fields), strict=True)
        schema = f"{name}({', '.join(fields)}) -> Tensor"
        replay = Replay(name, types)
        kernel = replay.kernel(self._run)
        run = (lambda *given: kernel(*self._completed(given))) if self._defaults else kernel
        self.overload = register(schema, self.shape_function, run, is_native=is_native)
        self._shortcut = replay.shortcut(self.overload)
        checked = functools.partial(call_checked, self.overload, self.shape_function)
        self._direct = direct.shortcut(self.overload, replay, checked)
        # Inductor's generated code calls `<op>.site(...)`, so its cached code depends on this name.
        self.overload.site = functools.cache(functools.partial(replay.site, self.overload))
        OPS.append(self)

    def replaces(
        self,
        names: str,
        role: str = "",
        obstacle: Obstacle = lambda _: None,
        coordinates: tuple[int, ...] = (),
    ) -> Family:
        """Declares a `Family` of ATen ops that run as this op."""
        FAMILIES.append(Family(overloads(names), self.name, role, obstacle, coordinates))
        return FAMILIES[-1]

    def variant(
        self, name: str, allocate: Callable[..., Tensor] | None = None, word: int = 0, **kinds: Kind
    ) -> "Op":
        """Registers a Triton-only copy of this op, with another `allocate`, `word` or `kinds`."""
        own = dict(list(self.parameters.items())[:-2])
        return Op(
            name,
            own | kinds,
            allocate or self._allocate,
            self._compute,
            delegated=None,
            is_native=False,
            word=word or self.word,
        )

    def position(self, parameter: str) -> int:
        """Where the fields of `parameter` start among the schema's arguments."""
        return self.names.index(parameter)

    def __call__(self, *values: Any) -> Tensor:
        arguments = self.pack(values)
        if torch.compiler.is_compiling():
            return self.overload(*arguments)
        first = _first_tensor(arguments)
        is_native = library.is_serving and getattr(first, "is_cpu", False)
        if not is_native and isinstance(first, Tensor) and uses_triton(first.device):
            return self._shortcut(*arguments)
        return self._direct(arguments)

    def pack(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Flattens `values` to the schema's arguments. FX nodes may stand in for tensors."""
        arguments: list[Any] = []
        for i, (key, pack) in enumerate(self._packers):
            try:
                arguments += pack(values[i])
            except (TypeError, AttributeError) as error:
                raise TypeError(f"{key}: {error}") from None
        return tuple(map(arguments.__getitem__, self._order) if self._defaults else arguments)

    def _completed(self, arguments: Sequence[Any]) -> list[Any]:
        """Appends the trailing defaults that the dispatcher or a saved program has left out."""
        missing = len(self.names) - len(arguments)
        return [*arguments, *self._defaults[len(self._defaults) - missing :]]

    def unpack(self, arguments: Sequence[Any]) -> list[Any]:
        """The inverse of `pack`."""
        if self._defaults:
            placed = dict(zip(self._order, self._completed(arguments), strict=True))
            arguments = [placed[i] for i in range(len(placed))]
        values, start = [], 0
        for kind in self.parameters.values():
            stop = start + len(kind.fields)
            values.append(kind.unpack(*arguments[start:stop]))
            start = stop
        return values

    def shape_function(self, *arguments: Any) -> Tensor:
        return with_padding(self._allocate(*self.unpack(arguments)), self.word)[0]

    def _run(self, *arguments: Any) -> Tensor:
        *values, out, memory_format = self.unpack(arguments)
        whole, result = with_padding(self._allocate(*values, out, memory_format), self.word)
        if result.numel():
            self._compute(triton_kernels(), *values, QTensor(result, out))
        return whole
