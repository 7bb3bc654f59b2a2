"""Traces a float module into a graph that takes any size the traced code allows."""

import inspect
import io
import logging
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from itertools import combinations, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo
from torch.utils import _pytree as pytree

from qops.quantizer import blocks, guards, places, recurrent, rehearsal
from qops.quantizer.copies import cloned, duplicate
from qops.quantizer.rebinding import rebinding
from qops.quantizer.signature import PLAIN, Binder, Call, Form, Like
from qops.quantizer.sizes import ShortSizes, free_ints

aten = torch.ops.aten

_MOST_TRIALS = 64
_MOST_EXPORTS = 3
_STORES = "fake tensor in the exported program constant"
_OURS = (Path(torch.__file__).parent, Path(__file__).parents[1])


class Ways(NamedTuple):
    """What tracing may do, which a release before it did not.

    Attributes:
        inline: Opens `no_grad` and `autocast` blocks.
        rebinds: Follows weights that `forward` computes and assigns to a parameter's `.data`.
    """

    inline: bool = True
    rebinds: bool = True


_EVERY_WAY = Ways()


class Untraceable(ValueError):
    """The message gives the reason, and the line of the model where there is one."""


def _untraceable(model: nn.Module, error: BaseException) -> Untraceable:
    frames, cause = list[traceback.FrameSummary](), error
    for _ in range(4):
        frames += traceback.extract_tb(cause.__traceback__)
        cause = cause.__cause__ or cause.__context__ or cause
    standard = Path(sysconfig.get_path("stdlib"))
    lines = [
        (frame.filename, frame.lineno, frame.line)
        for frame in frames
        if not frame.filename.startswith(("<eval_with_key>", "<frozen"))
        and not any(map((file := Path(frame.filename)).is_relative_to, _OURS))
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
    return Untraceable(reason)


@contextmanager
def _quiet() -> Iterator[None]:
    """A failed export prints and logs whole graphs."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _widened(call: Call) -> Iterator[Call]:
    """Variants of `call` with leading dimensions of size 1 doubled, as many as possible first."""
    tensors = filter(torch.is_tensor, pytree.tree_leaves(call))
    units = {(t.shape, d): None for t in tensors for d in range(min(t.ndim, 2)) if t.shape[d] == 1}
    subsets = (chosen for n in range(len(units), 0, -1) for chosen in combinations(units, n))
    for chosen in islice(subsets, _MOST_TRIALS):

        def widen(t: torch.Tensor, chosen: tuple[Any, ...] = chosen) -> torch.Tensor:
            return t.repeat([1 + ((t.shape, d) in chosen) for d in range(t.ndim)])

        yield pytree.tree_map_only(torch.Tensor, widen, call)


def _runs(model: nn.Module, call: Call) -> bool:
    try:
        rehearsal.run(duplicate(model), call)
    except Exception:  # Models refuse a shape with every kind of error.
        return False
    return True


def take_inputs_flat(graph: torch.fx.Graph, outputs: Any) -> None:
    """Makes the graph's code take one argument for each input, and return `outputs`."""
    inputs = graph.find_nodes(op="placeholder")
    for node in inputs:
        node.target, node.args = node.name, ()
    names = [node.name for node in inputs]
    graph.set_codegen(
        _PyTreeCodeGen(_PyTreeInfo(names, pytree.tree_structure((tuple(names), {})), outputs))
    )


def _program(model: nn.Module, call: Call, shapes: Any, rebinds: bool) -> ExportedProgram:
    try:
        return torch.export.export(duplicate(model), *call, dynamic_shapes=shapes)
    except RuntimeError as error:
        if not (rebinds and _STORES in str(error)):
            raise
    return torch.export.export(rebinding(duplicate(model)), *call, dynamic_shapes=shapes)


def _export(model: nn.Module, call: Call, sizes: Any, ways: Ways) -> tuple[GraphModule, Form]:
    # Separate tensors, or one that is passed twice would be traced as a single input.
    call = pytree.tree_map_only(
        torch.Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), call
    )
    leaves, shapes = pytree.tree_leaves(call), None if sizes is False else sizes
    if sizes is None:
        shapes = torch.export.ShapesCollection()
        for value in filter(torch.is_tensor, leaves):
            shapes[value] = [Dim.AUTO] * value.ndim
    with (
        # Inner sizes of 1 are not special.
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        recurrent.StandIns(),
        ShortSizes(),
        nullcontext() if sizes is False else free_ints(model),
    ):
        program = _program(model, call, shapes, ways.rebinds)
    module = program.module(check_guards=False)
    module._forward_pre_hooks.clear()  # Export's checks, which the form replaces.
    recurrent.restore(module.graph)
    for node in module.graph.find_nodes(op="call_function", target=aten.detach_.default):
        if node.args[0].target is not aten.lift_fresh_copy.default:  # It may be a view.
            node.target = aten.detach.default
    if ways.inline:
        blocks.inline(module)
    take_inputs_flat(module.graph, module._out_spec)
    places.mark(module)
    module.recompile()

    named = Binder(inspect.signature(model.forward)).name(*call)
    specs = [None if (s := pytree.tree_structure(v)).is_leaf() else s for v in named.values()]
    inputs = {
        node.name: Like(tuple(value.shape), value.dtype) if torch.is_tensor(value) else value
        for node, value in zip(module.graph.find_nodes(op="placeholder"), leaves, strict=True)
    }
    conditions = guards.conditions(module.graph, program.range_constraints if sizes else {})
    return module, Form(list(named), len(call[0]), specs, inputs, conditions)


