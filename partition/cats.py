"""Requantizes the inputs of a cat to its result's scale, without which XNNPACK cannot load it."""

from contextlib import suppress

from torch.fx import Graph, Node

from inductor_patterns.chain import follower
from inductor_patterns.declining import Declined
from inductor_patterns.editing import insert
from inductor_patterns.operands import codes_behind, keeps_codes, result_qparams
from inductor_patterns.targets import aten, decomposed
from qops.graphs.nodes import arguments, value
from qops.ops.cat import CATS

_QUANTIZE = decomposed.quantize_per_tensor.default


def _requantize(source: Node, cat: Node, quantize: Node, shuffles: bool) -> None:
    """Rounds the input `source` of `cat` with the parameters of the `quantize` after the cat."""
    # The result does not change, because rounding twice to the same grid equals rounding once.
    parameters = arguments(quantize)[1:]
    # A pixel shuffle by 1 moves nothing, but lets the delegate take the requantization, which it
    # does exactly and in one pass.
    as_image = shuffles and value(source).dim() >= 3
    moved = insert(cat, aten.pixel_shuffle.default, source, 1) if as_image else source
    codes = insert(cat, _QUANTIZE, moved, *parameters)
    rounded = insert(cat, decomposed.dequantize_per_tensor.default, codes, *parameters)
    cat.replace_input_with(source, rounded)


def match_cat_scales(graph: Graph, shuffles: bool) -> None:
    """Requantizes each quantized cat input whose parameters differ from the result's.

    `shuffles` says whether the delegate takes pixel shuffles, and so can do the requantizing.
    """
    for cat in [node for node in graph.nodes if node.target in CATS.targets]:
        path = follower(cat, [_QUANTIZE])
        for source in dict.fromkeys(arguments(cat)[0]) if path else ():
            with suppress(Declined):
                if not keeps_codes(codes_behind(source, "input").qparams, result_qparams(path[-1])):
                    _requantize(source, cat, path[-1], shuffles)
