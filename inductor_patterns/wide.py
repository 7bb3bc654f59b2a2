"""On the CPU, joins the two bytes of a 16-bit input: `layer(high) + layer(low)` becomes one layer.

The quantizer writes such an input as two int8 tensors, `high = q(x)` and `low = q(x - dq(high))`,
which every runtime accepts. The CPU's kernels read int16, and mostly need only one product for it.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_patterns.editing import erase_unused, insert
from inductor_patterns.epilogue import ADDS
from inductor_patterns.mutation import Writes
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE, VIEWS, aten, is_native, is_view
from qops.graphs.nodes import arguments, is_float32, sole_user, value
from qops.ops.families import targets_of
from qops.spec.values import QParams, joined_bytes

_LAYERS = (*targets_of("conv2d"), *targets_of("gemm"))


def _rounding(node: Any, target: Any) -> QParams | None:
    """The parameters of `node`, if it calls `target` with constants and the full int8 range."""
    if not isinstance(node, Node) or node.target is not target:
        return None
    scale, zero_point, *codes = arguments(node)[1:6]
    is_plain = isinstance(scale, float) and isinstance(zero_point, int)
    return QParams(scale, zero_point) if is_plain and codes == [-128, 127, torch.int8] else None


def _values_of(codes: Node) -> list[Node]:
    """The dq nodes that read the q node `codes` with that node's own parameters."""
    own = _rounding(codes, QUANTIZE[0])
    return [n for n in codes.users if _rounding(n, DEQUANTIZE[0]) == own and is_float32(n)]


def _is_same(first: Any, second: Any) -> bool:
    """Whether two arguments are equal, though each may have its own dq and views of a weight."""
    if first is second or not (isinstance(first, Node) and isinstance(second, Node)):
        return bool(first == second)
    if first.op == "get_attr" or first.target != second.target:
        return first.target == second.target
    return first.target in (*DEQUANTIZE, *VIEWS) and all(
        map(_is_same, arguments(first), arguments(second))
    )


def _parts(layer: Node) -> tuple[Any, Any, list[Any]]:
    """A layer's input, its bias and its other arguments."""
    given = arguments(layer)
    if layer.target is aten.addmm.default:
        return given[1], given[0], [given[2]] if given[3:] == [1, 1] else given[2:]
    return given[0], given[2] if len(given) > 2 else None, [given[1], *given[3:]]


def _high_term(low_term: Node, low: Node, highs: list[Node]) -> Node | None:
    """If `low_term` is the low byte's layer, the matching high byte's layer that it is added to."""
    total = sole_user(low_term)
    if low_term.target not in _LAYERS or total is None or total.target not in ADDS:
        return None
    first, second, alpha = arguments(total)
    if second is not low_term or alpha != 1 or not isinstance(first, Node) or not sole_user(first):
        return None
    without_bias = aten.mm.default if first.target is aten.addmm.default else first.target
    if low_term.target is not without_bias:
        return None
    (x, _, rest), (low_x, low_bias, low_rest) = _parts(first), _parts(low_term)
    fits = x in highs and low_x is low and low_bias is None and len(rest) == len(low_rest)
    return first if fits and all(map(_is_same, rest, low_rest)) else None


def _join(low_codes: Node, writes: Writes) -> None:
    """If the q node `low_codes` is a low byte, makes the readers of both bytes read int16 codes."""
    fine, rest = _rounding(low_codes, QUANTIZE[0]), arguments(low_codes)[0]
    if fine is None or rest.target is not aten.sub.Tensor or arguments(rest)[2] != 1:
        return
    x, rounded, _ = arguments(rest)
    if _rounding(rounded, DEQUANTIZE[0]) is None or not (is_float32(x) and is_native(value(x))):
        return
    high_codes = arguments(rounded)[0]
    coarse = _rounding(high_codes, QUANTIZE[0])
    if coarse is None or arguments(high_codes)[0] is not x or rounded not in _values_of(high_codes):
        return
    nodes = [x, rest, high_codes, low_codes, *high_codes.users, *low_codes.users]
    if (whole := joined_bytes(coarse, fine)) is None or any(map(writes.is_written, nodes)):
        return
    if any(map(writes.is_reshaped, nodes)):
        return
    parameters = whole.scale, whole.zero_point, *whole.bounds, whole.dtype
    codes, highs = insert(high_codes, QUANTIZE[0], x, *parameters), _values_of(high_codes)
    for low in _values_of(low_codes):
        for term in list(low.users):
            if term.target in ADDS and arguments(term)[0] in highs and arguments(term)[2] == 1:
                term.replace_all_uses_with(insert(term, DEQUANTIZE[0], codes, *parameters))
                nodes.append(term)
            elif (layer := _high_term(term, low, highs)) and not writes.is_written(layer):
                joined = insert(layer, DEQUANTIZE[0], codes, *parameters)
                layer.replace_input_with(_parts(layer)[0], joined)
                (total := next(iter(term.users))).replace_all_uses_with(layer)
                nodes += [total, term, *_path_to_dequantize(_parts(term)[2][0])]
    erase_unused([*nodes[1:], codes])


def _path_to_dequantize(weight: Node) -> list[Node]:
    """The views that lead from a weight's dq to `weight`, and that dq."""
    if is_view(weight):
        return [weight, *_path_to_dequantize(weight.all_input_nodes[0])]
    return [weight] if weight.target in DEQUANTIZE else []


def join_bytes(graph: Graph, writes: Writes) -> None:
    for node in graph.find_nodes(op="call_function", target=QUANTIZE[0]):
        if node.users:
            _join(node, writes)
