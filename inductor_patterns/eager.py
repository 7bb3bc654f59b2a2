"""The rewrites for a graph that runs eagerly, without Inductor."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from inductor_patterns import internals, regions
from inductor_patterns.casts import absorb_casts
from inductor_patterns.chain import Chain
from inductor_patterns.freezing import prepare_weights
from inductor_patterns.operands import result_qparams
from inductor_patterns.registry import PATTERNS, Pattern, Stage
from inductor_patterns.rewrite import rewrite
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE
from inductor_patterns.walks import fuse_walks
from qops.ops.pointwise import POINTWISE
from qops.spec.values import NO_EPILOGUE

# An eager graph prepares its weights on each call, all in one launch. Reading a larger weight costs
# more than a launch, so it is left to its op, which often needs neither its sums nor a copy.
_MOST_PREPARED_BYTES = 2**22


def _quantize(chain: Chain, x: Any, *_: Any) -> None:
    chain.out = result_qparams(chain.core)
    chain.fuse(POINTWISE, chain.operand(x, "input"), None, NO_EPILOGUE)


def _dequantize(chain: Chain, *_: Any) -> None:
    chain.fuse(POINTWISE, chain.codes(chain.core, "input"), None, NO_EPILOGUE)


# These patterns take every remaining q and dq. The backend leaves those to Inductor, but in eager
# PyTorch each would make several passes over memory.
_LEFTOVERS = [
    Pattern(Stage.BOUNDARY, QUANTIZE, _quantize),
    Pattern(Stage.BOUNDARY, DEQUANTIZE, _dequantize),
]


def fuse_for_eager(graph: Graph) -> dict[str, Tensor]:
    """Rewrites `graph` in place. Its nodes must have example values.

    Returns the blobs of its native programs, by the attribute names under which it reads them.
    """
    blobs: dict[str, Tensor] = {}

    def hold(blob: Tensor, before: Node) -> Node:
        with graph.inserting_before(before):
            node = graph.create_node("get_attr", name := f"qops_program_{len(blobs)}")
        blobs[name], node.meta["val"] = blob, internals.fake_like(blob, graph)
        return node

    rewrite(graph, [*PATTERNS, *_LEFTOVERS], is_eager=True)
    fuse_walks(graph, is_frozen=True, is_eager=True)
    absorb_casts(graph)
    prepare_weights(graph, _MOST_PREPARED_BYTES)
    regions.group(graph, hold)
    return blobs
