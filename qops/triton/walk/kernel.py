"""The kernel of a walk, which unrolls the plan's steps at compile time."""

import triton
import triton.language as tl

from qops.spec.walk import Plan, Step
from qops.triton.codes import centred
from qops.triton.epilogue import activate
from qops.triton.packed import nearest_integers, saturate
from qops.triton.views import divide
from qops.triton.walk.images import Strip, load_image, load_vector, prefetch_row, store_image
from qops.triton.walk.products import load_filters, multiply_pixels, multiply_windows
from qops.triton.walk.resize import resize_image


@triton.constexpr_function
def _dtype(name: str) -> tl.dtype:
    return getattr(tl, name)


@triton.constexpr_function
def _step(plan: Plan, index: int) -> Step:
    return plan.steps[index]


@triton.jit
def _compute(x: tl.tuple, step: tl.constexpr) -> tl.tensor:
    """Computes an elementwise `step` on one tile of each of its operands `x`."""
    if step.op == "fma":
        result = tl.fma(x[0], x[1], x[2])
    elif step.op == "add":
        result = x[0] + x[1]
    elif step.op == "sub":
        result = x[0] - x[1]
    elif step.op == "mul":
        result = x[0] * x[1]
    elif step.op == "div":
        result = x[0] / x[1]
    elif step.op == "round":
        result = nearest_integers(x[0])
    elif step.op == "activation":
        result = activate(x[0], tl.constexpr(step.name), x[1], x[2], x[1])
    elif step.op == "centre":
        result = centred(x[0], x[1], True)
    elif step.op == "saturate":
        result = saturate(x[0], _dtype(step.name))
    elif step.op == "lookup":
        index = x[0].to(tl.int32) + (128 if x[0].dtype == tl.int8 else 0)
        pairs = tl.gather(x[1], (index >> 1).reshape(index.numel), 0).reshape(index.shape)
        result = (pairs >> (index & 1) * 8).to(_dtype(step.name))
    elif step.name == "uint8":
        result = x[0].to(tl.int32).to(tl.uint8)
    else:
        tl.static_assert(step.op == "cast", "this step has no Triton code")
        result = x[0].to(_dtype(step.name)).to(tl.float32)
    return result


@triton.jit
def _each(values: tl.tuple, step: tl.constexpr, rows: tl.constexpr) -> tl.tuple:
    """Computes an elementwise `step` on every tile.

    Operands with fewer tiles repeat: a number has one in all, and a vector one for each block.
    """
    tiles: tl.tuple = ()
    for i in tl.static_range(rows * len(step.frame.blocks)):
        given: tl.tuple = ()
        for j in tl.static_range(len(values)):
            given += (values[j][i % len(values[j])],)
        tiles += (_compute(given, step),)
    return tiles


