"""Absorbs the epilogue of a core op: a gain, a residual, an activation and its slope.

The gain is one number. The slope is PReLU's, or a per-channel factor after another activation.
Where nothing fits, an `absorb_` function leaves the chain and the epilogue as they were.
"""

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
    """The epilogue for the ATen activation named `op`, given its arguments after the input."""
    spelled = ((row.name, row.aten_ops[op](*given)) for row in ROWS if op in row.aten_ops)
    return next(Epilogue(name, **fields) for name, fields in spelled if fields is not None)


_clamp = partial(_epilogue_of, "hardtanh")

# Maps each activation op to a function that builds its epilogue from the arguments after the input.
ACTIVATIONS: dict[Any, Callable[..., Epilogue]] = {
    **{op: partial(_epilogue_of, op.overloadpacket.__name__) for op in ACTIVATION_OPS.targets},
    aten.clamp.default: _clamp,
}
ADDS = (aten.add.Tensor,)
MULTIPLIES = (aten.mul.Tensor, aten.mul.Scalar)
# The activations that can be written as a clamp with no upper bound.
_LOWER_BOUNDS = {"none": None, "relu": 0.0}


def activation_of(node: Node) -> Epilogue | None:
    """The epilogue for the activation `node`, or None if its parameters do not allow one.

    They must be compile-time numbers, and a clamp's lower bound must not exceed its upper one.
    """
    epilogue = ACTIVATIONS[node.target](*arguments(node)[1:])
    if isinstance(epilogue.alpha, Node) or isinstance(epilogue.beta, Node):
        return None
    if not epilogue.alpha <= epilogue.beta and epilogue.activation == "hardtanh":
        return None
    return replace(epilogue, alpha=float(epilogue.alpha), beta=float(epilogue.beta))


def other_operand(chain: Chain, path: list[Node]) -> Any:
    """The operand that the binary op at the end of `path` combines with the chain's result.

    Returns None if the op changes that result's shape or dtype, scales by an `alpha`, or reads the
    result twice.
    """
    node, ours = path[-1], [chain.last, *path][-2]
    left, right, *alpha = arguments(node)
    keeps_shape = same_shape(value(ours), value(node))
    if left is right or alpha not in ([], [1]) or not keeps_shape or not chain.is_real(node):
        return None
    return right if left is ours else left


def absorb_gain(chain: Chain, epilogue: Epilogue) -> Epilogue:
    """Absorbs a multiplication by a finite number, if the epilogue is still empty."""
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
    """Returns `factor` as a vector if it is a stored per-channel factor, or else None."""
    if chain.is_real(factor) and is_channel_factor(product, factor, channel_dim):
        return chain.add(aten.reshape.default, factor, [-1])
    return None


def scaled_operand(chain: Chain, node: Any, name: str, channel_dim: int) -> QTensor:
    """Like `Chain.operand`, but also reads `dq(codes) * factors` as codes with channel gains."""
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
    """Absorbs a following add as the epilogue's residual.

    `scaled_dim` is the dimension along which the fused op accepts per-channel scales for the
    residual, if any. `broadcasts` says whether the op can broadcast a smaller residual.
    """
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
    """Absorbs a multiplication by a stored per-channel factor, such as the quantizer's gains.

    Returns the factors as a vector, or None if no such multiplication follows.
    """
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
    """Absorbs a per-channel factor that follows the activation, as the epilogue's `slope`.

    Only some activations take such a factor. A clamp does, with any sign, so before a q a ReLU or a
    missing activation is rewritten as a clamp.
    """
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
    """Extends `epilogue` by the gain, residual, activation and slope that follow, in that order.

    `scales_residual` says whether the fused op accepts per-channel scales for its residual, and
    `broadcasts` whether it can broadcast the residual.
    """
    epilogue = absorb_gain(chain, epilogue)
    epilogue = absorb_residual(
        chain, epilogue, channel_dim if scales_residual else None, broadcasts
    )
    return absorb_slope(chain, absorb_activation(chain, epilogue, channel_dim), channel_dim)
