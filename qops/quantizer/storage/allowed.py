"""The allowlist of ops and names for graphs that are loaded from a file.

FX turns a graph into Python source and runs it, so anything not listed here is refused.
"""

import keyword
import math
import operator
import re
from typing import Any

import torch

from qops.quantizer import internals

_ARITHMETIC = (
    "getitem add sub mul truediv floordiv mod pow neg pos abs and_ or_ xor not_ lshift rshift "
    "eq ne lt le gt ge"
)
_SYMBOLIC = "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum sym_sqrt _sym_sqrt _sym_log2"
FUNCTIONS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{name: getattr(torch, name) for name in _SYMBOLIC.split()},
    "round": round,
    "getattr": getattr,
}
# Each higher-order op, with the positions of the subgraphs that it calls.
CALLS_SUBGRAPHS = {
    "cond": (1, 2),
    "while_loop": (0, 1),
    "map_impl": (0,),
    "scan": (0,),
    "associative_scan": (0,),
    "wrap_with_set_grad_enabled": (1,),
    "wrap_with_autocast": (4,),
}
# The ATen ops that export emits, but that have no public PyTorch function of the same name.
_INNER_ATEN = (
    "alias slice copy lift_fresh_copy matrix_H numpy_T nonzero_numpy unique_dim zero "
    "sym_size sym_numel sym_stride sym_storage_offset sym_is_contiguous _to_copy _unsafe_view "
    "sym_constrain_range sym_constrain_range_for_size _assert_scalar _assert_async _softmax "
    "_assert_tensor_metadata _log_softmax _weight_norm _local_scalar_dense _adaptive_avg_pool2d "
    "_adaptive_avg_pool3d _convolution _unique2 _conj _is_all_true _is_any_true _shape_as_tensor "
    "_native_batch_norm_legit_no_training _pad_circular _cdist_forward _fft_r2c _fft_c2r _fft_c2c "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d _embedding_bag "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa _grouped_mm _int_mm "
    "__and__ __or__ __xor__ __lshift__ __rshift__ __iand__ __ior__ __ixor__"
)
# A string argument could be a file path, so only these ATen ops may have one.
_TAKES_TEXT = re.compile(
    r"pad(_sequence)?|gelu_?|div(ide)?_?|conv\dd|einsum|meshgrid|searchsorted|stft|(nan)?quantile"
    r"|_assert_\w+|(scatter|index|segment)(_reduce)?_?|(fft|linalg)_\w+"
)


class MissingOp(ValueError):
    """The file needs an op that no imported library has registered."""


def name(text: Any, dotted: bool = False) -> str:
    """Returns `text` if it is safe as a name in generated code, and otherwise raises.

    With `dotted` it is the path of a tensor, and without it the name of a node or a keyword.
    """
    pattern = r"[\w.:/ -]+" if dotted else r"[A-Za-z_][A-Za-z0-9_]*"
    is_reserved = (keyword.iskeyword(text) or text == "self") and not dotted
    is_special = is_reserved or re.search(r"(^|\.)__\w+__(\.|$)", text)
    if is_special or not re.fullmatch(pattern, text):
        raise ValueError(f"{text!r} is not a name")
    return str(text)


def _computes(op: Any) -> bool:
    """Whether `op` only computes on tensors. A custom op is trusted, as the user imported it."""
    library, own = op.namespace, op.overloadpacket.__name__
    if library == "aten":
        is_public = not own.startswith("_") and any(
            hasattr(each, own) for each in internals.PUBLIC_FUNCTIONS
        )
        takes_text = any("str" in str(each.type) for each in internals.schema_of(op).arguments)
        is_known = is_public or own in _INNER_ATEN.split()
        return is_known and (not takes_text or bool(_TAKES_TEXT.fullmatch(own)))
    if library in ("qops", "quantized_decomposed"):
        return not own.startswith("_")
    return internals.is_third_party(op)


def function(text: str) -> Any:
    """Resolves the stored name of a node's target, and raises if it is not allowed."""
    if text in FUNCTIONS:
        return FUNCTIONS[text]
    library, _, own = text.partition(".")
    if library == "higher_order" and own in CALLS_SUBGRAPHS:
        return getattr(torch.ops.higher_order, own)
    if re.fullmatch(r"\w+\.\w+\.\w+", text):
        try:
            op = operator.attrgetter(text)(torch.ops)
        except AttributeError:
            raise MissingOp(
                f"the model needs the op {text}: import the library that defines it"
            ) from None
        if isinstance(op, internals.OpOverload) and str(op) == text and _computes(op):
            return op
    raise ValueError(f"{text} is not an op that a model may hold")
