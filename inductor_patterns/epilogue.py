"""Absorbs what follows a core op: a gain, a residual, an activation and its slope."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import Node

from inductor_patterns.chain import Chain, follower
from inductor_patterns.editing import is_stored
from inductor_patterns.internals import statically_known_true
from inductor_patterns.operands import dequantize_behind
from inductor_patterns.targets import QUANTIZE, aten
from qops.graphs.nodes import arguments, same_shape, value
from qops.ops.pointwise import ACTIVATION_OPS
from qops.spec.activations import ACTIVATIONS as ROWS
from qops.spec.activations import SCALABLE
from qops.spec.values import Epilogue, Gained, QTensor


def _epilogue_of(op: str, *given: Any) -> Epilogue:
    """For the ATen op of this name, with its arguments after the first."""
    spelled = ((row.name, row.aten_ops[op](*given)) for row in ROWS if op in row.aten_ops)
    return next(Epilogue(name, **fields) for name, fields in spelled if fields is not None)


_clamp = partial(_epilogue_of, "hardtanh")

# For each op, what gives its epilogue from the arguments after the first.
ACTIVATIONS: dict[Any, Callable[..., Epilogue]] = {
    **{op: partial(_epilogue_of, op.overloadpacket.__name__) for op in ACTIVATION_OPS.targets},
    aten.clamp.default: _clamp,
}
ADDS = (aten.add.Tensor,)
MULTIPLIES = (aten.mul.Tensor, aten.mul.Scalar)
_LOWER_BOUNDS = {"none": None, "relu": 0.0}


def activation_of(node: Node) -> Epilogue | None:
    """The epilogue that is `node`, unless a bound or a slope is a run-time number."""
    epilogue = ACTIVATIONS[node.target](*arguments(node)[1:])
    if isinstance(epilogue.alpha, Node) or isinstance(epilogue.beta, Node):
        return None
    if not epilogue.alpha <= epilogue.beta and epilogue.activation == "hardtanh":
        return None
    return replace(epilogue, alpha=float(epilogue.alpha), beta=float(epilogue.beta))


def other_operand(chain: Chain, path: list[Node]) -> Any:
    """What the binary op at the end of `path` combines the chain's value with, if it fits."""
    node, ours = path[-1], [chain.last, *path][-2]
    left, right, *alpha = arguments(node)
    keeps_shape = same_shape(value(ours), value(node))
    if left is right or alpha not in ([], [1]) or not keeps_shape or not chain.is_real(node):
        return None
    return right if left is ours else left


def absorb_gain(chain: Chain, epilogue: Epilogue) -> Epilogue:
    path = follower(chain.last, MULTIPLIES)
    gain = other_operand(chain, path) if path and epilogue.is_identity else None
    if not isinstance(gain, int | float) or not math.isfinite(gain):
        return epilogue
    chain.absorbed += path
    return replace(epilogue, gain=float(gain))


def is_channel_factor(product: Node, factor: Node, channel_dim: int) -> bool:
    """Whether `factor` is stored and has one element for each channel of `product`."""
    result, given = value(product), value(factor)
    wanted = [result.shape[channel_dim], *[1] * (result.dim() - channel_dim - 1)]
    sizes = given.shape[given.dim() - len(wanted) :]
    fits = given.dim() >= len(wanted) and statically_known_true(given.numel() == wanted[0])
    pairs = zip(sizes, wanted, strict=True)
    return is_stored(factor) and fits and all(statically_known_true(a == b) for a, b in pairs)


def channel_factor(chain: Chain, product: Node, factor: Any, channel_dim: int) -> Any:
    """Such a factor as a vector, or None."""
    if chain.is_real(factor) and is_channel_factor(product, factor, channel_dim):
        return chain.add(aten.reshape.default, factor, [-1])
    return None


