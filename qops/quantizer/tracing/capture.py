"""Makes a `Trace` of a float module, or says why no graph can replace its code."""

import inspect
import operator
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from qops.graphs.mutation import overwritten, written
from qops.graphs.nodes import packet
from qops.quantizer import internals
from qops.quantizer.copies import cloned, duplicate, precision, sharing_weights, tensors, unseen
from qops.quantizer.graph import keys, names, ops
from qops.quantizer.graph.marks import CHANGING, KEPT_META, MODULES, SHAPE, SKIPPED, copy_graph
from qops.quantizer.internals import pytree
from qops.quantizer.process import quiet
from qops.quantizer.tracing import blocks, exporting, rehearsal
from qops.quantizer.tracing.normalize import normalize
from qops.quantizer.tracing.rehearsal import Untraceable
from qops.quantizer.tracing.signature import PLAIN, Call, is_channels_last
from qops.quantizer.tracing.trace import Trace

# Part of export's error message for a `forward` that keeps a computed tensor in an attribute.
_STORES = "fake tensor in the exported program constant"
# An error names the model's own line, so it skips the frames from these folders.
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


@dataclass
class Captured:
    """A new trace, with what calibration needs to run it.

    Attributes:
        graph: The trace's graph with export's fake tensors, which planning reads and may change.
        model: The float32 copy of the module that was traced, with the `settled` values in place.
        settled: The parameters that the module computes from others on its first call.
    """

    trace: Trace
    graph: Graph
    model: nn.Module
    settled: dict[str, Tensor]

    def fetch(self, name: str) -> Any:
        constants = self.trace.constants
        return constants[name] if name in constants else operator.attrgetter(name)(self.model)


def _untraceable(model: nn.Module, error: BaseException) -> Untraceable:
    """Turns an error from tracing into a short reason, with the model's line that caused it."""
    frames, cause = list[traceback.FrameSummary](), error
    for _ in range(4):
        frames += traceback.extract_tb(cause.__traceback__)
        cause = cause.__cause__ or cause.__context__ or cause
    standard = Path(sysconfig.get_path("stdlib"))
    lines = [
        (frame.filename, frame.lineno, frame.line)
        for frame in frames
        if not frame.filename.startswith(("<eval_with_key>", "<frozen"))
        and not any(map((file := Path(frame.filename)).is_relative_to, _LIBRARIES))
        and (not file.is_relative_to(standard) or "site-packages" in file.parts)
        and "sympy" not in file.parts
    ]
    if not lines and (code := getattr(inspect.unwrap(model.forward), "__code__", None)):
        lines = [(code.co_filename, code.co_firstlineno, None)]
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
    if isinstance(error, GuardOnDataDependentSymNode):
        reason = "what it does depends on a tensor's values"
    elif _STORES in reason:
        reason = "it stores a tensor that it computes"
    for name, number, text in lines[-1:]:
        reason += f" ({name}, line {number}" + (f": `{text}`)" if text else ")")
    return Untraceable(reason, getattr(error, "moving", None))


def as_dtype(call: Call, dtype: torch.dtype) -> Call:
    return pytree.tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, call)


def _in_float32(model: nn.Module, call: Call) -> tuple[nn.Module, Call]:
    """Casts the model and the call to float32, which is the precision that our ops take."""
    others = {torch.float16, torch.bfloat16, precision(model)} - {torch.float32}
    is_other = any(parameter.dtype in others for parameter in model.parameters())
    call = pytree.tree_map_only(Tensor, lambda t: t.float() if t.dtype in others else t, call)
    return duplicate(model).float() if is_other else model, call


def _without_hooks(model: nn.Module, inner: bool) -> nn.Module:
    """A copy without the root's forward hooks, or with `inner` without those of any module.

    The root's hooks run around its trace, so they must never be a part of it.
    """
    model = sharing_weights(model)
    for module in model.modules() if inner else [model]:
        for hooks in internals.hooks_of(module):
            hooks.clear()
    return model


def _require_plain(values: Any, verb: str) -> None:
    for leaf in pytree.tree_leaves(values):
        if not isinstance(leaf, (Tensor, *PLAIN)):
            raise TypeError(f"it {verb} a {type(leaf).__name__}, which a graph cannot")


