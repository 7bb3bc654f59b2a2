"""On the CPU, runs the float arithmetic between two fused ops as qops's `pointwise` and `cat`.

An Inductor kernel there would split the native program in two. Each float image would then go
through memory whole, instead of one band of rows at a time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.chain import Chain
from inductor_patterns.declining import Declined, constant
from inductor_patterns.epilogue import ACTIVATIONS, ADDS, MULTIPLIES, absorb_epilogue, activation_of
from inductor_patterns.operands import dequantize_behind
from inductor_patterns.targets import (
    QUANTIZE,
    aten,
    comes_from_fused_op,
    feeds_fused_op,
    is_fused,
    is_native,
    is_view,
)
from qops.graphs.nodes import arguments, is_float32, layout_readers, value
from qops.ops.cat import CAT, CATS
from qops.ops.pointwise import POINTWISE
from qops.spec.values import NO_EPILOGUE, Epilogue, QTensor

_SUMS = (*ADDS, aten.sub.Tensor)


def _is_arithmetic(node: Node) -> bool:
    """Whether `node` is a cat of float images, or arithmetic on them that `pointwise` can do."""
    if node.target not in (*ACTIVATIONS, *MULTIPLIES, *_SUMS, *CATS.targets) or not is_float32(
        node
    ):
        return False
    is_image = value(node).dim() == 4 and is_native(value(node))
    if not is_image or not isinstance(node.args[0], Node | list | tuple):
        return False
    if node.target in ACTIVATIONS and activation_of(node) is None:
        return False
    return all(is_float32(each) and not dequantize_behind(each) for each in node.all_input_nodes)


def _is_an_end(node: Node) -> bool:
    """Whether `node` is a fused op, or a q that feeds one."""
    return is_fused(node) or (node.target in QUANTIZE and feeds_fused_op(node))


def _streams(graph: Graph, is_eager: bool) -> list[Node]:
    """The float ops to fuse: the connected groups of them that have fused ops on every side.

    Any other group is left whole to Inductor. With `is_eager` there is no Inductor, so every such
    op that follows a fused op or leads to one is taken.
    """
    found: set[Node] = set()
    late: set[Node] = set()  # The fused ops, and the nodes that depend on one.
    for node in graph.nodes:
        if is_fused(node) or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
            if _is_arithmetic(node) or (is_view(node) and node.all_input_nodes[0] in found):
                found.add(node)
    if is_eager:
        for node in reversed(graph.nodes):  # Such as the normalization of an input.
            leads_on = node.users and all(each in found or _is_an_end(each) for each in node.users)
            if leads_on and _is_arithmetic(node):
                found.add(node)
        return sorted(found)

    def is_surrounded(node: Node) -> bool:
        given = node.all_input_nodes[:1] if is_view(node) else node.all_input_nodes
        sources = [each for each in given if each in late and each not in found]
        readers = [each for each in layout_readers(node) if each not in found]
        return all(map(comes_from_fused_op, sources)) and all(map(_is_an_end, readers))

    pending = [node for node in found if not (node.users and is_surrounded(node))]
    while pending:
        if (node := pending.pop()) in found:
            found.remove(node)
            pending += [*node.users, *node.all_input_nodes]
    return sorted(found)


def _as_tensor(chain: Chain, number: float) -> QTensor:
    """Wraps `number` in a one-element tensor, since `pointwise` can only add tensors."""
    with internals.fake_mode_of(value(chain.core)):
        held = value(chain.core).new_empty([1])
    kind = {"dtype": torch.float32, "device": held.device}
    return QTensor(chain.add(aten.full.default, [1], number, result=held, **kind))


def _fuse(chain: Chain) -> None:
    x, *rest = arguments(chain.core)
    other: Any = rest[0] if rest else None
    if chain.core.target in CATS.targets:
        chain.fuse(CAT, [QTensor(each) for each in x], [None] * len(x), constant(other, "dim"))
        return
    operand, factor, epilogue = QTensor(x), None, NO_EPILOGUE
    if chain.core.target in ACTIVATIONS:
        epilogue = activation_of(chain.core) or NO_EPILOGUE
    elif chain.core.target in _SUMS:
        times = -rest[1] if chain.core.target is aten.sub.Tensor else rest[1]
        if is_float32(other):
            operand, epilogue = QTensor(other), Epilogue(residual=operand, gain=float(times))
        else:
            epilogue = Epilogue(residual=_as_tensor(chain, other * times))
    elif is_float32(other):
        factor = QTensor(other)
    else:
        epilogue = Epilogue(gain=float(other))
    epilogue = absorb_epilogue(chain, epilogue)
    chain.absorb_quantize()
    chain.fuse(POINTWISE, operand, factor, epilogue)


def fuse_streams(graph: Graph, start: Callable[[Node], Chain], is_eager: bool) -> None:
    for node in _streams(graph, is_eager):
        if not (internals.is_erased(node) or is_view(node)):
            chain = start(node)
            try:
                _fuse(chain)
            except Declined as reason:
                chain.abandon(str(reason))
