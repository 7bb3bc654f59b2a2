"""float linear, mm, addmm, bmm, matmul or 1×1 conv2d → bias → epilogue

These patterns run after the int8 rewrites, and only under the option `qops.float_gemms`.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_patterns import internals
from inductor_patterns.chain import Chain, require_kernels
from inductor_patterns.declining import constant, require
from inductor_patterns.editing import erase_unused, insert
from inductor_patterns.epilogue import ACTIVATIONS, ADDS, MULTIPLIES, absorb_epilogue
from inductor_patterns.mutation import Writes
from inductor_patterns.patterns import gemm
from inductor_patterns.planes import along_axes
from inductor_patterns.registry import PATTERNS, Pattern, Stage, apply_patterns
from inductor_patterns.respell import respell_around
from inductor_patterns.targets import aten
from qops.graphs.nodes import has_format, value
from qops.ops.float_gemm import FLOAT_GEMM, shape_function
from qops.spec.values import FLOAT, NO_EPILOGUE, Epilogue, QParams, QTensor

OPTION = "qops.float_gemms"

# The key in a node's `meta` for the reason why it did not become a float GEMM.
DECLINED_FLOAT = "qops_declined_float"


def is_enabled(options: dict[str, Any] | None) -> bool:
    enabled = (options or {}).get(OPTION, False)
    if not isinstance(enabled, bool):
        raise TypeError(f"options[{OPTION!r}] must be True or False, got {enabled!r}")
    return enabled


class _FloatChain(Chain):
    """A chain with float operands and no q or dq, so that the int8 GEMM patterns can be reused."""

    def is_real(self, argument: Any) -> bool:
        held = value(argument) if isinstance(argument, Node) else None
        return isinstance(held, torch.Tensor) and held.dtype == value(self.core).dtype

    def codes(self, node: Any, name: str, channel_axis: int | None = None) -> QTensor:
        return QTensor(node)

    def operand(self, node: Any, name: str) -> QTensor:
        return QTensor(node)

    def absorb_quantize(self) -> QParams:
        return FLOAT

    def abandon(self, reason: str) -> None:
        erase_unused(self._added)
        self.core.meta[DECLINED_FLOAT] = reason

    def fuse(self, op: Any, *parameters: Any, then: Any = None) -> Any:
        x, weight, bias, epilogue = parameters
        n, k = value(weight.data).shape[-2:]
        known = internals.statically_known_true
        require(
            known(n == 1) or (known(n <= 8) and known(k <= 16)),
            "a float product needs one column, or at most 8 columns of 16 terms",
        )
        require(has_format(value(self.last), torch.contiguous_format), "its result is transposed")
        self.fuse_floats(x.data, weight.data, bias, epilogue, _residual(epilogue))

    def _cast(self, node: Any) -> Any:
        """Casts an operand to the core op's dtype, as autocast would have."""
        if node is None or self.is_real(node):
            return node
        return self.add(aten._to_copy.default, node, dtype=value(self.core).dtype)

    def fuse_floats(
        self, x: Any, weight: Any, bias: Any, epilogue: Epilogue, residual: Any, image: bool = False
    ) -> None:
        """Replaces the chain with `float_gemm`.

        If `image` is set, the op's result is [N, H, W, C], and is permuted back to [N, C, H, W].
        """
        require_kernels((result := value(self.last)).device)
        operands: list[Any] = [x, weight, bias, residual, epilogue.slope]
        require(
            all(each is None or value(each).layout == torch.strided for each in operands),
            "an operand is sparse",
        )
        planar = image and not has_format(result, torch.channels_last)
        scalars = epilogue.activation, epilogue.gain, epilogue.alpha, epilogue.beta, planar
        packed = *map(self._cast, operands), *scalars
        own = self.check_call(shape_function, packed)
        node = self.insert_fused(FLOAT_GEMM, packed, own if image else result)
        if image:
            node = insert(self.last, aten.permute.default, node, [0, 3, 1, 2], result=result)
        self.replace_with(node)


def _residual(epilogue: Epilogue) -> Any:
    return None if epilogue.residual is None else epilogue.residual.data


def _as_pixels(chain: Chain, image: Any) -> Any:
    """Views an image, or a tensor that broadcasts to one, as [N, H, W, C]."""
    while value(image).dim() < 4:
        image = chain.add(aten.unsqueeze.default, image, 0)
    return chain.add(aten.permute.default, image, [0, 2, 3, 1])


def _conv2d(
    chain: _FloatChain,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    _: Any,
    groups: Any,
) -> None:
    require(value(x).dim() == 4, "its input has no batch dimension; add one")
    is_unpadded = isinstance(padding, str) or not any(along_axes(padding, 2, "padding"))
    steps = *along_axes(stride, 2, "stride"), constant(groups, "groups")
    is_one_by_one = all(internals.statically_known_true(s == 1) for s in value(weight).shape[2:])
    require(
        is_one_by_one and is_unpadded and max(steps) == 1,
        "a float convolution must be 1×1, with no padding, stride or groups",
    )
    epilogue = absorb_epilogue(chain, NO_EPILOGUE)
    formats = torch.channels_last, torch.contiguous_format
    require(any(has_format(value(chain.last), f) for f in formats), "its result is transposed")
    residual = _residual(epilogue) and _as_pixels(chain, _residual(epilogue))
    matrix = chain.add(aten.squeeze.dims, weight, [2, 3])
    chain.fuse_floats(_as_pixels(chain, x), matrix, bias, epilogue, residual, image=True)


_PATTERNS = [
    *(each for each in PATTERNS if each.handler in (gemm.linear, gemm.matmul, gemm.addmm)),
    Pattern(Stage.PRODUCT, (aten.conv2d.default, aten.conv2d.padding), _conv2d),
]
_PRODUCTS = [target for each in _PATTERNS for target in each.targets]


def rewrite_float_gemms(graph: Graph) -> None:
    reached = respell_around(graph, _PRODUCTS, {*_PRODUCTS, *ACTIVATIONS, *ADDS, *MULTIPLIES})
    if not reached:
        return
    writes = Writes(graph)
    for node in reached:
        writes.make_out_of_place(node)
    apply_patterns(graph, _PATTERNS, lambda core: _FloatChain(core, writes))
