"""The tables that say which arguments of which ops get an observer."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.fx import Node

from qops.quantizer.nodes import argument, tensor

aten = torch.ops.aten


@dataclass(frozen=True)
class Rule:
    """How one op is quantized. Arguments that the rule does not name stay as they are.

    Attributes:
        inputs: Positions of the activations, each a tensor or a list of tensors.
        weights: Positions of the weights. One that is computed from the model's input is
            treated as an activation.
        axis: The weights' output-channel dimension, which gets one scale per entry.
        output: "own" gives the result its own scale, "shared" that of the first input, and
            "float" leaves rounding to the ops that read it.
        when: "always"; "read" if an int8 op or the caller reads the result; or "between" if the
            input is int8 already and no float op reads the result.
        where: Limits the rule to the nodes for which it returns true.
    """

    inputs: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    axis: int = 0
    output: Literal["own", "shared", "float"] = "own"
    when: Literal["always", "read", "between"] = "always"
    where: Callable[[Node], bool] | None = None

    def __post_init__(self) -> None:
        for name in ("inputs", "weights"):
            value = getattr(self, name)
            if not isinstance(value, tuple | list) or not all(
                isinstance(i, int) and i >= 0 for i in value
            ):
                raise TypeError(f"{name} must be argument positions, such as (0,), not {value!r}")
            object.__setattr__(self, name, tuple(value))
        if self.output not in ("own", "shared", "float"):
            raise ValueError(f"output must be 'own', 'shared' or 'float', not {self.output!r}")
        if self.when not in ("always", "read", "between"):
            raise ValueError(f"when must be 'always', 'read' or 'between', not {self.when!r}")
        if not self.inputs and (self.output == "shared" or self.when == "between"):
            raise ValueError("inputs must name an argument for output='shared' or when='between'")


def has_scalar(node: Node) -> bool:
    return any(isinstance(arg, int | float) for arg in node.args[:2])


def _over_height_and_width(node: Node) -> bool:
    x = tensor(node.args[0])
    return x is not None and x.ndim == 4 and {d % 4 for d in argument(node, 1) or ()} == {2, 3}


def _is_large(node: Node) -> bool:
    """A small embedding saves little, and may hold a bias that the model is sensitive to."""
    table = tensor(node.args[0])
    return table is not None and table.numel() >= 2**16


def _pads_in_range(node: Node) -> bool:
    return not argument(node, 3)  # Zero and copies of the border are all exact.


CONVS = (aten.conv1d, aten.conv2d)
PRODUCTS = (aten.mm, aten.matmul, aten.bmm)
ROW_NORMS = (aten.layer_norm, aten.rms_norm)
NORMS = (*ROW_NORMS, aten.group_norm, aten.instance_norm)
LAYERS = (*CONVS, aten.conv_transpose2d, aten.linear, aten.addmm, *PRODUCTS)
NEAREST = (aten.upsample_nearest2d, aten._upsample_nearest_exact2d)
BILINEAR = (aten.upsample_bilinear2d,)
CATS = (aten.cat, aten.concat, aten.concatenate)
ACTIVATIONS = (
    *(aten.relu, aten.relu6, aten.hardtanh, aten.leaky_relu, aten.prelu, aten.gelu),
    *(aten.sigmoid, aten.hardsigmoid, aten.hardswish, aten.silu, aten.tanh),
)
VIEWS = (
    *(aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze),
    *(aten.permute, aten.transpose, aten.t, aten.mT, aten.expand, aten.contiguous, aten.clone),
    *(aten.slice, aten.select, aten.narrow, aten.chunk, aten.split, aten.split_with_sizes),
    *(aten.unbind, aten.view_as, aten.expand_as, operator.getitem),
)

# An op takes the first row that lists it and whose `where` holds.
Table = list[tuple[tuple[Any, ...], Rule]]

_WEIGHTED = Rule(inputs=(0,), weights=(1,))
_MOVES = Rule(inputs=(0,), output="shared")
_VIEW = replace(_MOVES, when="between")
_UNARY = Rule(inputs=(0,), when="read")

STATIC: Table = [
    ((*CONVS, aten.linear), _WEIGHTED),
    ((aten.conv_transpose2d,), replace(_WEIGHTED, axis=1)),
    (PRODUCTS, replace(_WEIGHTED, axis=-1)),
    ((aten.addmm,), Rule(inputs=(1,), weights=(2,), axis=-1)),
    ((aten.pixel_shuffle, aten.pixel_unshuffle, aten.max_pool2d, *NEAREST), _MOVES),
    (BILINEAR, Rule(inputs=(0,))),
    ((aten.mul,), Rule(inputs=(0, 1), when="between", where=has_scalar)),
    ((aten.add, aten.mul), Rule(inputs=(0, 1), when="read", where=lambda n: not has_scalar(n))),
    ((*CATS, *ACTIVATIONS, aten.avg_pool2d, aten.adaptive_avg_pool2d), _UNARY),
    ((aten.mean.dim,), replace(_UNARY, where=_over_height_and_width)),
    (VIEWS, _VIEW),
    ((aten.pad,), replace(_VIEW, where=_pads_in_range)),
]

DYNAMIC: Table = [
    ((aten.linear,), replace(_WEIGHTED, output="float")),
    ((aten.lstm.input,), Rule(weights=(2,), output="float")),
]

_EMBEDDINGS: Table = [((aten.embedding,), Rule(weights=(0,), output="float", where=_is_large))]


def table(dynamic: bool, version: int) -> Table:
    """The rules behind state dicts of that version."""
    return (DYNAMIC if dynamic else STATIC) + _EMBEDDINGS * (version > 1)
