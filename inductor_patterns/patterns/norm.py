"""dq or float → optional add → norm → optional gains → epilogue → optional q"""

from typing import Any

import torch
from torch.fx import Node

from inductor_patterns.chain import Chain
from inductor_patterns.declining import constant, require
from inductor_patterns.epilogue import (
    ADDS,
    absorb_activation,
    absorb_epilogue,
    absorb_factors,
    scaled_operand,
)
from inductor_patterns.planes import from_planes, residual_in_planes, to_planes
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import aten, comes_from_fused_op, feeds_fused_op
from qops.graphs.nodes import arguments, same_shape, sole_user, value
from qops.ops.norm import GROUP_NORM, GROUP_NORMS, LAYER_NORM, ROW_NORMS
from qops.spec.kernels import Norm
from qops.spec.values import NO_EPILOGUE, Epilogue, QTensor


def _terms(chain: Chain, x: Node, channel_dim: int) -> tuple[QTensor, QTensor | None]:
    """The norm's input and None, or the two terms of a sum that only the norm reads."""
    *terms, alpha = arguments(x) if x.target in ADDS and sole_user(x) else [None]
    if alpha == 1 and all(chain.is_real(t) and same_shape(value(t), value(x)) for t in terms):
        chain.absorbed.insert(0, x)
        return chain.operand(terms[0], "input"), chain.operand(terms[1], "input")
    return scaled_operand(chain, x, "input", channel_dim), None


def _finish(chain: Chain, terms: tuple[QTensor, QTensor | None], epilogue: Epilogue) -> None:
    """Absorbs the q, and declines a norm that is all float and has no fused op beside it.

    Beside a fused op, a float norm is worth taking because it keeps the native program in one
    piece.
    """
    out = chain.absorb_quantize()
    operands = [each for each in (*terms, epilogue.residual) if each is not None]
    require(
        not all(qparams.is_float for qparams in (out, *(each.qparams for each in operands)))
        or any(comes_from_fused_op(each.data) for each in operands)
        or feeds_fused_op(chain.last),
        "neither its input nor its result is quantized",
    )


@pattern(Stage.NORM, ROW_NORMS)
def row_norm(chain: Chain, x: Any, sizes: Any, weight: Any, *rest: Any) -> None:
    rms, last = chain.core.target is aten.rms_norm.default, value(x).dim() - 1
    bias, eps = (None, rest[0]) if rms else rest[:2]
    eps = torch.finfo(torch.float32).eps if eps is None else float(constant(eps, "eps"))
    if len(sizes) == 1:
        terms, gains = _terms(chain, x, last), absorb_factors(chain, last)
        epilogue = absorb_epilogue(chain, NO_EPILOGUE, last)
        _finish(chain, terms, epilogue)
        chain.fuse(LAYER_NORM, *terms, Norm(weight, bias, gains, eps), rms, None, epilogue)
        return

    def flat(data: Any) -> Any:
        return data and chain.add(aten.flatten.using_ints, data, -len(sizes), -1)

    def unflattened(result: Node) -> Node:
        return chain.add(aten.unflatten.int, result, -1, sizes)

    rows, epilogue = chain.operand(x, "input"), absorb_activation(chain, NO_EPILOGUE, -1)
    _finish(chain, (rows, None), epilogue)
    rows, norm = rows.with_data(flat(rows.data)), Norm(flat(weight), flat(bias), None, eps)
    chain.fuse(LAYER_NORM, rows, None, norm, rms, None, epilogue, then=unflattened)


@pattern(Stage.NORM, GROUP_NORMS)
def group_norm(chain: Chain, x: Any, *rest: Any) -> None:
    if chain.core.target is aten.instance_norm.default:
        groups, (weight, bias), eps = int(value(x).shape[1]), rest[:2], rest[6]
    else:
        groups, weight, bias, eps = constant(rest[0], "number of groups"), *rest[1:4]
    # A sequence is viewed as an image, so that it can be channels-last like the convolutions
    # nearby.
    terms, is_line = _terms(chain, x, 1), value(x).dim() == 3
    norm = Norm(weight, bias, absorb_factors(chain, 1), float(constant(eps, "eps")))
    epilogue = absorb_epilogue(chain, NO_EPILOGUE, broadcasts=not is_line)
    _finish(chain, terms, epilogue)
    if not is_line:
        chain.fuse(GROUP_NORM, *terms, norm, groups, epilogue)
        return
    images = [each and each.with_data(to_planes(chain, each.data)) for each in terms]
    ending = norm, groups, residual_in_planes(chain, epilogue)
    chain.fuse(GROUP_NORM, *images, *ending, then=lambda node: from_planes(chain, node, x))
