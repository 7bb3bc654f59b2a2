"""Traces the branches that sizes near calibration's take, for a file that has no architecture."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from qops.quantizer.result.part import Part
from qops.quantizer.signature import Form, Like

MOST_BRANCHES = 12

Change = tuple[float, int]  # A size becomes `size * times + plus`.


def _resized(form: Form, changes: dict[int, Change]) -> dict[str, Like]:
    """Sizes that were equal in calibration stay equal, as those of an image and its mask do."""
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


def _nearby(form: Form) -> Iterator[dict[str, Like]]:
    for batch in (1, 2, 3):
        yield _resized(form, {0: (0, batch)})
    common = [(1.0, 1), (2, 0), (1, 0), (1, -1)]
    for height, width in product(common, repeat=2):
        yield _resized(form, {-2: height, -1: width})
    for change in [*((1.0, step) for step in (2, 4, 8, 16, 32, 64)), (0.5, 0)]:
        for axes in ((-2, -1), (-2,), (-1,)):
            yield _resized(form, dict.fromkeys(axes, change))


def trace_nearby(part: Part) -> None:
    """Adds a few at most, since a model that pins its sizes would need a trace for each."""
    if part.fixed or part.skeleton is None:
        return
    for likes in _nearby(form := part.first.form):
        if len(list(part.traces())) > MOST_BRANCHES:
            return
        # The float model may refuse a size, with any kind of error.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not part.serves(call := form.blank_call(part.device, likes)):
                part.extend(call)