def _results(model: nn.Module, calls: list[Call]) -> list[Any]:
    with unseen(model):
        return [cloned(rehearsal.run(model, call)) for call in calls]


def _is_float32_asked_for(graph: Graph) -> bool:
    """Whether an op after the last layer asks for float32, as `.float()` does."""
    pending, seen = [graph.output_node()], set[Node]()
    while pending:
        node = pending.pop()
        if any(each is torch.float32 for each in (*node.args, *node.kwargs.values())):
            return True
        sources = {n for n in node.all_input_nodes if packet(n) not in ops.LAYERS} - seen
        seen |= sources
        pending += sources
    return False


def _fixed_dtypes(model: nn.Module, call: Call, graph: Graph) -> dict[int, torch.dtype]:
    """The dtypes of the float results that do not follow the model's precision, by position."""
    own, results = precision(model), None
    if any(p.dtype != torch.float32 for p in model.parameters() if p.is_floating_point()):
        results = rehearsal.run(duplicate(model), call)
    elif _is_float32_asked_for(graph):  # The user may call `.half()` later, so try that now.
        half, own = duplicate(model).half(), torch.float16
        with suppress(Exception), internals.new_fake_mode():  # Not every model runs in float16.
            results = rehearsal.run(half, as_dtype(call, own))
    found = enumerate(pytree.tree_leaves(results))
    return {
        i: t.dtype
        for i, t in found
        if torch.is_tensor(t) and t.is_floating_point() and t.dtype != own
    }


def _following_layout(model: nn.Module, call: Call, result: Any) -> list[int]:
    """The positions of the results that are channels-last when the input images are."""

    def is_image(value: Any) -> bool:
        return torch.is_tensor(value) and value.ndim == 4

    if not all(any(map(is_image, pytree.tree_leaves(each))) for each in (call, result)):
        return []
    call = pytree.tree_map(
        lambda t: t.clone(memory_format=torch.channels_last) if is_image(t) else t, call
    )
    with suppress(RuntimeError):  # A `view` may refuse that layout.
        found = enumerate(pytree.tree_leaves(rehearsal.run(duplicate(model), call)))
        return [i for i, each in found if is_image(each) and is_channels_last(each)]
    return []


def _drop_writes_to_weights(graph: Graph, weights: set[str]) -> None:
    """Removes in-place writes to parameters. The rehearsal found that a repeat changes nothing."""
    aliases = {node for node in graph.find_nodes(op="get_attr") if node.target in weights}
    for node in list(graph.nodes):
        if aliases.intersection(written(node)):
            node.replace_all_uses_with(written(node)[0])
            graph.erase_node(node)
        elif packet(node) in (*ops.VIEWS, torch.ops.aten.detach) and node.args[0] in aliases:
            aliases.add(node)


def float_graph(module: GraphModule, model: nn.Module) -> tuple[Graph, dict[str, Any]]:
    """Turns `module`, an export of `model`, into a trace's normalized graph and its constants."""
    graph, held = copy_graph(module.graph, ("val", MODULES, SKIPPED)), tensors(model)
    _drop_writes_to_weights(
        graph, {name for name, t in held.items() if isinstance(t, nn.Parameter)}
    )
    first_names = {id(value): name for name, value in reversed(held.items())}
    constants, reads = dict[str, Any](), dict[Any, Node]()
    for node in graph.find_nodes(op="get_attr"):
        if node.target in held:
            node.target = first_names[id(held[node.target])]  # A tied weight has several names.
        else:
            constants[node.target] = operator.attrgetter(node.target)(module)
        if reads.setdefault(node.target, node) is not node:
            node.replace_all_uses_with(reads[node.target])
    normalize(graph)
    graph.eliminate_dead_code()
    constants = {
        n.target: constants[n.target]
        for n in graph.find_nodes(op="get_attr")
        if n.target in constants
    }
    keys.annotate(graph, overwritten(graph), constants.__getitem__)
    return graph, constants


def follow_device(graph: Graph, device: torch.device) -> None:
    """Replaces the device that the model was traced on by that of its input."""
    inputs = graph.find_nodes(op="placeholder")
    anchor = next(node for node in inputs if torch.is_tensor(node.meta.get("val")))
    with graph.inserting_after(inputs[-1]):
        current = graph.call_function(getattr, (anchor, "device"))

    def swap(arg: Any) -> Any:
        return current if isinstance(arg, torch.device) and arg == device else arg

    for node in graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), swap)
    if not current.users:
        graph.erase_node(current)


