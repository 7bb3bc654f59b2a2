"""Folds a batch norm, or a stored per-channel factor, into a layer's weight scales and bias.

The graph computes the folded vectors on each call, so it sees updated parameters. The weight's
codes never change. The kernels only multiply by a weight's scales, so those may have any sign.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from inductor_patterns.chain import Chain, follower
from inductor_patterns.epilogue import MULTIPLIES, absorb_factors, precedes_quantize
from inductor_patterns.targets import aten
from qops.graphs.nodes import arguments, value
from qops.spec.values import Epilogue, QTensor

BATCH_NORMS = (aten.batch_norm.default,)


@dataclass(frozen=True)
class Affine:
    """The map `value * factors + offsets`. Each field is a per-channel vector, or None."""

    factors: Any = None
    offsets: Any = None

    def times(self, chain: Chain, factors: Node) -> "Affine":
        own = chain.add(aten.mul.Tensor, self.factors, factors) if self.factors else factors
        return Affine(own, self.offsets and chain.add(aten.mul.Tensor, self.offsets, factors))

    def plus(self, chain: Chain, offsets: Node) -> "Affine":
        own = chain.add(aten.add.Tensor, self.offsets, offsets) if self.offsets else offsets
        return replace(self, offsets=own)

    def scaled(self, chain: Chain, weight: QTensor) -> QTensor:
        """Returns `weight` with its scales multiplied by the factors."""
        if self.factors is None:
            return weight
        scale = chain.add(aten.mul.Tensor, self.factors, weight.qparams.scale)
        return replace(weight, qparams=replace(weight.qparams, scale=scale))


def _absorb_batch_norm(chain: Chain, affine: Affine) -> Affine:
    """Absorbs a following eval-mode batch norm, if any, and composes it with `affine`."""
    path = follower(chain.last, BATCH_NORMS)
    if not path:
        return affine
    x, weight, bias, mean, variance, is_training, _, eps, _ = arguments(path[-1])
    vectors = [mean, variance, *filter(None, (weight, bias))]
    fits = x is [chain.last, *path][-2] and all(map(chain.is_real, (path[-1], *vectors)))
    if not fits or is_training is not False or not isinstance(eps, int | float):
        return affine
    # A norm that is being trained stays outside, so that the layer before it still fuses.
    if value(path[-1]).requires_grad or any(value(each).dim() != 1 for each in vectors):
        return affine
    chain.absorbed += path
    factors = chain.add(aten.rsqrt.default, chain.add(aten.add.Tensor, variance, eps))
    if weight is not None:
        factors = chain.add(aten.mul.Tensor, factors, weight)
    affine = affine.plus(chain, chain.add(aten.neg.default, mean)).times(chain, factors)
    return affine if bias is None else affine.plus(chain, bias)


def absorb_affine(chain: Chain, bias: Any, channel_dim: int = 1) -> Affine:
    """Absorbs a following batch norm and per-channel factor, and combines them with `bias`."""
    affine = Affine(offsets=bias)
    if channel_dim == 1:
        affine = _absorb_batch_norm(chain, affine)
    path = follower(chain.last, MULTIPLIES)
    if path and value(path[-1]).requires_grad and not precedes_quantize(chain):
        return affine
    factors = absorb_factors(chain, channel_dim)
    return affine if factors is None else affine.times(chain, factors)


def absorb_leaky_factors(
    chain: Chain, affine: Affine, epilogue: Epilogue, channel_dim: int = 1, phases: int = 1
) -> tuple[Affine, Epilogue]:
    """Folds a per-channel factor that follows a leaky ReLU into `affine`, leaving a PReLU.

    A positive factor commutes with the activation. For a factor g < 0 and a slope a > 0, g·leaky(v,
    a) is leaky(g·a·v, 1/a). If a pixel shuffle was absorbed, `phases` is the number of the layer's
    channels that it merges into one.
    """
    slope = epilogue.alpha
    fits = epilogue.activation == "leaky_relu" and epilogue.residual is None and 1e-6 < slope < 1e6
    factors = absorb_factors(chain, channel_dim) if fits and precedes_quantize(chain) else None
    if factors is None:
        return affine, epilogue
    if phases > 1:
        factors = chain.add(aten.repeat_interleave.self_int, factors, phases)
    flips = chain.add(aten.lt.Scalar, factors, 0)
    flipped = chain.add(aten.mul.Tensor, factors, slope)
    slopes = chain.add(aten.full_like.default, factors, slope)
    slopes = chain.add(aten.masked_fill.Scalar, slopes, flips, 1 / slope)
    affine = affine.times(chain, chain.add(aten.where.self, flips, flipped, factors))
    return affine, Epilogue("prelu", gain=epilogue.gain, slope=slopes)
