"""Every private PyTorch name that the quantizer uses, so that a new release breaks one file.

Dynamo and SymPy take seconds to import, and a plain call needs neither, so they are imported
inside the functions that use them.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.ao.quantization.fx._decomposed  # Defines the q and dq ops.
from torch import Tensor, nn
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Graph, GraphModule
from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "pytree"]

Function = TypeVar("Function", bound=Callable[..., Any])

aten = torch.ops.aten

# Ops.

ASSERT = aten._assert_async.msg
ASSERT_METADATA = aten._assert_tensor_metadata.default
TO_COPY = aten._to_copy
PACK_SEQUENCE = torch._pack_padded_sequence
# The namespaces that hold the public Python functions for ATen ops.
PUBLIC_FUNCTIONS = (torch, Tensor, *attrgetter("_nn", "_linalg", "_fft", "_special")(torch._C))

schema_of: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")


def op_behind(definition: Any) -> Any:
    """The `OpOverload` of a `torch.library.custom_op`. Anything else is returned unchanged."""
    is_custom = isinstance(definition, torch.library.CustomOpDef)
    return definition._opoverload if is_custom else definition


def is_third_party(op: OpOverload) -> bool:
    """Whether a library other than PyTorch has defined `op`."""
    origin = re.search("debug: (.*)", torch._C._dispatch_dump(op.name()))
    return origin is not None and not re.search(r"[/\\](pytorch[/\\]pytorch|torch)[/\\]", origin[1])


# Modules.

TABLES = ("_modules", "_parameters", "_buffers")
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
STATE_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
GLOBAL_HOOKS = (
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
)
# The attributes that `nn.Module` keeps in each instance for its own use.
BOOKKEEPING = frozenset({*vars(nn.Module()), "_compiled_call_impl", "_call_impl"} - {"training"})
# The methods behind `.to()`, `DataParallel`'s copies and state dicts.
CONVERT, REPLICATE = "_apply", "_replicate_for_data_parallel"
SAVE_STATE, LOAD_STATE = "_save_to_state_dict", "_load_from_state_dict"

children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
unsaved_buffers_of: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """The module's own dicts of forward pre-hooks and of forward hooks, in that order."""
    return [vars(module).get(name, {}) for name in CALL_HOOKS]


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` has wrapped, if `module` is its wrapper."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return module._orig_mod if frames and isinstance(module, frames.OptimizedModule) else None


def undo_compile(module: nn.Module) -> None:
    """Undoes `module.compile()`."""
    vars(module).pop("_compiled_call_impl", None)


def relist_weights(module: nn.Module) -> None:
    """Refreshes the list of weights that a recurrent layer keeps beside its attributes."""
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def drop_hooks_of_norms(module: nn.Module) -> None:
    """Removes the state dict hooks that `weight_norm` and `spectral_norm` leave on a module."""
    for table in STATE_HOOKS:
        for key, hook in list((hooks := vars(module)[table]).items()):
            if getattr(hook, "hook", hook).__module__.startswith("torch.nn.utils"):
                del hooks[key]


def pruned_name(hook: Any) -> str:
    return hook._tensor_name


def attention_with(linear: Callable[..., Tensor]) -> dict[str, Any]:
    """Globals for a copy of `multi_head_attention_forward` that projects through `linear`.

    A packed projection weight is passed whole and the result is split, so that a quantized weight
    is never sliced.
    """

    def packed(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, bias: Any = None) -> list[Tensor]:
        queries = linear(q, weight, bias)
        keys = queries if k is q else linear(k, weight, bias)
        values = keys if v is k else linear(v, weight, bias)
        return [t.chunk(3, -1)[i].contiguous() for i, t in enumerate((queries, keys, values))]

    def separate(*given: Any) -> list[Tensor]:
        return [linear(given[i], given[3 + i], given[6 + i]) for i in range(3)]

    own = {"linear": linear, "_in_projection_packed": packed, "_in_projection": separate}
    return vars(nn.functional) | own | {"has_torch_function": lambda _: False}


# Tensors.

as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# Methods that Dynamo and export call on a tensor to describe it.
DESCRIBING_METHODS = (Tensor._is_view, Tensor._is_zerotensor)
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
is_memory_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark_memory(tensor: Tensor) -> None:
    """Marks `tensor`'s memory, until anything writes to it or asks for its address.

    The mark is PyTorch's copy-on-write state. The lazy clone is dropped at once, so a write finds
    no other owner, and neither copies nor moves the memory.
    """
    with suppress(RuntimeError):  # Memory that another library owns cannot be marked.
        torch._lazy_clone(tensor)


def address_of(tensor: Tensor) -> tuple[int, int]:
    """Where `tensor` starts. Unlike `data_ptr`, this leaves the mark of `mark_memory`."""
    return torch._C._data_address(tensor), tensor.storage_offset()  # type: ignore


@contextmanager
def outside_modes() -> Iterator[None]:
    """Suspends this thread's torch function modes and compiler stance, so that export can run."""
    with ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(torch.compiler.set_stance("default"))
        yield


@contextmanager
def unseen_by_tracers() -> Iterator[None]:
    """Has this thread's ops on real tensors give real results, even in the middle of an export."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def holds_values(tensor: Tensor) -> bool:
    """False for meta tensors, and for those of a tracer or a `torch.func` transform."""
    return type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH and not (
        tensor.is_meta or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def is_fake_of(value: Any, real: Any) -> bool:
    """Whether `value` is what export has put in the place of the tensor `real`."""
    mode = getattr(value, "fake_mode", None)
    return (
        mode is not None
        and torch.is_tensor(real)
        and (mode.fake_tensor_converter._get_memo(real) is value)
    )


# Graphs.


def take_inputs_flat(graph: Graph, outputs: Any) -> None:
    """Makes the graph's code take flat arguments, and return the pytree structure `outputs`."""
    inputs = graph.find_nodes(op="placeholder")
    for node in inputs:
        node.target, node.args = node.name, ()
    names = [node.name for node in inputs]
    structure = pytree.tree_structure((tuple(names), {}))
    graph.set_codegen(_PyTreeCodeGen(_PyTreeInfo(names, structure, outputs)))


def outputs_of(module: GraphModule) -> Any:
    """The structure of what `module` returns."""
    return module._out_spec


def structures_of(module: GraphModule) -> dict[str, Any]:
    """The input and output pytree specs, which the generated code of `module` reads."""
    return {"_in_spec": module._in_spec, "_out_spec": module._out_spec}


def size_oblivious() -> AbstractContextManager[Any]:
    """A context in which tracing does not specialize on a size being 0 or 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def python_printer() -> Any:
    """The printer class that turns SymPy expressions of sizes into Python source."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter


def new_fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def python_shape_functions() -> AbstractContextManager[Any]:
    """A context that uses Python's meta kernels, since the C++ ones specialize symbolic sizes."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def blank_like(fake: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A fake tensor with the sizes and strides of the dense `fake`, made without a meta kernel."""
    return fake.new_empty_strided(fake.shape, fake.stride(), dtype=dtype)


def is_plainly_contiguous(fake: Tensor) -> bool:
    """Whether the symbolic strides of `fake` are contiguous as written. This adds no guard."""
    step: Any = 1
    for size, stride in zip(fake.shape[::-1], fake.stride()[::-1], strict=True):
        if getattr(getattr(stride, "node", None), "expr", stride) != step:
            return False
        step = step * getattr(getattr(size, "node", None), "expr", size)
    return True


def depends_on_data(fake: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    return has_free_unbacked_symbols(fake)


def free_size(mode: Any, name: str, example: int) -> torch.SymInt:
    """A new symbolic size in the fake tensor `mode`, with `example` as its hint."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source, sizes = ConstantSource(name), mode.shape_env
    symbol = sizes.create_symbol(
        example, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=example < 2
    )
    return sizes.create_symintnode(symbol, hint=example, source=source)


# Dynamo.


def run_while_compiling(function: Function) -> Function:
    """Has Dynamo call `function` for real, and take its result for a constant."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def guard_compiled_code(still_holds: Callable[[], bool], description: str) -> None:
    """Has the code that Dynamo is compiling run only while `still_holds()`."""
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import TracingContext

    def add(builder: Any, _: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: still_holds(), [description], None)

    TracingContext.get().guards_context.dynamo_guards.add(GlobalStateSource().make_guard(add))


def keep_address(tensor: Tensor) -> None:
    """Tells Dynamo that `tensor` never moves, so that CUDA graphs may write to it."""
    torch._dynamo.mark_static_address(tensor)


def show_to_dynamo(callback: Callable[[Any], None], token: str, values: Sequence[Any]) -> None:
    """Has Dynamo run `callback` at compile time, when it traces this call.

    `token` and `values` look unused, but the callback reads them from this frame with `shown`.
    """
    from torch._dynamo.comptime import comptime

    comptime(callback)


def shown(context: Any) -> tuple[str, Any, Callable[..., bool | None]]:
    """Reads the arguments of `show_to_dynamo` from the `context` that its callback is given.

    Only the inputs of Dynamo's graph have real contents. Other tensors are filled with ones.

    Returns:
        The token, the values (None if they cannot be read), and `guarded(tensor, test,
            description)`. That function returns `test(tensor)`, and guards the compiled code on the
            answer staying the same. For a tensor without real contents it returns None.
    """
    from torch._guards import TracingContext

    token, sources = context.get_local("token").as_python_constant(), dict[int, Any]()

    def real(proxy: torch.fx.Proxy) -> Any:
        fake = proxy.node.meta["example_value"]
        if not torch.is_tensor(fake):
            return fake.node.hint
        if (given := proxy.node.meta.get("grapharg")) and not fake._version:
            sources[id(given.example)] = given.source
            return given.example
        shape = [size if isinstance(size, int) else size.node.hint for size in fake.shape]
        return torch.ones((), dtype=fake.dtype, device=fake.device).expand(shape)

    def guarded(value: Tensor, test: Callable[[Any], bool], description: str) -> bool | None:
        if id(value) not in sources:
            return None
        then = test(value)

        def add(builder: Any, guard: Any) -> None:
            manager = builder.get_guard_manager(guard)
            manager.add_lambda_guard(lambda now: test(now) == then, [description], None)

        TracingContext.get().guards_context.dynamo_guards.add(sources[id(value)].make_guard(add))
        return then

    try:
        values = context.get_local("values").as_proxy()
        return token, pytree.tree_map_only(torch.fx.Proxy, real, values), guarded
    except Exception:  # The values hold an arbitrary object or a data-dependent size.
        return token, None, guarded