def scaled_operand(chain: Chain, node: Any, name: str, channel_dim: int) -> QTensor:
    """Like `Chain.operand`, but a factor for each channel behind the codes joins their scale."""
    source, factor = arguments(node) if node.target is aten.mul.Tensor else [None, None]
    if dequantize_behind(source) and channel_dim < value(node).dim():
        found = chain.operand(source, name)
        is_plain = isinstance(found.qparams.scale, float) and not found.qparams.is_float
        fits = is_plain and same_shape(value(source), value(node))
        fits = fits and statically_known_true(value(node).shape[channel_dim] > 1)
        if fits and (gains := channel_factor(chain, node, factor, channel_dim)) is not None:
            chain.sources.append(node)
            return Gained(found.data, found.qparams, gains=gains)
    return chain.operand(node, name)


def absorb_residual(
    chain: Chain, epilogue: Epilogue, scaled_dim: int | None = None, broadcasts: bool = True
) -> Epilogue:
    """The op may take a scale for each entry of the residual's dimension `scaled_dim`."""
    free = epilogue.residual is None and epilogue.activation == "none"
    path = follower(chain.last, ADDS) if free else []
    residual: Any = other_operand(chain, path) if path else None
    if not chain.is_real(residual) or value(residual).device != value(chain.last).device:
        return epilogue
    if not ((is_whole := same_shape(value(residual), value(chain.last))) or broadcasts):
        return epilogue
    chain.absorbed += path
    if scaled_dim is not None and is_whole:
        return replace(epilogue, residual=scaled_operand(chain, residual, "residual", scaled_dim))
    return replace(epilogue, residual=chain.operand(residual, "residual"))


def absorb_activation(chain: Chain, epilogue: Epilogue, channel_dim: int = 1) -> Epilogue:
    path = follower(chain.last, ACTIVATIONS) if epilogue.activation == "none" else []
    if not path or path[-1].args[0] is not [chain.last, *path][-2]:
        return epilogue
    activation = activation_of(path[-1])
    if activation is None or not chain.is_real(path[-1]):
        return epilogue
    # PReLU's slopes belong to dimension 1, which need not hold this op's channels.
    slope: Any = activation.slope
    if slope is not None and value(slope).numel() > 1 and channel_dim != 1:
        return epilogue
    chain.absorbed += path
    return replace(activation, gain=epilogue.gain, residual=epilogue.residual)


def absorb_factors(chain: Chain, channel_dim: int) -> Any:
    """A stored factor for each channel, such as the quantizer's gains, or None."""
    path = follower(chain.last, MULTIPLIES) if channel_dim < value(chain.last).dim() else []
    factor = other_operand(chain, path) if path else None
    if (factors := channel_factor(chain, chain.last, factor, channel_dim)) is not None:
        chain.absorbed += path
    return factors


def precedes_quantize(chain: Chain) -> bool:
    """Whether a multiplication alone stands between the chain and a q."""
    path = follower(chain.last, MULTIPLIES)
    return bool(path and follower(path[-1], QUANTIZE))


def absorb_slope(chain: Chain, epilogue: Epilogue, channel_dim: int) -> Epilogue:
    """A ReLU, or no activation, is spelled as a clamp here, whose slope may have any sign."""
    if epilogue.activation in _LOWER_BOUNDS and precedes_quantize(chain):
        clamp = _clamp(_LOWER_BOUNDS[epilogue.activation], None)
        if (slope := absorb_factors(chain, channel_dim)) is not None:
            return replace(clamp, gain=epilogue.gain, residual=epilogue.residual, slope=slope)
    is_free = epilogue.activation in SCALABLE and epilogue.slope is None
    return replace(epilogue, slope=absorb_factors(chain, channel_dim)) if is_free else epilogue


def absorb_epilogue(
    chain: Chain,
    epilogue: Epilogue,
    channel_dim: int = 1,
    scales_residual: bool = False,
    broadcasts: bool = True,
) -> Epilogue:
    epilogue = absorb_gain(chain, epilogue)
    epilogue = absorb_residual(
        chain, epilogue, channel_dim if scales_residual else None, broadcasts
    )
    return absorb_slope(chain, absorb_activation(chain, epilogue, channel_dim), channel_dim)
