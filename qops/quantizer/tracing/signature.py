"""Matches a call with the inputs that a graph was traced for, in code that Dynamo can follow."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from qops.quantizer.internals import pytree
from qops.quantizer.tracing import conditions

Call = tuple[tuple[Any, ...], dict[str, Any]]
PLAIN = (bool, int, float, str, type(None))

_Parameter = inspect.Parameter


class Binder:
    """Names each argument, so that it matters neither how nor in which order it was passed."""

    def __init__(self, signature: inspect.Signature) -> None:
        parameters = signature.parameters.values()
        self.signature = signature
        self.positional = [p.name for p in parameters if p.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self.defaults = {p.name: p.default for p in parameters if isinstance(p.default, PLAIN)}

    def __deepcopy__(self, memo: Any) -> "Binder":
        return self

    def name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = {}
        for index, value in enumerate(args):
            named[self.positional[index] if index < len(self.positional) else f"*{index}"] = value
        for name, value in kwargs.items():
            if name in named:
                raise TypeError(f"forward() got multiple values for argument {name!r}")
            named[name] = value
        return named

    def is_default(self, name: str, value: Any) -> bool:
        return name in self.defaults and _same(value, self.defaults[name])


def _same(value: Any, plain: Any) -> bool:
    """Whether `value` equals `plain`, a constant that a graph was traced with."""
    if plain is None or value is None:
        return value is plain
    if isinstance(value, float) != isinstance(plain, float):  # `x * 2` and `x * 2.0` can differ.
        return False
    return isinstance(value, (*PLAIN, torch.SymInt)) and bool(value == plain)


class Like(NamedTuple):
    """The shape and dtype of the tensor that an input was traced with."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def is_channels_last(image: torch.Tensor) -> bool:
    """Whether eager ops treat `image` as channels-last. It need not be dense for that."""
    if image.dim() != 4 or image.is_contiguous():
        return False
    least, strides = 1, image.stride()
    for dim in (1, 3, 2, 0):
        if strides[dim] < least:
            return False
        least = strides[dim] * image.shape[dim]
    return True


def _gather(spec: pytree.TreeSpec, value: Any, leaves: list[Any]) -> bool:
    """Appends the leaves of `value` to `leaves`. Returns False if it does not match `spec`."""
    if spec.is_leaf():
        leaves.append(value)
        return True
    if spec.type in (list, tuple) and isinstance(value, (list, tuple)):
        items = list(value)
    elif isinstance(value, dict) and issubclass(spec.type, dict) and isinstance(spec.context, list):
        if len(value) != len(spec.context) or not all(key in value for key in spec.context):
            return False
        items = [value[key] for key in spec.context]
    else:
        items, found = pytree.tree_flatten(value)
        leaves.extend(items)
        return found == spec
    return len(items) == spec.num_children and all(
        _gather(child, item, leaves) for child, item in zip(spec.children(), items, strict=True)
    )


