"""dq or an interpolation for each part → cat or stack → optional q"""

from typing import Any

from torch.fx import Node

from inductor_patterns.chain import Chain
from inductor_patterns.declining import Declined, constant, require
from inductor_patterns.operands import (
    codes_behind,
    dequantize_behind,
    keeps_codes,
    result_qparams,
    skip_copies,
)
from inductor_patterns.patterns.upsample import resized_operand
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import QUANTIZE, RESIZES, aten
from qops.graphs.nodes import arguments, sole_user, value
from qops.ops.cat import CAT, CATS, STACK
from qops.spec.values import BLENDING_MODES, QTensor, Resize


def _rounding_is_redundant(chain: Chain, part: Node, quantize: Node, resize: Node) -> bool:
    """Whether the q and dq between an interpolation and the cat change no final code."""
    between = result_qparams(quantize)
    if not keeps_codes(between, codes_behind(part, "input").qparams):
        return False
    if keeps_codes(chain.out, between):
        return True
    source = codes_behind(arguments(resize)[0], "input")
    return RESIZES[resize.target] not in BLENDING_MODES and keeps_codes(source.qparams, between)


def _path_from_resize(chain: Chain, part: Node) -> list[Node]:
    """An interpolation that only `part` reads, followed by the nodes between them."""
    source, between = skip_copies(part)
    if source.target not in RESIZES:
        codes = codes_behind(part, "input")
        require(codes.data.target in QUANTIZE and not codes.views, "no interpolation")
        source, copies = skip_copies(arguments(codes.data)[0])
        require(source.target in RESIZES, "no interpolation")
        require(_rounding_is_redundant(chain, part, codes.data, source), "it rounds in between")
        between = [*copies, codes.data, *codes.path]
    require(all(sole_user(node) for node in (source, *between)), "it has a second reader")
    return [source, *between]


def _part(chain: Chain, part: Node) -> tuple[QTensor, Resize | None]:
    """One input of the cat, with the interpolation that the fused op applies to it, if any."""
    try:
        require(value(part).dim() == 4 and chain.core.target in CATS.targets, "it is no image")
        path = _path_from_resize(chain, part)
        resized = resized_operand(chain, path[0])
    except Declined:
        return chain.operand(part, "input"), None
    chain.sources += path[1:]
    chain.absorbed.insert(0, path[0])
    return resized


@pattern(Stage.CAT, CATS, STACK)
def cat(chain: Chain, inputs: list[Node], dim: Any) -> None:
    out = chain.absorb_quantize()
    require(not out.is_float or all(map(dequantize_behind, inputs)), "its result is not quantized")
    parts, resizes = zip(*(_part(chain, part) for part in inputs), strict=True)
    parameters = [each for part in parts for each in (part.qparams.scale, part.qparams.zero_point)]
    require(not any(isinstance(each, Node) for each in parameters), "an input's scale is a tensor")
    dim = constant(dim, "dim")
    if chain.core.target not in CATS.targets:
        parts = tuple(p.with_data(chain.add(aten.unsqueeze.default, p.data, dim)) for p in parts)
    chain.fuse(CAT, parts, resizes, dim)