@triton.jit
def _cat(values: tl.tuple, rows: tl.constexpr) -> tl.tuple:
    """Concatenates values along the channels, which only regroups their tiles."""
    tiles: tl.tuple = ()
    for row in tl.static_range(rows):
        for j in tl.static_range(len(values)):
            for b in tl.static_range(len(values[j]) // rows):
                tiles += (values[j][row * (len(values[j]) // rows) + b],)
    return tiles


@triton.jit
def _operands(values: tl.tuple, step: tl.constexpr) -> tl.tuple:
    given: tl.tuple = ()
    for j in tl.static_range(len(step.reads)):
        given += (values[step.reads[j]],)
    return given


@triton.jit
def _take_fixed_step(
    views: tl.tuple, numbers: tl.tuple, values: tl.tuple, step: tl.constexpr, tile: tl.constexpr
) -> tl.tuple:
    """Computes a step that does not depend on the pixel."""
    if step.op == "number":
        return (tl.cast(numbers[step.slot], tl.float32),)
    elif step.op == "table":
        pairs = tl.full((128,), 0, tl.float32)
        for i in tl.static_range(128):
            pairs = tl.where(tl.arange(0, 128) == i, numbers[step.slot + i], pairs)
        return (pairs.to(tl.int32),)
    elif step.op == "vector":
        return load_vector(views[step.slot], step)
    elif step.op == "filters":
        return load_filters(views, step, tile)
    else:
        return _each(values, step, 1)


@triton.jit
def _take_step(
    views: tl.tuple,
    sources: tl.tuple,
    values: tl.tuple,
    strip: Strip,
    top: tl.tensor,
    step: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """Computes a step for the `tile.depth` rows from `top` on. `values` are its operands."""
    if step.op == "load":
        return load_image(views[step.slot], strip, top, step, tile.depth)
    elif step.op == "store":
        store_image(views[step.slot], values[0], strip, top, step)
        return values[0]
    elif step.op == "resize":
        source = sources[2 * step.slot] >> 1, sources[2 * step.slot + 1] >> 1
        return resize_image(views[step.slot], source, values, strip, top, step, tile.depth)
    elif step.op == "cat":
        return _cat(values, tile.depth)
    elif step.op != "product":
        return _each(values, step, tile.depth)
    elif step.slot < 0:
        return multiply_pixels(views, values[0], values[1], step, tile)
    else:
        source = sources[2 * step.slot] >> 1, sources[2 * step.slot + 1] >> 1
        return multiply_windows(views, values, source, strip, top, step, tile)


@triton.jit
def _prefetch(
    views: tl.tuple, sources: tl.tuple, strip: Strip, y: tl.tensor, step: tl.constexpr
) -> None:
    """Prefetches the input rows that `step` needs for output row `y` but not for the rows above."""
    if step.op == "load" and step.frame.shuffle == 1:
        prefetch_row(views[step.slot], strip, y, strip.across, step.size)
    elif step.op == "product" and step.slot >= 0:
        window: tl.constexpr = step.product.window
        height, width = sources[2 * step.slot] >> 1, sources[2 * step.slot + 1] >> 1
        reach: tl.constexpr = (window.size[0] - 1) * window.dilation[0] - window.padding[0]
        across = tl.minimum(strip.across * window.stride[1], width - 1)
        for i in tl.static_range(min(window.stride[0], window.size[0])):
            row = tl.minimum(tl.maximum(y * window.stride[0] + (reach - i), 0), height - 1)
            prefetch_row(views[step.slot], strip, row, across, step.product.inputs)
            if step.low_slot >= 0:
                prefetch_row(views[step.low_slot], strip, row, across, step.product.inputs)


@triton.jit
def _take_rows(
    views: tl.tuple,
    sources: tl.tuple,
    values: tl.tuple,
    strip: Strip,
    top: tl.tensor,
    plan: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Runs all per-pixel steps on the rows from `top` on, after prefetching for later rows."""
    for row in tl.static_range(tile.depth * (tile.stages > 1)):
        ahead = tl.minimum(top + (tile.depth * (tile.stages - 1) + row), strip.height - 1)
        for i in tl.static_range(tl.constexpr(plan.fixed), len(plan.steps)):
            _prefetch(views, sources, strip, ahead, _step(plan, i))
    for i in tl.static_range(tl.constexpr(plan.fixed), len(plan.steps)):
        given = _operands(values, _step(plan, i))
        values += (_take_step(views, sources, given, strip, top, _step(plan, i), tile),)


@triton.jit(do_not_specialize=["band"])
def walk_kernel(
    views: tl.tuple,
    numbers: tl.tuple,
    sources: tl.tuple,
    pixels: tl.tuple,
    band: tl.tensor,
    wide: tl.constexpr,
    plan: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Runs `plan` on every pixel of [N, H, W] images.

    A program first computes the steps that do not depend on the pixel, such as loading weights. It
    then takes `tile.rows` pixel columns down `band` rows, `tile.depth` rows at a time.

    `views` and `numbers` are indexed by the steps' slots. `pixels` is (N, H, W), and `sources`
    holds a height and a width for each product's or resize's input, all as `2 * size + 1`.
    """
    batch, height, width = pixels[0] >> 1, pixels[1] >> 1, pixels[2] >> 1
    number = tl.program_id(0).to(tl.int64 if wide else tl.int32)
    down, first = divide(number, (tl.cast(batch, number.dtype) * width - 1) // tile.rows + 1)
    n, across = divide(first * tile.rows + tl.arange(0, tile.rows)[:, None], width)
    values: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(plan.fixed)):
        given = _operands(values, _step(plan, i))
        values += (_take_fixed_step(views, numbers, given, _step(plan, i), tile),)
    end = tl.minimum((down + 1) * band, height)
    for top in tl.range(down * band, end, tile.depth, num_stages=1):
        # This is 0, but the compiler cannot tell, and so computes the addresses anew in each row.
        nothing = tl.minimum(top, 0) if tile.is_frugal else 0
        strip = Strip(n, across + nothing, n < batch, tl.cast(height, number.dtype))
        _take_rows(views, sources, values, strip, top, plan, tile)
