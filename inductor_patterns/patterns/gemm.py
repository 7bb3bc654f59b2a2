"""dq, dq → linear, mm, addmm, bmm or matmul → bias → optional batch norm → epilogue → optional q"""

from dataclasses import replace
from typing import Any

from inductor_patterns.chain import Chain, follower
from inductor_patterns.channels import Affine, absorb_affine, absorb_leaky_factors
from inductor_patterns.epilogue import ADDS, absorb_epilogue, other_operand
from inductor_patterns.internals import statically_known_true
from inductor_patterns.operands import permutation
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.rows import move_rows_first
from inductor_patterns.targets import TRANSPOSES, aten
from qops.graphs.nodes import arguments, same_shape, value
from qops.ops.gemm import ADDMM, GEMM, LINEAR, PRODUCTS
from qops.spec.values import NO_EPILOGUE, Epilogue, QTensor


def _is_bias(chain: Chain, addend: Any) -> bool:
    if not chain.is_real(addend) or value(addend).dim() != 1:
        return False
    return statically_known_true(value(addend).shape[0] == value(chain.core).shape[-1])


def _absorb_transpose(chain: Chain) -> list[int] | None:
    """Absorbs a transpose between the product and a residual add, and returns its permutation."""
    path = follower(chain.last, TRANSPOSES)
    add = path and follower(path[-1], ADDS)
    terms = arguments(add[-1])[:2] if add else [None]
    if not all(chain.is_real(each) and same_shape(value(each), value(add[-1])) for each in terms):
        return None
    chain.absorbed += path
    return permutation(path[-1])


def _fuse(chain: Chain, x: Any, weight: QTensor, addend: Any) -> None:
    """Fuses `x @ weight.mT + addend`. An addend that is not a bias vector becomes the residual."""
    codes, bias, epilogue = chain.codes(x, "input"), None, NO_EPILOGUE
    if addend is None:
        path = follower(chain.last, ADDS)
        if path and _is_bias(chain, other_operand(chain, path)):
            bias = other_operand(chain, path)
            chain.absorbed += path
    elif _is_bias(chain, addend):
        bias = addend
    else:
        epilogue = Epilogue(residual=chain.operand(addend, "bias"))
    is_layer = value(weight.data).dim() == 2 and epilogue.residual is None
    is_layer = is_layer and not codes.qparams.is_float
    affine = Affine(offsets=bias)
    if is_layer:
        affine = absorb_affine(chain, bias, value(chain.last).dim() - 1)
    codes = move_rows_first(chain, codes) if is_layer else codes
    order = _absorb_transpose(chain) if is_layer else None
    last = value(chain.last).dim() - 1
    channel_dim = order.index(last) if order else last
    epilogue = absorb_epilogue(chain, epilogue, channel_dim, True)
    if is_layer:
        affine, epilogue = absorb_leaky_factors(chain, affine, epilogue, channel_dim)
    weight, bias = affine.scaled(chain, weight), affine.offsets
    chain.absorb_quantize()
    if order is None:
        chain.fuse(GEMM, codes, weight, bias, epilogue)
        return
    if residual := epilogue.residual:
        back = chain.add(
            aten.permute.default, residual.data, list(map(order.index, range(last + 1)))
        )
        epilogue = replace(epilogue, residual=residual.with_data(back))
    chain.fuse(
        GEMM,
        codes,
        weight,
        bias,
        epilogue,
        then=lambda rows: chain.add(aten.permute.default, rows, order),
    )


@pattern(Stage.PRODUCT, LINEAR)
def linear(chain: Chain, x: Any, weight: Any, bias: Any) -> None:
    _fuse(chain, x, chain.codes(weight, "weight", channel_axis=-2), bias)


@pattern(Stage.PRODUCT, PRODUCTS)
def matmul(chain: Chain, x: Any, other: Any, bias: Any = None) -> None:
    weight = chain.codes(other, "weight", channel_axis=-1)
    _fuse(chain, x, replace(weight, data=chain.add(aten.transpose.int, weight.data, -2, -1)), bias)


@pattern(Stage.PRODUCT, ADDMM)
def addmm(chain: Chain, bias: Any, x: Any, other: Any, *_: Any) -> None:
    matmul(chain, x, other, bias)
