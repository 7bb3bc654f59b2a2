"""Runs `torch.export` on a module, with as many dynamic sizes as its code allows."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import combinations, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from qops.quantizer import internals
from qops.quantizer.copies import duplicate, sharing_weights
from qops.quantizer.internals import pytree
from qops.quantizer.tracing import guards, rehearsal, stand_ins
from qops.quantizer.tracing.signature import Call, Form
from qops.quantizer.tracing.sizes import ShortSizes, TooLong, free_ints

aten = torch.ops.aten

# Limits on the variants from `_widened`: how many are run eagerly, and how many are exported.
_MOST_TRIALS = 64
_MOST_EXPORTS = 3
_DATA: Any = Tensor.data
# After these errors, export is not tried again with other sizes.
_HOPELESS = (GuardOnDataDependentSymNode, NotImplementedError)


class _SettledWeights(TorchFunctionMode):
    """Leaves out assignments to a parameter's `.data`. The rehearsal has made them already."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], nn.Parameter) and func in (_DATA.__get__, _DATA.__set__):
            return args[0].detach() if func == _DATA.__get__ else None
        return func(*args, **(kwargs or {}))


def _with_settled_weights(model: nn.Module) -> nn.Module:
    """Runs `forward` under `_SettledWeights`, entered last so that it sees calls before export."""
    forward = model.forward

    @functools.wraps(forward)
    def settled(*args: Any, **kwargs: Any) -> Any:
        with _SettledWeights():
            return forward(*args, **kwargs)

    vars(model)["forward"] = settled
    return model


def _export(
    model: nn.Module, call: Call, sizes: Any, frees_ints: bool = True
) -> tuple[GraphModule, Form]:
    # Clone the tensors, or export would trace one that is passed twice as a single input.
    call = pytree.tree_map_only(
        Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), call
    )
    shapes = None if sizes is False else sizes
    if sizes is None:
        shapes = torch.export.ShapesCollection()
        for value in filter(torch.is_tensor, pytree.tree_leaves(call)):
            shapes[value] = [Dim.AUTO] * value.ndim
    frees_ints = frees_ints and sizes is not False
    try:
        with (
            torch.enable_grad(),  # Otherwise export would not record the model's `no_grad` blocks.
            internals.size_oblivious(),
            stand_ins.StandIns(),
            ShortSizes(),
            free_ints(model) if frees_ints else nullcontext(),
        ):
            subject = _with_settled_weights(sharing_weights(model))
            program = torch.export.export(subject, *call, dynamic_shapes=shapes)
    except TypeError:
        if not frees_ints:
            raise
        # Code such as `dtype=int` needs the real `int`, so try again without `free_ints`.
        return _export(model, call, sizes, False)
    module = program.module(check_guards=False)
    for hooks in internals.hooks_of(module):
        hooks.clear()  # These hooks are export's input checks, which `Form` replaces.
    stand_ins.restore(module.graph)
    for node in module.graph.find_nodes(op="call_function", target=aten.detach_.default):
        # The argument may be a view, which cannot be detached in place.
        if node.args[0].target is not aten.lift_fresh_copy.default:
            node.target = aten.detach.default
    internals.take_inputs_flat(module.graph, internals.outputs_of(module))
    module.recompile()
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    conditions = guards.conditions(module.graph, program.range_constraints if sizes else {})
    return module, Form.of(inspect.signature(model.forward), call, names, conditions)


def _widened(call: Call) -> Iterator[Call]:
    """Variants of `call` with leading dimensions of size 1 doubled, as many as possible first."""
    tensors = filter(torch.is_tensor, pytree.tree_leaves(call))
    units = {(t.shape, d): None for t in tensors for d in range(min(t.ndim, 2)) if t.shape[d] == 1}
    subsets = (chosen for n in range(len(units), 0, -1) for chosen in combinations(units, n))
    for chosen in islice(subsets, _MOST_TRIALS):

        def widen(t: Tensor, chosen: tuple[Any, ...] = chosen) -> Tensor:
            return t.repeat([1 + ((t.shape, d) in chosen) for d in range(t.ndim)])

        yield pytree.tree_map_only(Tensor, widen, call)


def runs(model: nn.Module, call: Call) -> bool:
    try:
        rehearsal.run(duplicate(model), call)
    except Exception:  # Models refuse a shape with every kind of error.
        return False
    return True


def export(model: nn.Module, call: Call, sizes: Any) -> tuple[GraphModule, Form]:
    """Exports `model`, and returns the graph module and the `Form` of the calls that it serves.

    `sizes` is export's `dynamic_shapes`, or False to fix all sizes. With None they are dynamic
    where possible, and fixed if that export fails.
    """
    if sizes is not None:
        return _export(model, call, sizes)
    # Export may specialize on a batch size of 1. We do not know which dimension is the batch, so
    # first try the doubled inputs that the model accepts.
    wider = islice((wide for wide in _widened(call) if runs(model, wide)), _MOST_EXPORTS)
    leaves = pytree.tree_leaves(call)
    try:
        try:
            for wide in wider:
                module, form = _export(model, wide, None)
                if form.sizes_fit(*leaves) and runs(module, (tuple(leaves), {})):
                    return module, form
        except (*_HOPELESS, TooLong):
            raise
        except Exception:
            pass
        return _export(model, call, None)
    except _HOPELESS:
        raise
    except Exception:
        return _export(model, call, False)