@dataclass
class Form:
    """Describes the calls that one graph can serve: their arguments, dtypes and sizes.

    Attributes:
        names: The arguments' names, in the order of the graph's inputs.
        positional: How many of them were passed by position.
        specs: Each argument's pytree structure, or None for a single value.
        inputs: For each of the graph's inputs, a `Like` or the constant that was traced in.
        conditions: What must hold of the tensors' sizes, in Python over the inputs' names.
        writes_inputs: Whether the graph changes an input in place, so that it cannot get a copy.
    """

    names: list[str]
    positional: int
    specs: list[pytree.TreeSpec | None]
    inputs: dict[str, Any]
    conditions: list[str]
    writes_inputs: bool = False

    @staticmethod
    def of(
        signature: inspect.Signature,
        call: Call,
        inputs: Sequence[str] = (),
        conditions: Sequence[str] = (),
    ) -> "Form":
        """The form of calls like `call`. `inputs` names the call's pytree leaves."""
        named, leaves = Binder(signature).name(*call), pytree.tree_leaves(call)
        specs = [None if (s := pytree.tree_structure(v)).is_leaf() else s for v in named.values()]
        likes = [Like(tuple(v.shape), v.dtype) if torch.is_tensor(v) else v for v in leaves]
        names = inputs or [f"input_{i}" for i in range(len(leaves))]
        return Form(
            list(named), len(call[0]), specs, dict(zip(names, likes, strict=True)), [*conditions]
        )

    def __post_init__(self) -> None:
        self.sizes_fit = conditions.compiled(list(self.inputs), self.conditions)
        # Calls are matched against ranks and dtypes alone. If Dynamo saw the sizes in a `Like`, it
        # would make symbols of them, which would stay in its graph.
        self.kinds = [
            (len(like.shape), like.dtype) if isinstance(like, Like) else like
            for like in self.inputs.values()
        ]

    def __deepcopy__(self, memo: Any) -> "Form":
        return self

    @property
    def is_fixed(self) -> bool:
        """Whether every dimension of every input is fixed to one size."""
        return all(
            len(conditions.fixed_dimensions(name, self.conditions)) == len(like.shape)
            for name, like in self.inputs.items()
            if isinstance(like, Like)
        )

    def leaves(self, binder: Binder, named: dict[str, Any]) -> list[Any] | None:
        """The graph's inputs, if the call has these arguments in this structure."""
        for name, value in named.items():
            if name not in self.names and not binder.is_default(name, value):
                return None
        leaves: list[Any] = []
        for name, spec in zip(self.names, self.specs, strict=True):
            if name not in named and name not in binder.defaults:
                return None
            value = named[name] if name in named else binder.defaults[name]
            if spec is None:
                leaves.append(value)
            elif not _gather(spec, value, leaves):
                return None
        return leaves

    def inputs_for(self, binder: Binder, named: dict[str, Any]) -> list[Any] | None:
        """The graph's inputs, cast to the traced dtypes, or None if it cannot serve this call."""
        leaves = self.served(binder, named)
        return None if leaves is None else self.as_traced(leaves)

    def as_traced(self, leaves: list[Any]) -> list[Any]:
        return [
            value.to(kind[1]) if isinstance(kind, tuple) and value.dtype != kind[1] else value
            for value, kind in zip(leaves, self.kinds, strict=True)
        ]

    def served(self, binder: Binder, named: dict[str, Any]) -> list[Any] | None:
        """The graph's inputs in the caller's dtypes, or None if it cannot serve this call."""
        leaves = self.leaves(binder, named)
        if leaves is None:
            return None
        for value, kind in zip(leaves, self.kinds, strict=True):
            if not isinstance(kind, tuple):
                if not _same(value, kind):
                    return None
            elif (
                not isinstance(value, torch.Tensor)
                or value.dim() != kind[0]
                or (
                    value.dtype != kind[1]
                    and (
                        self.writes_inputs
                        or not (value.is_floating_point() and kind[1].is_floating_point)
                    )
                )
            ):
                return None
        return leaves if self.sizes_fit(*leaves) else None

    def call(self, leaves: list[Any]) -> Call:
        """The call that has these leaves."""
        rest = iter(leaves)
        values = [
            spec.unflatten([next(rest) for _ in range(spec.num_leaves)]) if spec else next(rest)
            for spec in self.specs
        ]
        count = self.positional
        return tuple(values[:count]), dict(zip(self.names[count:], values[count:], strict=True))

    def blank_call(self, device: torch.device, likes: dict[str, Like] | None = None) -> Call:
        """A call with the traced sizes, or those of `likes`, whose tensors take no memory."""
        return self.call(
            [
                torch.ones((), dtype=like.dtype, device=device).expand(like.shape)
                if isinstance(like, Like)
                else like
                for like in (self.inputs | (likes or {})).values()
            ]
        )

    def needs(self, binder: Binder, named: dict[str, Any]) -> str:
        """For a call that the graph cannot serve, describes the first requirement that it fails."""
        leaves = self.leaves(binder, named)
        if leaves is None:
            return f"the arguments {', '.join(self.names)}, as in calibration"
        for value, (name, like) in zip(leaves, self.inputs.items(), strict=True):
            if not isinstance(like, Like):
                if not _same(value, like):
                    return f"{name} == {like!r}"
            elif not torch.is_tensor(value) or value.ndim != len(like.shape):
                return f"{name}.ndim == {len(like.shape)}"
            elif value.dtype != like.dtype and (
                self.writes_inputs
                or not (value.is_floating_point() and like.dtype.is_floating_point)
            ):
                return f"{name}.dtype == {like.dtype}"
        names = list(self.inputs)
        return next(
            each for each in self.conditions if not conditions.compiled(names, [each])(*leaves)
        )
