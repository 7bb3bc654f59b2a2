"""Every private PyTorch name that the rewrites use, so that a new release breaks one file."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.eval_frame import reset_code
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor_config
from torch._inductor import ir, lowering
from torch._inductor.codegen import custom_extern_kernel_codegen as custom_codegen
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.compile_fx import _recursive_pre_grad_passes as run_pre_grad_passes
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import (
    MULTIPLE,
    CallFunctionVarArgs,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "MULTIPLE",
    "CallFunctionVarArgs",
    "CustomGraphPass",
    "FakeTensor",
    "HigherOrderOperator",
    "Match",
    "OpOverload",
    "OpOverloadPacket",
    "PatternMatcherPass",
    "compile_fx",
    "dynamo_config",
    "inductor_config",
    "is_dense",
    "register_graph_pattern",
    "reset_code",
    "run_pre_grad_passes",
    "statically_known_true",
    "tree_leaves",
    "tree_map_only",
]

ASSERT = torch.ops.aten._assert_async.msg
SET_GRAD_ENABLED: Callable[..., Any] = torch._C._set_grad_enabled


def inductor_settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """What `mode` and `options` mean to Inductor, checked as `torch.compile` checks them."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def set_python_codegen(target: OpOverload, write_call: Callable[..., None]) -> None:
    """Makes Inductor's Python wrapper emit each call of `target` through `write_call`."""
    entry = custom_codegen.CustomCodegen(python=write_call)
    custom_codegen.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{target}"] = entry


class _Unprinted(list[Any]):
    """A list whose `repr` leaves out its elements. See `lower_as_call`."""

    def __repr__(self) -> str:
        return f"<{len(self)} inputs>"


def lower_as_call(target: OpOverload) -> None:
    """Registers `target` as an Inductor fallback op whose IR node does not print its inputs.

    PyTorch 2.11 prints the inputs of each op when it first meets it, and their inputs recursively.
    The time for that doubles with every residual block.
    """
    lowering.make_fallback(target, warn=False)
    lower = lowering.lowerings[target]

    def lower_quietly(*args: Any, **kwargs: Any) -> Any:
        start, result = len(V.graph.operations), lower(*args, **kwargs)
        for each in V.graph.operations[start:]:
            if isinstance(each, ir.FallbackKernel):
                each.inputs = _Unprinted(each.inputs)
        return result

    lowering.lowerings[target] = lower_quietly


def call_line(node: Any) -> Any:
    """The wrapper line that Inductor emits for a call of an opaque op."""
    return ExternKernelAllocLine(V.graph.wrapper_code, node)


def input_layouts(node: Any) -> tuple[list[Any], bool]:
    """The device, dtype, sizes and strides of an IR node's inputs, and whether all are static."""
    shapes = [[*each.get_size(), *each.get_stride()] for each in node.inputs]
    kinds = [(each.get_device(), each.get_dtype()) for each in node.inputs]
    is_fixed = not any(getattr(n, "free_symbols", ()) for shape in shapes for n in shape)
    return list(zip(kinds, shapes, strict=True)), is_fixed


def reset_cuda_graphs() -> None:
    """Frees Inductor's CUDA graphs, without importing their module if it was never used."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def schema_of(target: OpOverload) -> torch.FunctionSchema:
    return target._schema


def unwrapped(target: Any) -> Any:
    """The op inside one of ExecuTorch's edge ops. Any other target is left as it is."""
    inner = getattr(target, "__dict__", {}).get("_op")
    return inner if isinstance(inner, OpOverload) else target


def has_fakes(values: Any) -> bool:
    return any(isinstance(leaf, FakeTensor) for leaf in tree_leaves(values))


def computes_floats(op: Any, result: Any) -> bool:
    """Whether `op` takes a tensor, is not a view, and gave floats that are not fake tensors."""
    floats = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.is_floating_point()]
    if not (floats and isinstance(op, OpOverload)) or op.is_view or has_fakes(floats):
        return False
    return any(isinstance(each.type, torch.TensorType) for each in op._schema.arguments)


def is_erased(node: Node) -> bool:
    return node._erased


def depends_on_data(values: Any) -> bool:
    """Whether a size or a number among `values` depends on tensor data (an unbacked symbol)."""
    symbolic = (torch.Tensor, torch.SymInt, torch.SymFloat)
    return has_free_unbacked_symbols([v for v in tree_leaves(values) if isinstance(v, symbolic)])


def symbol_ranges(sizes: list[Any]) -> dict[Any, tuple[int, int]]:
    """The traced value and the upper bound of each symbol in the symbolic integers of `sizes`."""
    ranges = {}
    for size in sizes:
        if isinstance(size, torch.SymInt):
            shapes: Any = size.node.shape_env
            for symbol in sorted(size.node.expr.free_symbols, key=str):
                most = min(shapes.var_to_range[symbol].upper, 2**31)
                ranges[symbol] = int(shapes.backed_var_to_val[symbol]), int(most)
    return ranges


def evaluate(size: int | torch.SymInt, symbols: dict[Any, int]) -> int:
    """The value of `size` when its symbols have the values in `symbols`."""
    return size if isinstance(size, int) else int(size.node.expr.subs(symbols))


def real_tensors() -> AbstractContextManager[Any]:
    """A context that suspends fake mode, so that ops compute real values."""
    return unset_fake_temporarily()


def renaming_outputs(program: ExportedProgram, module: GraphModule) -> AbstractContextManager[Any]:
    """Keeps the program's signature in step while nodes of `module` are replaced."""
    if module is not program.graph_module:
        return nullcontext()
    return module._set_replace_hook(program.graph_signature.get_replace_hook())


def code_being_compiled() -> CodeType:
    return TracingContext.get().traced_code[0]


def admit_constants() -> None:
    """Lets this compilation's fake mode accept real tensors.

    Inductor passes constants, such as a native program's blob, to shape functions as real tensors.
    """
    V.fake_mode.allow_non_fake_inputs = True


def is_outermost(graph: torch.fx.Graph) -> bool:
    """Whether a post-grad graph is the top-level one, rather than a branch or a nested region.

    Only the top-level graph's output node has output descriptors.
    """
    return "desc" in graph.output_node().meta


def fake_like(tensor: torch.Tensor, graph: torch.fx.Graph) -> torch.Tensor:
    """A fake tensor like `tensor`, in the fake mode of the example values of `graph`."""
    leaves = (leaf for node in graph.nodes for leaf in tree_leaves(node.meta.get("val")))
    mode = next(leaf.fake_mode for leaf in leaves if isinstance(leaf, FakeTensor))
    return mode.from_tensor(tensor, static_shapes=True)


@contextmanager
def fake_mode_of(values: Any) -> Iterator[None]:
    """Enters the fake mode of the example values `values`, which is not the backend's own."""
    mode = next(leaf.fake_mode for leaf in tree_leaves(values) if isinstance(leaf, FakeTensor))
    # Without the Python dispatcher, C++ shape functions would specialize symbolic sizes.
    with tracing(None), mode, enable_python_dispatcher(), torch.no_grad():
        yield
