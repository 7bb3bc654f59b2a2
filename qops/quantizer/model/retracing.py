"""Traces a quantized model again, for `save` and for loading. Running a model never traces."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, product

import torch
from torch import nn

from qops.quantizer import internals
from qops.quantizer.copies import device_of_model, precision
from qops.quantizer.graph import names
from qops.quantizer.process import TRACING
from qops.quantizer.runtime.part import Setup
from qops.quantizer.tracing.capture import as_dtype, capture
from qops.quantizer.tracing.rehearsal import Untraceable
from qops.quantizer.tracing.signature import Binder, Call, Form, Like
from qops.quantizer.tracing.trace import Trace
from qops.quantizer.watching import Visit, watched

# Nearby sizes are no longer traced once a part has more traces, or more nodes in all, than this.
_MOST_NEARBY, _MOST_NEARBY_NODES = 12, 12_000

Change = tuple[float, int]  # `(times, plus)`: a size becomes `size * times + plus`.


def example_of(module: nn.Module, form: Form, likes: dict[str, Like] | None = None) -> Call:
    """A dummy call of `module` with the sizes of `form`, or with those in `likes`."""
    return as_dtype(form.blank_call(device_of_model(module), likes), precision(module))


def example_for(model: nn.Module, path: str, forms: Mapping[str, Form]) -> Call | None:
    """A dummy call of the module at `path`, or None if none can be found.

    If `forms` has no form for it, an enclosing module that has one is run to record the call.
    """
    found: list[Call] = []
    for outer, _ in reversed(names.stack_of(model, path)):
        if outer in forms and not found:
            call = example_of(model.get_submodule(outer), forms[outer])
            if outer == path:
                return call
            with watched(model, lambda each, _, call: found.extend([call] if each == path else [])):
                Visit(outer, call).run(model)
    return found[0] if found else None


def traces_for(
    module: nn.Module, calls: Iterable[Call], stack: names.Stack, fixed: bool
) -> list[Trace]:
    """Traces the float `module` on each call, and skips any that fails. `fixed` fixes all sizes."""
    found = []
    for call in calls:
        with TRACING, suppress(Untraceable), torch.inference_mode(False), internals.outside_modes():
            found.append(capture(module, call, False if fixed else None, stack).trace)
    return found


def traced_again(module: nn.Module, setup: Setup) -> Setup:
    """`setup` with its calibrated traces made anew from the float `module`, and no others."""
    forms = [trace.form for trace in setup.traces if trace.is_calibrated]
    calls = [example_of(module, form) for form in forms]
    traces = traces_for(module, calls, setup.stack, all(form.is_fixed for form in forms))
    return replace(setup, traces=traces, outdated=None, digest=None)


def _resized(form: Form, changes: dict[int, Change]) -> dict[str, Like]:
    """The tensor inputs of `form`, with `changes` applied to their sizes by axis.

    Only sizes that equal those of the input of highest rank change, so that an image and its mask
    stay alike.
    """
    likes = {name: like for name, like in form.inputs.items() if isinstance(like, Like)}
    main = max((like.shape for like in likes.values()), key=len)
    resized = {}
    for name, (shape, dtype) in likes.items():
        new, rank = list(shape), min(len(shape), len(main))
        for axis, (times, plus) in changes.items():
            if -rank <= axis < rank and shape[axis] == main[axis]:
                new[axis] = max(int(shape[axis] * times) + plus, 1)
        resized[name] = Like(tuple(new), dtype)
    return resized


def _other_sizes(form: Form) -> Iterator[dict[str, Like]]:
    """Inputs whose last two sizes are near the traced ones, and may take other branches."""
    common = [(1.0, 1), (2, 0), (1, 0), (1, -1)]
    for height, width in product(common, repeat=2):
        if (height, width) != ((1, 0), (1, 0)):
            yield _resized(form, {-2: height, -1: width})
    for change in [*((1.0, step) for step in (2, 4, 8, 16, 32, 64)), (0.5, 0)]:
        for axes in ((-2, -1), (-2,), (-1,)):
            yield _resized(form, dict.fromkeys(axes, change))


def _nearby(module: nn.Module, form: Form, binder: Binder) -> Iterator[Call]:
    """Dummy calls with batch sizes of 1 to 3, and with other heights and widths.

    The latter are left out if the trace accepts none of them: the model then pins its size, and
    each size would need a trace of its own.
    """

    def calls(likes: Iterable[dict[str, Like]]) -> Iterator[Call]:
        return (example_of(module, form, each) for each in likes)

    yield from calls(_resized(form, {0: (0, batch)}) for batch in (1, 2, 3))
    if any(form.inputs_for(binder, binder.name(*each)) for each in calls(_other_sizes(form))):
        yield from calls(_other_sizes(form))


def spares(module: nn.Module, setup: Setup, binder: Binder) -> list[Trace]:
    """Extra traces, for the calls that no trace took and the branches that nearby sizes take.

    They run only if the file is loaded without its architecture.
    """
    form, found = setup.traces[0].form, list[Trace]()
    fixed = form.is_fixed
    missed = [example_of(module, each) for each in setup.misses.values()]
    nearby = () if fixed else _nearby(module, form, binder)
    for index, call in enumerate(chain(missed, nearby)):
        every = [*setup.traces, *found]
        is_full = (
            len(every) > _MOST_NEARBY or sum(len(t.graph.nodes) for t in every) > _MOST_NEARBY_NODES
        )
        if index >= len(missed) and is_full:
            break
        if all(each.form.inputs_for(binder, binder.name(*call)) is None for each in every):
            found += traces_for(module, [call], setup.stack, fixed)
    return [replace(each, is_calibrated=False, is_spare=True) for each in found]