def _attempts(model: nn.Module, call: Call, sizes: Any, ways: Ways) -> tuple[GraphModule, Form]:
    """Tries free sizes, and then fixed ones."""
    try:
        return _export(model, call, sizes, ways)
    except (GuardOnDataDependentSymNode, NotImplementedError):
        raise
    except Exception:
        if sizes is not None:
            raise
    return _export(model, call, False, ways)


def _general(model: nn.Module, call: Call, sizes: Any, ways: Ways) -> tuple[GraphModule, Form]:
    # Tracing can pin a batch size of 1, and only the model knows which dimension is the batch.
    wider = (wide for wide in _widened(call) if sizes is None and _runs(model, wide))
    for wide in islice(wider, _MOST_EXPORTS):
        try:
            module, form = _export(model, wide, sizes, ways)
        except (GuardOnDataDependentSymNode, NotImplementedError):
            raise
        except Exception:
            break
        leaves = pytree.tree_leaves(call)
        if form.sizes_fit(*leaves) and _runs(module, (tuple(leaves), {})):
            return module, form
    return _attempts(model, call, sizes, ways)


def in_float32(model: nn.Module, call: Call, dtype: torch.dtype) -> tuple[nn.Module, Call]:
    """The ops take float32, so that is what a graph runs in whatever the model's precision."""
    others = {torch.float16, torch.bfloat16, dtype} - {torch.float32}

    def cast(value: torch.Tensor) -> torch.Tensor:
        return value.float() if value.dtype in others else value

    if any(parameter.dtype in others for parameter in model.parameters()):
        model = duplicate(model).float()
    return model, pytree.tree_map_only(torch.Tensor, cast, call)


def capture(
    model: nn.Module, call: Call, sizes: Any = None, *, first: bool = True, ways: Ways = _EVERY_WAY
) -> tuple[GraphModule, Form]:
    """Exports a float32 `model` that is in eval mode, or raises `Untraceable`.

    Args:
        sizes: Export's `dynamic_shapes`, None to free all sizes, or False to fix them.
        first: Also checks the graph against the model, and frees a batch size of 1.
    """
    try:
        with _quiet(), torch.autocast(device_of(call).type, enabled=False):
            _require_plain(call, "takes")
            if not first:
                return _attempts(model, cloned(call), sizes, ways)
            expected = rehearsal.twice(model, call)
            _require_plain(expected, "returns")
            module, form = _general(model, call, sizes, ways)
            rehearsal.require_same(module, call, expected)
    except Exception as error:
        raise _untraceable(model, error) from error
    return module, form


def device_of(call: Call) -> torch.device:
    return next(filter(torch.is_tensor, pytree.tree_leaves(call))).device


def _require_plain(values: Any, verb: str) -> None:
    for leaf in pytree.tree_leaves(values):
        if not isinstance(leaf, (torch.Tensor, *PLAIN)):
            raise TypeError(f"it {verb} a {type(leaf).__name__}, which a graph cannot")
