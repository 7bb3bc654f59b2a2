"""Fuses a q/dq graph into a program of kernel calls, with as many sizes dynamic as it can."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Interpreter, Node

from inductor_patterns.eager import fuse_for_eager
from inductor_patterns.editing import insert
from qops.graphs.nodes import is_float32, packet
from qops.quantizer import internals
from qops.quantizer.graph import ops
from qops.quantizer.graph.marks import MODULES, copy_graph
from qops.quantizer.internals import pytree
from qops.quantizer.tracing import conditions, guards, stand_ins
from qops.quantizer.tracing.program import Program
from qops.quantizer.tracing.signature import Form, Like

_ROUNDING = (ops.QUANTIZE_OPS[0].default, ops.DEQUANTIZE_OPS[0].default)


class Edges(NamedTuple):
    """The dtypes of a program's inputs and results, so that its kernels can absorb the casts.

    Attributes:
        inputs: The dtype in which each input arrives.
        precision: The module's dtype, to which float32 results are cast.
        results: The results that have another dtype than `precision`, by position.
        notes: The annotations that `torch.compile` would find on each node.
    """

    inputs: Sequence[Any]
    precision: torch.dtype
    results: Mapping[int, torch.dtype]
    notes: Mapping[str, bool]  # The annotations that `torch.compile` would find on each node.


class _Propagation(Interpreter):
    """Runs a graph on fake tensors, and stores each node's result in `meta["val"]`.

    Shape functions are slow on symbolic sizes, so they are skipped for the nodes named in `known`
    and for a quantize or dequantize of a contiguous tensor.
    """

    def __init__(self, graph: Graph, held: Mapping[Any, Any], known: Mapping[str, Any]) -> None:
        super().__init__(nn.Module(), graph=graph)
        self.held, self.known, self.extra_traceback = held, known, False

    def _value(self, node: Node) -> Any:
        if node.op == "get_attr":
            return self.held[node.target]
        if node.op == "call_function" and node.name in self.known:
            return internals.blank_like(self.known[node.name])
        if node.target in _ROUNDING:
            source = self.env[node.all_input_nodes[0]]
            dtype: Any = node.args[5]
            if internals.is_plainly_contiguous(source):
                return internals.blank_like(
                    source, dtype if node.target is _ROUNDING[0] else torch.float32
                )
        if node.target is stand_ins.POOL:
            return stand_ins.FREE_POOL(*self.fetch_args_kwargs_from_env(node)[0])
        return super().run_node(node)

    def run_node(self, node: Node) -> Any:
        if not isinstance(value := self._value(node), nn.Module):
            # An in-place view op, such as `unsqueeze_`, would change the recorded shape later.
            reshapes = any(
                torch.Tag.inplace_view in getattr(u.target, "tags", ()) for u in node.users
            )
            node.meta["val"] = (
                pytree.tree_map_only(Tensor, Tensor.detach, value) if reshapes else value
            )
        return value


def _example(mode: Any, name: str, like: Any, form: Form, device: torch.device) -> Any:
    """A fake input like `like`, with symbols for the sizes that `form` does not fix."""
    if not isinstance(like, Like):
        return like
    fixed = conditions.fixed_dimensions(name, form.conditions)
    sizes = [
        size if dim in fixed else internals.free_size(mode, f"{name}_{dim}", size)
        for dim, size in enumerate(like.shape)
    ]
    return torch.empty(sizes, dtype=like.dtype, device=device)


def propagate(
    graph: Graph,
    fetch: Callable[[str], Any],
    form: Form,
    device: torch.device,
    known: Mapping[str, Any] | None = None,
) -> None:
    """Gives each node a fake tensor in `meta["val"]`, symbolic in the sizes that `form` frees.

    `known` has the fake tensors that export found for the inputs and the costly ops, by node name.
    """
    known = known if known and all(each.device == device for each in known.values()) else {}
    mode = next(iter(known.values())).fake_mode if known else internals.new_fake_mode()

    def fake(name: str) -> Any:
        value = fetch(name)
        return mode.from_tensor(value, static_shapes=True) if torch.is_tensor(value) else value

    held = {node.target: fake(node.target) for node in graph.find_nodes(op="get_attr")}
    with mode, internals.python_shape_functions(), torch.no_grad(), internals.size_oblivious():
        given = [
            known[name] if name in known else _example(mode, name, like, form, device)
            for name, like in form.inputs.items()
        ]
        if not known:
            # Evaluating the trace's conditions on the symbols records them in the shape
            # environment.
            form.sizes_fit(*given)
        _Propagation(graph, held, known).run(*given, enable_io_processing=False)


def _fused(graph: Graph, form: Form, channels_last: Collection[int]) -> Program:
    """Fuses a copy of `graph`. `channels_last` has the positions of results to lay out so."""
    graph = copy_graph(graph, [MODULES, "val", "custom"])
    graph.owning_module = GraphModule(nn.Module(), Graph())  # The pattern matcher asks for one.
    results: Any = graph.output_node().args[0]
    for position, result in enumerate(results):
        is_own = position in channels_last and packet(result) not in ops.VIEWS
        if is_own and len(result.users) == 1 and result.op == "call_function":
            # A kernel takes its output layout from this example value. Other ops ignore it.
            with (value := result.meta["val"]).fake_mode, internals.python_shape_functions():
                result.meta["val"] = torch.empty_like(value, memory_format=torch.channels_last)
    blobs = fuse_for_eager(graph)
    # A fake convolution guards on its sizes to pick a backend, such as oneDNN for a large batch.
    # Those guards say nothing about our kernels, so they are left out.
    asked = guards.conditions(graph, {}, idle=["conv"])
    needed = [each for each in asked if each not in form.conditions]
    (graph := copy_graph(graph, ())).eliminate_dead_code()
    return Program(graph, blobs, needed)


def _cast_inputs(graph: Graph, form: Form, edges: Edges) -> Form:
    """Makes `graph` take the dtypes `edges.inputs`, and returns `form` updated to match."""
    placeholders, changed = graph.find_nodes(op="placeholder"), {}
    for node, (name, like), dtype in zip(
        placeholders, form.inputs.items(), edges.inputs, strict=True
    ):
        if isinstance(like, Like) and like.dtype != dtype:
            changed[name], users = like._replace(dtype=dtype), list(node.users)
            with graph.inserting_after(placeholders[-1]):
                cast = graph.call_function(torch.ops.aten.to.dtype, (node, like.dtype))
            for user in users:
                user.replace_input_with(node, cast)
    return replace(form, inputs=form.inputs | changed) if changed else form


def _cast_results(graph: Graph, edges: Edges) -> None:
    output = graph.output_node()
    results: Any = list(output.args[0])  # type: ignore[arg-type]
    for position, result in enumerate(results):
        dtype = edges.results.get(position, edges.precision)
        if is_float32(result) and dtype != torch.float32:
            results[position] = insert(output, torch.ops.aten.to.dtype, result, dtype)
    output.args = (results,)


def fuse(
    graph: Graph,
    fetch: Callable[[str], Any],
    form: Form,
    device: torch.device,
    known: Mapping[str, Any],
    variants: Sequence[Collection[int]],
    edges: Edges | None = None,
) -> list[Program]:
    """Returns one fused program of the q/dq `graph` for each of `variants`.

    Args:
        fetch: Returns the value of a `get_attr` target.
        form: The calls that the graph was traced for.
        known: Fake tensors from export, as `propagate` takes them.
        variants: For each program, the positions of the results that should be channels-last.
        edges: The dtypes to take and to return, if the program is to do those casts.
    """
    graph = copy_graph(graph, [MODULES])
    if edges and (cast := _cast_inputs(graph, form, edges)) is not form:
        form, known = cast, {}
    with internals.size_oblivious(), torch.autocast(device.type, enabled=False):
        propagate(graph, fetch, form, device, known)
        if edges:
            _cast_results(graph, edges)
            for node in graph.nodes:
                node.meta["custom"] = edges.notes
        return [_fused(graph, form, each) for each in variants]
