"""Bilinear resizing within a walk. The source is small, so the caches hold the pixels it blends."""

import triton
import triton.language as tl

from qops.triton.codes import centred
from qops.triton.upsample import mix, source_of
from qops.triton.views import View, offsets
from qops.triton.walk.images import Strip, channel_of, columns_of


@triton.jit
def _blend(
    view: View,
    source: tl.tuple,
    given: tl.tuple,
    strip: Strip,
    y: tl.tensor,
    step: tl.constexpr,
    b: tl.constexpr,
) -> tl.tensor:
    r: tl.constexpr = step.frame.shuffle
    rule: tl.constexpr = tl.constexpr(step.name)
    column, exists = columns_of(step, b)
    c, y, x = column, tl.cast(y, strip.height.dtype), strip.across
    if r > 1:
        channel = channel_of(column, step)
        c, y, x = channel // (r * r), y * r + channel // r % r, x * r + channel % r
    top, down = source_of(y, given[0][0], source[0], rule)
    left, across = source_of(x, given[1][0], source[1], rule)
    rows: tl.tuple = ()
    for i in tl.static_range(2):
        row = view.data + offsets(view, strip.n, c, tl.minimum(top + i, source[0] - 1), 0)
        pair: tl.tuple = ()
        for j in tl.static_range(2):
            places = row + offsets(view, 0, 0, 0, tl.minimum(left + j, source[1] - 1))
            pair += (centred(tl.load(places, strip.exists & exists), given[2][0]),)
        rows += (mix(pair[0], pair[1], across, False),)
    return mix(rows[0], rows[1], down, False)


@triton.jit
def resize_image(
    view: View,
    source: tl.tuple,
    given: tl.tuple,
    strip: Strip,
    top: tl.tensor,
    step: tl.constexpr,
    rows: tl.constexpr,
) -> tl.tuple:
    """The resized image's `rows` from `top` on. `given` holds the two steps and the zero point."""
    tiles: tl.tuple = ()
    for row in tl.static_range(rows):
        for b in tl.static_range(len(step.frame.blocks)):
            tiles += (_blend(view, source, given, strip, top + row, step, b),)
    return tiles
