import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qops
from qops import FLOAT, QParams, Resize
from qops.ops.cat import CAT
from tests.contract import assert_exact, assert_within_step, dequantize
from tests.ops import cases
from tests.ops.cases import DENSE, FORMATS, LAYOUTS, QUANTIZATIONS, UINT8, Operands, grid, sweep

pytestmark = pytest.mark.oldest

Q = QParams(0.02, 3)
PARTS = (Q, QParams(0.013, 200, UINT8), FLOAT)


def check(device, shapes, dim=1, layouts=DENSE[:1], out="same", resizes=None, form=None):
    """The parts take turns through `PARTS` and through `layouts`."""
    make = Operands(device)
    _, out = make.quantization(out if isinstance(out, str) else (Q, out))
    parts = [
        make.operand(shape, PARTS[i % len(PARTS)], layouts[i % len(layouts)])
        for i, shape in enumerate(shapes)
    ]
    values = [
        cases.interpolate(dequantize(part), resize) if resize else dequantize(part)
        for part, resize in zip(parts, resizes or [None] * len(parts), strict=True)
    ]
    result = qops.cat(parts, dim, resizes=resizes, out=out, memory_format=form)
    computes = any(resize and resize.mode == "bilinear" for resize in resizes or ())
    (assert_within_step if computes else assert_exact)(result, torch.cat(values, dim), out, form)


def along(shape, dim, lengths):
    dim %= len(shape)
    return [(*shape[:dim], length, *shape[dim + 1 :]) for length in lengths]


@sweep(
    dim=[0, 1, 2, -1],
    lengths=[(2,), (1, 4), (16, 32), (3, 0, 17, 2)],
    layouts=[*((layout,) for layout in LAYOUTS), DENSE, DENSE[::-1]],
    out=QUANTIZATIONS,
    form=FORMATS,
)
def test_matches_eager(provider, case):
    dim, lengths, layouts, out, form = case.values()
    check(provider, along((2, 3, 4, 5), dim, lengths), dim, layouts, out, form=form)


@sweep(
    resize=[
        Resize("nearest", scale_factors=(2.0, 2.0)),
        Resize("nearest", scale_factors=(2.1, 2.1)),
        Resize("nearest-exact", (6, 16)),
        Resize("bilinear", scale_factors=(2.0, 2.0)),
        Resize("bilinear", (6, 16), align_corners=True),
    ],
    channels=[(3, 5), (32, 16), (17, 64)],
    first=[True, False],
    layouts=[DENSE[:1], DENSE[1:], DENSE],
    out=["same", "to_uint8", "float"],
)
def test_resized_parts(provider, case):
    resize, (small, large), first, layouts, out = case.values()
    order = slice(None, None, 1 if first else -1)
    shapes = [(2, small, 3, 8), (2, large, 6, 16)]
    check(provider, shapes[order], 1, layouts, out, [resize, None][order])


@grid(dim=[0, 1, 2, 3], layouts=[DENSE[:1], DENSE[1:]])
def test_resized_parts_along_any_dimension(provider, case):
    resizes = [Resize("nearest", scale_factors=(2.2, 2.2)), Resize("nearest", (8, 8)), None]
    check(provider, [(1, 5, 4, 4), (1, 5, 3, 5), (1, 5, 8, 8)], resizes=resizes, **case)


@grid(shape=[(3,), (3, 4), (2, 3, 4), (2, 3, 2, 3, 2)], dim=[0, -1])
def test_ranks(provider, case):
    check(provider, along(case["shape"], case["dim"], (2, 3)), case["dim"])


def test_empty(provider):
    check(provider, [(0, 2, 3, 3), (0, 4, 3, 3)])


@pytest.mark.native
@pytest.mark.usefixtures("three_threads")
@grid(layouts=[DENSE[:1], DENSE[1:]])
def test_threaded(provider, case):
    resizes = [Resize("bilinear", scale_factors=(2.0, 2.0)), None]
    check(provider, [(2, 19, 61, 67), (2, 23, 122, 134)], resizes=resizes, **case)


@given(
    shape=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    dim=st.integers(0, 3),
    lengths=st.lists(st.integers(0, 35), min_size=1, max_size=3),
    layouts=st.lists(cases.layouts, min_size=1, max_size=2),
    out=cases.results,
)
@pytest.mark.sampled
def test_any_case(provider, shape, dim, lengths, layouts, out):
    check(provider, along(shape, dim, lengths), dim % len(shape), layouts, out)


@pytest.mark.compiled
def test_opcheck(device):
    make = Operands(device)
    shapes = (2, 3, 4, 5), (2, 6, 8, 10), (2, 7, 3, 3)
    parts = [make.operand(s, q, "channels_last") for s, q in zip(shapes, PARTS, strict=True)]
    resizes = [Resize("nearest", scale_factors=(2.0, 2.0)), None, Resize("bilinear", (8, 10))]
    cases.opcheck(CAT, parts, resizes, 1, Q, None)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([], {}, "parts must not be empty"),
        ([(2, 3), (2, 4)], {}, r"parts\[1\] of shape"),
        ([(2, 3), (2, 3, 1)], {}, r"parts\[1\] of shape"),
        ([(2, 3)], {"dim": 2}, "dim 2 is out of range"),
        ([()], {}, "dim 0 is out of range"),
        ([(2, 3), (2, 3)], {"resizes": [None]}, "resizes must have one entry"),
        ([(2, 3)], {"resizes": [Resize("nearest", (2, 2))]}, r"parts\[0\] must have 4"),
        ([(1, 1, 2, 2)], {"resizes": [Resize("none", (4, 4))]}, "mode must be"),
        ([(1, 1, 2, 2)], {"resizes": [Resize("nearest", (0, 4), (2.0, 2.0))]}, "size"),
    ],
)
def test_errors(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        qops.cat([Operands("cpu").operand(shape, Q) for shape in shapes], **options, out=Q)


def test_tensor_scales_are_refused():
    part = Operands("cpu").operand((2,), QParams(torch.tensor(0.1)))
    with pytest.raises(TypeError, match="parts: scales and zero points must be numbers"):
        qops.cat([part], out=Q)