def _examples(graph: Graph) -> dict[str, Any]:
    """The fake tensors for `Trace.examples`, or none at all if a size depends on data.

    Views and mutated values are left out. Fusing must compute those again, to see which values
    share memory.
    """
    found = {}
    for node in graph.nodes:
        returns = (
            internals.schema_of(node.target).returns
            if isinstance(node.target, internals.OpOverload)
            else ()
        )
        is_new = len(returns) == 1 and returns[0].alias_info is None and CHANGING not in node.meta
        if (is_new or node.op == "placeholder") and SHAPE in node.meta:
            if internals.depends_on_data(node.meta["val"]):
                return {}
            found[node.name] = node.meta["val"]
    return found


Exported = Callable[[GraphModule], None]


def _capture(
    model: nn.Module,
    call: Call,
    sizes: Any,
    stack: names.Stack,
    exported: Exported | None,
    drops_effects: bool,
) -> Captured:
    if any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        raise Untraceable("it holds TorchScript")
    _require_plain(call, "takes")
    hooked, subject = _without_hooks(model, False), _without_hooks(model, True)
    has_hooks = any(any(internals.hooks_of(each)) for each in hooked.modules())
    # Leave out hooks that do not change the result, so that they never see fake tensors.
    if has_hooks:
        ours, theirs = (_results(duplicate(each), [call]) for each in (hooked, subject))
        has_hooks = not rehearsal.is_close(ours, theirs, tolerance=0)
    real, given = hooked if has_hooks else subject, call
    model, call = _in_float32(real, call)
    seen = rehearsal.rehearse(model, call)
    if seen.effect and not drops_effects:
        raise seen.effect
    _require_plain(seen.results, "returns")
    if seen.settled:
        model = duplicate(model)
        for name, value in seen.settled.items():
            model.get_parameter(name).data = value

    module, form = exporting.export(model, call, sizes)
    if exported:
        exported(module)
    blocks.inline(module)
    module.recompile()
    flat: list[Call] = [(tuple(pytree.tree_leaves(c)), {}) for c in (call, rehearsal.dimmed(call))]
    if not rehearsal.is_close(seen.results, _results(duplicate(module), flat)):
        raise Untraceable("it keeps state in Python, or its trace gives other results")
    graph, constants = float_graph(module, model)
    changing = overwritten(graph)
    form.writes_inputs = not changing.isdisjoint(graph.find_nodes(op="placeholder"))
    if precision(real) != torch.float32 and any(
        n.op == "get_attr" and n.target not in constants for n in changing
    ):
        raise Untraceable(f"it writes to a buffer in {precision(real)}")
    names.nest(graph, stack)
    kept = copy_graph(graph, ("val", *KEPT_META))
    follow_device(kept, device_of(call))
    trace = Trace(
        copy_graph(kept),
        constants,
        form,
        internals.outputs_of(module),
        seen.reads,
        _fixed_dtypes(real, given, graph),
        _following_layout(model, call, seen.results[0]),
        is_spare=has_hooks,
        examples=_examples(graph),
    )
    return Captured(trace, graph, model, seen.settled)


def capture(
    model: nn.Module,
    call: Call,
    sizes: Any,
    stack: names.Stack,
    exported: Exported | None = None,
    drops_effects: bool = False,
) -> Captured:
    """Traces a `model` that is in eval mode, or raises `Untraceable`.

    Args:
        sizes: Export's `dynamic_shapes`, None to make all sizes dynamic, or False to fix them.
        stack: Where `model` sits in the whole model, for the names of its ops.
        exported: A callback that gets export's graph before it is inlined and normalized.
        drops_effects: Trace even if the module has side effects that the graph will lack.
    """
    try:
        with quiet(), torch.autocast(device_of(call).type, enabled=False):
            return _capture(model, call, sizes, stack, exported, drops_effects)
    except Exception as error:
        raise _untraceable(model, error) from error


def device_of(call: Call) -> torch.device:
    return next(
        (t.device for t in pytree.tree_leaves(call) if torch.is_tensor(t)), torch.device("cpu")
    )
