"""dq → any elementwise ops with that one tensor as their source → q

The ops become a lookup table. Eager PyTorch runs them on every code at compile time, so the
table is exact.
"""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from inductor_patterns import internals
from inductor_patterns.chain import Chain
from inductor_patterns.declining import require
from inductor_patterns.epilogue import ACTIVATIONS, MULTIPLIES
from inductor_patterns.operands import codes_behind, dequantize_behind, skip_copies
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import decomposed, is_copy
from qops.graphs.nodes import is_float32, value
from qops.ops.lookup import ELEMENTWISE, LOOKUP
from qops.ops.pointwise import ARITHMETIC
from qops.ops.providers import uses_triton
from qops.spec.values import BYTES, CODE_RANGES, QParams


def _steps_and_leaves(last: Node) -> tuple[list[Node], list[Node]]:
    """The elementwise ops that compute `last`, and the dequantized values that they start from."""
    steps, leaves, pending = {last}, set(), [last]
    while pending:
        for source in pending.pop().all_input_nodes:
            require(is_float32(source), "it reads something that is no float32 tensor")
            if dequantize_behind(source):
                leaves.add(source)
            elif source not in steps:
                require(
                    source.target in ELEMENTWISE or is_copy(source), "its input is not quantized"
                )
                steps.add(source)
                pending.append(source)
    return sorted(steps), sorted(leaves)


def _identity(leaf: Node) -> Any:
    """A key that is equal for leaves that hold the same values."""
    codes = codes_behind(leaf, "input")
    return skip_copies(leaf)[0] if codes.views else (codes.data, codes.qparams)


def _is_an_epilogue(steps: list[Node]) -> bool:
    """Whether `pointwise` can compute `steps`. It needs no table, and accepts tensor scales."""
    first, *later = (step for step in steps if not is_copy(step))
    is_binary = first.target in ARITHMETIC.targets and isinstance(first.args[1], Node)
    rest = [
        step.target
        for step in ([first] if not is_binary and first.target not in MULTIPLIES else []) + later
    ]
    return not rest or (len(rest) == 1 and rest[0] in ACTIVATIONS)


def _table(steps: list[Node], x: QParams, out: QParams) -> list[int]:
    """The output code for each input code, from the lowest input code up."""
    with internals.real_tensors(), torch.autocast("cpu", enabled=False):
        low, high = CODE_RANGES[x.dtype]
        codes = torch.arange(low, high + 1, dtype=x.dtype, device="cpu")
        every = decomposed.dequantize_per_tensor(codes, x.scale, x.zero_point, low, high, x.dtype)
        results: dict[Node, Any] = {}
        for step in steps:
            args, kwargs = map_arg((step.args, step.kwargs), lambda n: results.get(n, every))
            results[step] = args[0] if is_copy(step) else step.target(*args, **kwargs)  # type: ignore[operator]
        rounding = out.scale, out.zero_point, *out.bounds, out.dtype
        return decomposed.quantize_per_tensor(results[steps[-1]], *rounding).tolist()


@pattern(Stage.TABLE, *ELEMENTWISE)
def lookup(chain: Chain, *_: Any) -> None:
    out = chain.absorb_quantize()
    require(not out.is_float, "its result is not quantized, so Inductor's kernel serves")
    steps, leaves = _steps_and_leaves(chain.core)
    same = all(_identity(leaf) == _identity(leaves[0]) for leaf in leaves)
    require(same and value(leaves[0]).shape == value(chain.core).shape, "it reads two tensors")
    require(not _is_an_epilogue(steps), "it needs no table")
    x = chain.codes(leaves[0], "input")
    require(
        {x.qparams.dtype, out.dtype} <= {*BYTES} or not uses_triton(value(chain.core).device),
        "a table of 16-bit codes would be copied to the GPU for each call",
    )
    given = x.qparams.scale, x.qparams.zero_point, out.scale, out.zero_point
    require(not any(isinstance(each, Node) for each in given), "its scale is a tensor")
    require(out.scale, "its scale is 0")
    chain.sources += [node for leaf in leaves[1:] for node in codes_behind(leaf, "input").path]
    chain.absorbed[:0] = steps[:-1]
    chain.fuse(LOOKUP, x.data, _table(steps, x.qparams, out))
