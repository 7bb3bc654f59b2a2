"""choose_qparams → q → dq, for the tensor or for each token, dq → linear → epilogue → optional q

This is dynamic quantization. A chain that is declined here may still become an ordinary GEMM that
reads its scale and zero point from tensors.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from inductor_patterns.chain import Chain
from inductor_patterns.declining import constant, require
from inductor_patterns.epilogue import absorb_epilogue
from inductor_patterns.operands import codes_behind, result_qparams
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import QUANTIZE, aten, decomposed
from qops.graphs.nodes import arguments, value
from qops.ops.dynamic import DYNAMIC_GEMM
from qops.spec.kernels import Rounding
from qops.spec.values import NO_EPILOGUE

_SYMMETRIC = decomposed.choose_qparams_symmetric.tensor
_CHOICES = (decomposed.choose_qparams.tensor, _SYMMETRIC)
_PER_TOKEN = decomposed.choose_qparams_per_token_asymmetric.default
_NOT_DYNAMIC = "its input is not rounded to its own range"


def _chooser(parameter: Any, index: int, choices: tuple[Any, ...] = _CHOICES) -> Node:
    """The `choose_qparams` node whose result number `index` is `parameter`, or else declines."""
    require(isinstance(parameter, Node) and parameter.target is operator.getitem, _NOT_DYNAMIC)
    source, position = parameter.args
    require(source.target in choices and position == index, _NOT_DYNAMIC)
    return source


def _unrounded(chain: Chain, rounded: Any) -> tuple[Node, Rounding]:
    """The float tensor that `rounded` quantizes dynamically, and how its parameters are chosen."""
    codes = codes_behind(rounded, "input")
    quantize = codes.data
    require(quantize.target in QUANTIZE and not codes.views, _NOT_DYNAMIC)
    x, used = arguments(quantize)[0], result_qparams(quantize)
    choose = _chooser(used.scale, 0)
    measured, qmin, qmax, eps, dtype = arguments(choose)
    parameters: list[Any] = [used.scale, used.zero_point, codes.qparams.scale]
    parameters.append(codes.qparams.zero_point)
    same_source = all(_chooser(each, i % 2) is choose for i, each in enumerate(parameters))
    same_codes = (dtype, *constant([qmin, qmax], "range")) == (used.dtype, *used.bounds)
    require(measured is x and same_source and same_codes, _NOT_DYNAMIC)
    chain.sources += [choose, *parameters, quantize, *codes.path]
    return x, Rounding(dtype, *used.bounds, constant(eps, "eps"), choose.target == _SYMMETRIC)


def _unrounded_tokens(chain: Chain, dequantize: Node) -> tuple[Node, Rounding]:
    """Like `_unrounded`, for per-token quantization."""
    quantize, *given, _ = arguments(dequantize)
    require(quantize.target is decomposed.quantize_per_token.default, _NOT_DYNAMIC)
    x, *used = arguments(quantize)
    choose = _chooser(used[0], 0, (_PER_TOKEN,))
    parameters = [*used[:2], *given[:2]]
    same_source = all(_chooser(p, i % 2, (_PER_TOKEN,)) is choose for i, p in enumerate(parameters))
    require(choose.args[0] is x and same_source, _NOT_DYNAMIC)
    require(used[2:] == [-128, 127, torch.int8], "its tokens are not rounded to all of int8")
    chain.sources += [choose, *parameters, quantize, dequantize]
    return x, Rounding(torch.int8, -128, 127, torch.finfo(torch.float32).eps, False, per_row=True)


@pattern(Stage.PRODUCT, aten.linear.default)
def dynamic_linear(chain: Chain, x: Any, weight: Any, bias: Any) -> None:
    by_token = x.target is decomposed.dequantize_per_token.default
    floats, rounding = (_unrounded_tokens if by_token else _unrounded)(chain, x)
    require(value(weight).dim() == 2, "its weight is not a matrix")
    codes = chain.codes(weight, "weight", channel_axis=-2)
    epilogue = absorb_epilogue(chain, NO_EPILOGUE, channel_dim=value(chain.core).dim() - 1)
    chain.absorb_quantize()
    chain.fuse(DYNAMIC_GEMM, floats, rounding, codes, bias, epilogue)
