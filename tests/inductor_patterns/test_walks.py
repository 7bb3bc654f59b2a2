"""The GPU's walks, on hand-written q/dq graphs and on quantized models."""

import os
import random
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import inductor_patterns
import qops
import qops.triton.walk
from inductor_patterns.rewrite import rewrite
from inductor_patterns.walks import fuse_walks
from qops import FLOAT
from qops.ops import replay, walk
from qops.ops.lookup import LOOKUP
from qops.ops.pointwise import POINTWISE
from qops.triton import repack, tiles, views
from qops.triton.launch import launch
from tests import contract
from tests.contract import unfused
from tests.inductor_patterns.harness import OUT, codes, decomposed, dq, q, run
from tests.triton.calls import replace_launch

aten = torch.ops.aten
NHWC = torch.channels_last


@pytest.fixture(autouse=True)
def _in_short_bands(monkeypatch):
    """A small image would give each row a program of its own."""
    monkeypatch.setattr(tiles, "rows_of_walk", lambda *_: 4)
    with torch.no_grad():
        yield


def with_walks(graph):
    rewrite(graph)
    fuse_walks(graph)


class Layer:
    """A convolution of codes, whose results spread over about ±3."""

    def __init__(self, device, inputs, outputs, taps=3, dtype=torch.int8, shift=0, **window):
        taps = taps if isinstance(taps, tuple) else (taps, taps)
        self.codes = codes(outputs, inputs, *taps, device=device, dtype=dtype)
        self.scales = (
            (0.5 + torch.rand(outputs, device=device)) / 250 / self.codes[0].numel() ** 0.5
        )
        middle = 0 if dtype.is_signed else 128
        self.zeros = middle + torch.randint(-shift, shift + 1, [outputs], device=device)
        self.bias = torch.randn(outputs, device=device)
        self.window = {"padding": (taps[0] // 2, taps[1] // 2)} | window

    def __call__(self, x, bias=True):
        limits = torch.iinfo(self.codes.dtype)
        given = self.codes, self.scales, self.zeros, 0, limits.min, limits.max, self.codes.dtype
        weight = decomposed.dequantize_per_channel(*given)
        return F.conv2d(x, weight, self.bias if bias else None, **self.window)


def rounded(x, scale=0.04, zero_point=-3):
    return dq(q(x, scale, zero_point), scale, zero_point)


def check(function, *inputs, launches=1, others=()):
    """All of `function` runs as so many walks and the `others`, and its floats are eager's."""
    done = run(function, *inputs, rewrite=with_walks)
    assert done.fused == Counter({"_walk": launches}) + Counter(others)
    for found, expected in zip(*map(tree_leaves, (done.result, function(*inputs))), strict=True):
        contract.assert_same_layout(found, expected)
        if expected.dtype == torch.float32:
            contract.assert_within_step(found, expected, FLOAT)
    return done


def share_of_far_pixels(found, expected):
    return ((found - expected).abs() > 1e-4 * expected.abs().max()).any(1).float().mean()


def check_rounded(function, *inputs, **options):
    """As `check`, for a graph that rounds sums, which may then tip the other way here and there."""
    done = run(function, *inputs, rewrite=with_walks)
    assert done.fused == Counter({"_walk": options.get("launches", 1)})
    contract.assert_same_layout(done.result, expected := function(*inputs))
    assert share_of_far_pixels(done.result, expected) < 0.03


LAYERS = {
    "28": (28, 28, 3, {}),
    "46_to_48": (46, 48, 3, {}),
    "rgb": (3, 26, 3, {}),
    "64": (64, 64, 3, {"shift": 100}),
    "to_rgb": (52, 3, 3, {}),
    "strided": (16, 16, 3, {"stride": 2, "padding": 0}),
    "dilated": (24, 30, 3, {"dilation": (2, 3), "padding": (1, 4), "shift": 9}),
    "long": (5, 17, (5, 7), {"stride": (1, 2)}),
    "one_pixel": (112, 100, 1, {"shift": 9}),
    "unsigned": (30, 40, 3, {"dtype": torch.uint8, "shift": 127}),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.compiled
def test_a_layer(triton_device, name):
    inputs, outputs, taps, options = LAYERS[name]
    layer = Layer(triton_device, inputs, outputs, taps, **options)
    x = codes(2, inputs, 7, 37, device=triton_device, dtype=options.get("dtype", torch.int8))
    x = x.contiguous(memory_format=NHWC) if outputs % 4 else x

    def unrounded(x):
        return F.leaky_relu(layer(dq(x, 0.05, 101)), 0.1)

    contract.assert_within_step(check(lambda x: q(unrounded(x)), x).result, unrounded(x), OUT)


def check_a_gate(device):
    """It gives both floats and codes."""
    layer, gains = Layer(device, 26, 26), torch.rand(26, 1, 1, device=device) + 0.5
    x, stream = codes(1, 26, 7, 9, device=device), torch.randn(1, 26, 7, 9, device=device)

    def gate(x, stream):
        y = layer(dq(x))
        y = (y + stream) * (y.sigmoid() - 0.5)
        return y, q(y * gains)

    floats, result = check(gate, x, stream).result
    contract.assert_within_step(result, floats * gains, OUT)


@pytest.mark.parametrize(("rows", "wide_from"), [(1, 0), (2, views.WIDE_FROM)])
def test_a_gate(triton_device, monkeypatch, request, rows, wide_from):
    monkeypatch.setattr(tiles, "walking", lambda *_: tiles.Tile(64, 256, rows, stages=2))
    monkeypatch.setattr(views, "WIDE_FROM", wide_from)
    views._layout.cache_clear()
    request.addfinalizer(views._layout.cache_clear)
    check_a_gate(triton_device)


@pytest.mark.parametrize(("inputs", "outputs", "shift"), [(3, 28, 0), (46, 48, 9)])
@pytest.mark.long(but=["*3-28-0*"])
def test_both_bytes_of_a_wide_input_share_a_launch(triton_device, inputs, outputs, shift):
    layer = Layer(triton_device, inputs, outputs, shift=shift)
    x = torch.rand(2, inputs, 5, 9, device=triton_device)

    def wide(x):
        high = rounded(x := (x - 0.4) * 255, 1.3, 7)
        low = rounded(x - high, 1.3 / 255, 0)
        return F.silu(layer(high) + layer(low, bias=False))

    check(wide, x, launches=2)


@pytest.mark.parametrize(("middle", "shift"), [(46, 0), (16, 20)])
def test_one_by_one_layers_follow_in_registers(triton_device, middle, shift):
    first, second = (
        Layer(triton_device, 16, middle),
        Layer(triton_device, middle, 30, 1, shift=shift),
    )
    x = codes(1, 16, 5, 40, device=triton_device)
    check_rounded(lambda x: second(rounded(first(dq(x)).relu())).sigmoid(), x)


def test_a_cat_is_never_stored(triton_device):
    first, last = Layer(triton_device, 8, 26), Layer(triton_device, 26 + 28 + 5, 16, 1)
    gains = torch.rand(59, 1, 1, device=triton_device) + 0.5
    x = codes(1, 8, 5, 40, device=triton_device)
    a, b = (torch.randn(1, each, 5, 40, device=triton_device) for each in (28, 5))
    check_rounded(
        lambda x, a, b: last(rounded(torch.cat([a, first(dq(x)), b], 1) * gains)), x, a, b
    )


@pytest.mark.parametrize("form", [torch.contiguous_format, NHWC])
@pytest.mark.parametrize("r", [3, 4])
@pytest.mark.compiled
def test_a_shuffle_adds_its_skip_and_stores_pixels(triton_device, r, form):
    layer, x = Layer(triton_device, 16, 3 * r * r), codes(2, 16, 3, 9, device=triton_device)
    skip = torch.rand(2, 3, 3 * r, 9 * r, device=triton_device).contiguous(memory_format=form)
    mean = torch.rand(1, 3, 1, 1, device=triton_device)

    def picture(x, skip):
        y = skip + F.pixel_shuffle(layer(dq(x)), r) / 8 + mean
        return y, y.clamp(0, 1).mul(255).round().byte()

    floats, pixels = check(picture, x, skip).result
    assert torch.equal(pixels, floats.clamp(0, 1).mul(255).round().byte())


@pytest.mark.parametrize("rounds", [False, True])
def test_a_shuffle_behind_a_residual(triton_device, rounds):
    layer, x = Layer(triton_device, 8, 12), codes(1, 8, 5, 40, device=triton_device)
    skip = torch.rand(1, 12, 5, 40, device=triton_device)

    def picture(x, skip):
        y = layer(dq(x)) + skip
        return rounded(F.pixel_shuffle(rounded(y), 2), 0.08) if rounds else F.pixel_shuffle(y, 2)

    check_rounded(picture, x, skip)


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.compiled), torch.uint8]
)
def test_frames_are_read_and_written_as_they_are(triton_device, dtype):
    layer, top = Layer(triton_device, 3, 3), 255 if dtype == torch.uint8 else 1
    frame = (top * torch.rand(6, 11, 3, device=triton_device)).to(dtype)

    def upscale(frame):
        y = layer(rounded(frame.permute(2, 0, 1)[None].float() * (1 / top), 2 / 255, -128))
        return y, (y.clamp(0, 1) * top).to(dtype)

    floats, result = check(upscale, frame, launches=2).result
    assert torch.equal(result, (floats.clamp(0, 1) * top).to(dtype))


RESIZES = {
    "size": {"size": (7, 37)},
    "corners": {"size": (7, 37), "align_corners": True},
    "factors": {"scale_factor": (2.5, 3.4)},
}


@pytest.mark.parametrize("name", RESIZES)
@pytest.mark.parametrize("of_codes", [False, True])
@pytest.mark.long(but=["*False-size*"])
def test_a_bilinear_resize_is_never_stored(triton_device, name, of_codes):
    """As in the spatial attention of RLFN and its kin."""
    small, large = (Layer(triton_device, 8, 26, taps) for taps in (3, 1))
    a, b = codes(2, 8, 3, 11, device=triton_device), codes(2, 8, 7, 37, device=triton_device)
    given = codes(2, 26, 3, 11, device=triton_device)

    def gate(a, b, given):
        source = dq(given) if of_codes else small(dq(a))
        return (F.interpolate(source, mode="bilinear", **RESIZES[name]) + large(dq(b))).sigmoid()

    check(gate, a, b, given, launches=1 if of_codes else 2)


@pytest.mark.parametrize("form", [torch.contiguous_format, NHWC])
@pytest.mark.parametrize("r", [3, 4])
@pytest.mark.compiled
@pytest.mark.long(but=["*4-form0*"])
def test_a_shuffle_resizes_its_skip(triton_device, r, form):
    layer, x = Layer(triton_device, 16, 3 * r * r), codes(2, 16, 3, 9, device=triton_device)
    image = codes(2, 3, 3, 9, device=triton_device).contiguous(memory_format=form)

    def picture(x, image):
        skip = F.interpolate(dq(image), scale_factor=r, mode="bilinear")
        return skip + F.pixel_shuffle(layer(dq(x)), r)

    check(picture, x, image)


def test_a_resize_that_is_read_elsewhere_is_stored(triton_device):
    layer, x = Layer(triton_device, 8, 8), codes(1, 8, 6, 10, device=triton_device)

    def both(x, small):
        skip = F.interpolate(dq(small), (6, 10), mode="bilinear")
        return skip, layer(dq(x)) * skip

    check(both, x, codes(1, 8, 2, 3, device=triton_device), others=["upsample"])


@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.long(but=["*False*"])
def test_a_gated_layer_is_repeated_and_not_stored(triton_device, launches, joins):
    """As in RLFN, whose attention multiplies the layer that it is computed from."""
    first, mask = Layer(triton_device, 8, 26), Layer(triton_device, 26, 26)
    gated, x = Layer(triton_device, 26, 26, 1), codes(1, 8, 5, 40, device=triton_device)
    middle = check(lambda x: q(first(dq(x)), 0.04, -3), x).result

    def attend(y):
        gate = mask(rounded(y := gated(y))).sigmoid()
        return torch.cat([y, gate], 1) if joins else y * gate

    launches.clear()
    done = run(lambda x: attend(rounded(first(dq(x)))), x, rewrite=with_walks)
    assert done.fused == {"_walk": 2}
    stored = next(given[-1].results for name, given in launches if name == "walk_kernel")
    assert [each.dtype for each in stored] == ["int8", "int8"]
    assert share_of_far_pixels(done.result, attend(dq(middle, 0.04, -3))) < 0.03


def _depthwise(device, taps, **window):
    layer = Layer(device, 1, 26, taps, groups=26, **window)
    return lambda x: rounded(layer(x).relu())


BETWEEN = {
    "pool2d": lambda _: lambda x: F.max_pool2d(x, 3, 2),
    "pad": lambda _: lambda x: F.pad(x, (1, 2, 2, 1), "reflect"),
    "upsample": lambda _: lambda x: F.interpolate(x, scale_factor=2),
    "_padded_depthwise 3": lambda device: _depthwise(device, 3),
    "_padded_depthwise 3 shifted": lambda device: _depthwise(device, 3, shift=9, stride=2),
    "_padded_depthwise 5": lambda device: _depthwise(device, 5),
}


@pytest.mark.parametrize("name", BETWEEN)
@pytest.mark.long(but=["*depthwise 3"])
def test_an_op_between_walks_keeps_the_padding(triton_device, monkeypatch, name):
    first, last = Layer(triton_device, 8, 26), Layer(triton_device, 26, 12)
    x = codes(2, 8, 7, 9, device=triton_device).contiguous(memory_format=NHWC)
    middle = BETWEEN[name](triton_device)
    monkeypatch.setattr(sys.modules["qops.triton.walk"], "pack_image", None)  # Nothing is copied.
    given = check(lambda x: q(first(dq(x)), 0.04, -3), x).result

    def whole(x):
        return last(rounded(middle(rounded(first(dq(x))))))

    done = run(whole, x, rewrite=with_walks)
    assert done.fused == {"_walk": 2, name.split()[0]: 1}
    expected = last(rounded(middle(dq(given, 0.04, -3))))
    contract.assert_same_layout(done.result, expected)
    assert share_of_far_pixels(done.result, expected) < (0.03 if "depthwise" in name else 1e-9)


def _grid(x):
    return torch.linspace(-1.1, 1.1, 2 * 6 * 5 * 2, device=x.device).view(2, 6, 5, 2)


# Each gives 26 or 28 channels of floats, from the codes of 26.
FEEDERS = {
    "cat": lambda x, _: torch.cat(
        [F.interpolate(dq(x[:, :13, :4, :5]), scale_factor=2), dq(x[:, 13:])], 1
    ),
    "conv2d": lambda x, layer: layer(dq(x)),
    "grid_sample": lambda x, _: F.grid_sample(dq(x), _grid(x), align_corners=False),
    "group_norm": lambda x, _: F.group_norm(dq(x), 2),
    "pad": lambda x, _: F.pad(dq(x), (1, 2, 2, 1), "reflect"),
    "upsample": lambda x, _: F.interpolate(dq(x), scale_factor=2, mode="bilinear"),
    "pool2d": lambda x, _: F.avg_pool2d(dq(x), 3, 2),
    "adaptive_avg_pool2d": lambda x, _: F.adaptive_avg_pool2d(dq(x), (3, 4)),
    "adaptive_max_pool2d": lambda x, _: aten.adaptive_max_pool2d.default(dq(x), [3, 4])[0],
    "pixel_shuffle": lambda x, _: F.pixel_shuffle(dq(x.repeat(1, 4, 1, 1)), 2),
    "pixel_unshuffle": lambda x, _: F.pixel_unshuffle(dq(x[:, :7]), 2),
}


@pytest.mark.parametrize("name", FEEDERS)
@pytest.mark.parametrize("form", [torch.contiguous_format, NHWC])
@pytest.mark.long(but=["*form1-cat*"])
def test_any_op_pads_its_result_for_a_walk(triton_device, monkeypatch, name, form):
    x = codes(2, 26, 8, 10, device=triton_device).contiguous(memory_format=form)
    grouped = Layer(triton_device, 13, 26, groups=2)

    def first(x):
        return q(FEEDERS[name](x, grouped), 0.04, -3)

    middle = run(first, x).result
    last = Layer(triton_device, middle.shape[1], 12)
    monkeypatch.setattr(sys.modules["qops.triton.walk"], "pack_image", None)  # Nothing is copied.
    done = run(lambda x: last(dq(first(x), 0.04, -3)), x, rewrite=with_walks)
    assert done.fused == {f"_feeding_{name}": 1, "_walk": 1}
    contract.assert_within_step(done.result, last(dq(middle, 0.04, -3)), FLOAT)


@pytest.mark.parametrize("op", [LOOKUP, POINTWISE], ids=lambda op: op.name)
@pytest.mark.long
def test_an_elementwise_op_pads_its_result(triton_device, op):
    x = codes(2, 26, 5, 7, device=triton_device)
    table = [(7 * i) % 256 - 128 for i in range(256)]
    given = [x, table] if op is LOOKUP else [qops.QTensor(x, OUT), None, qops.Epilogue("relu")]
    found = walk.FEEDERS[op.overload](*given, OUT, NHWC)
    assert (found.shape[1], found.stride(1)) == (32, 1)
    assert torch.equal(found[:, :26], op(*given, OUT, NHWC))


def test_rounding_an_input_is_exact(triton_device):
    layer = Layer(triton_device, 4, 4, 1)
    x = torch.arange(-256.0, 256, device=triton_device).view(1, 4, 8, 16) / 2
    x[0, 0, 0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])

    def both(x):
        return (found := q(x, 1.0, 3)), layer(dq(found))

    expected = q(x.nan_to_num(-3.0), 1.0, 3)
    done = run(both, x, rewrite=with_walks)
    assert done.fused == {"_walk": 1}
    assert torch.equal(done.result[0], expected)


def test_a_value_that_is_overwritten_is_left_alone(triton_device):
    layer, x = Layer(triton_device, 8, 8), codes(1, 8, 4, 5, device=triton_device)

    def writes(x, other):
        y = layer(dq(x)).relu() * other
        other.add_(1)
        return y * other

    other = torch.rand(1, 8, 4, 5, device=triton_device)
    done = run(writes, x, other.clone(), rewrite=with_walks)
    assert done.fused == {"_walk": 1}
    contract.assert_within_step(done.result, writes(x, other), FLOAT)


@pytest.mark.compiled
def test_a_wide_layer_keeps_its_own_kernel(triton_device):
    first, second = Layer(triton_device, 8, 20), Layer(triton_device, 20, 144)
    x = codes(1, 8, 4, 5, device=triton_device)
    middle = check(lambda x: q(first(dq(x))), x).result
    done = run(lambda x: second(dq(q(first(dq(x))))), x, rewrite=with_walks)
    assert done.fused == {"_walk": 1, "conv2d": 1}
    contract.assert_within_step(done.result, second(dq(middle)), FLOAT)


_UNARY = (F.silu, F.relu, F.gelu, torch.tanh, F.hardswish, lambda x: 0.5 * x - 0.2, torch.clone)
_BINARY = (torch.add, torch.sub, torch.mul, lambda a, b: torch.add(a, b, alpha=0.3))


def random_graph(seed, device):
    """Steps on earlier values, all of one size. Only inputs are rounded, so no tie can tip."""
    choose, widths, steps = random.Random(seed), [12, 12, 26], []
    for _ in range(choose.randint(4, 12)):
        a = choose.randrange(max(0, len(widths) - 4), len(widths))
        b = choose.choice([i for i, width in enumerate(widths) if width == widths[a]])
        kind = choose.choice(
            ["layer", "layer", "unary", "binary", "binary", "vector", "cat", "outside"]
        )
        if kind == "layer" or not steps:
            a, outputs = choose.randrange(3), choose.choice([12, 26, widths[-1]])
            layer = Layer(device, widths[a], outputs, choose.choice([1, 3]))
            function, width = (lambda x, _, layer=layer: layer(rounded(x))), outputs
        elif kind == "cat":
            function, width = (lambda x, y: torch.cat([x, y], 1)), 2 * widths[a]
        else:
            unary, vector = choose.choice(_UNARY), torch.randn(widths[a], 1, 1, device=device)
            function = {
                "unary": lambda x, _, unary=unary: unary(x),
                "binary": choose.choice(_BINARY),
                "vector": lambda x, _, vector=vector: x * vector,
                "outside": lambda x, y: x * y.mean(1, keepdim=True),
            }[kind]
            width = widths[a]
        steps.append((function, a, b))
        widths.append(width)
    kept = sorted({len(widths) - 1, 3, choose.randrange(3, len(widths))})

    def graph(*inputs):
        values = list(inputs)
        for function, a, b in steps:
            values.append(function(values[a], values[b]))
        return [values[i] for i in kept]

    return graph, [torch.randn(2, each, 3, 7, device=device) for each in widths[:3]]


@pytest.mark.parametrize("seed", range(*map(int, os.getenv("QOPS_RANDOM_WALKS", "0:4").split(":"))))
def test_random_graphs(triton_device, seed):
    graph, inputs = random_graph(seed, triton_device)
    done = run(graph, *inputs, rewrite=with_walks)
    assert done.fused["_walk"]
    for found, expected in zip(done.result, graph(*inputs), strict=True):
        contract.assert_within_step(found, expected, FLOAT)


class Gated(nn.Module):
    """Like SPAN."""

    def __init__(self, width=26):
        super().__init__()
        self.head, self.tail = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 12, 3, padding=1)
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x):
        stream = self.head(x - 0.5)
        y = self.second(F.silu(self.first(stream)))
        return F.pixel_shuffle(self.tail((y + stream) * (y.sigmoid() - 0.5)), 2)


@pytest.fixture
def launches(monkeypatch):
    """The kernel and the arguments of each launch that is not replayed."""
    made = []

    def note(kernel, programs, tile, device, *arguments):
        made.append((kernel.__name__, arguments))
        launch(kernel, programs, tile, device, *arguments)

    replay.forget()
    replace_launch(monkeypatch, note)
    monkeypatch.setattr(repack, "launch", note)
    return made


def gated(device, dtype):
    x = torch.rand(1, 3, 9, 12)
    return qops.quantize(Gated(), [x]).to(device, dtype), x.to(device, dtype)


def sqnr(found, expected):
    return 20 * (expected.float().norm() / (found.float() - expected.float()).norm()).log10()


@pytest.mark.parametrize("route", ["plain", "compiled", "frozen"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.compiled
@pytest.mark.slow
def test_a_model_takes_one_launch_for_each_layer(triton_device, launches, dtype, route):
    quantized, x = gated(triton_device, dtype)
    options = {"backend": inductor_patterns.backend, "options": {"freezing": route == "frozen"}}
    call = quantized if route == "plain" else torch.compile(quantized, **options)
    launches.clear()
    with torch._inductor.config.patch(freezing=route == "frozen"):
        found = call(x)
    contract.assert_same_layout(found, expected := unfused(quantized, x))
    assert sqnr(found, expected) > 45
    # One more rounds the input. Weights that may change are packed on each call.
    kinds = Counter(walk_kernel=5, _repack_kernel=4 * (route == "compiled"))
    kinds["_repack_many_kernel"] = int(route == "plain")
    assert Counter(name for name, _ in launches) == kinds
    walks = [given for name, (given, *_) in launches if name == "walk_kernel"]
    images = [view.data for given in walks for view in given if view.data.dim() == 4]
    assert {each.dtype for each in images} == {torch.int8, dtype}
    call(x)
    launches.clear()
    assert torch.equal(call(x), found)
    assert not launches  # They were replayed.


@pytest.mark.parametrize("route", ["plain", "compiled", "frozen"])
@pytest.mark.compiled
@pytest.mark.long
def test_a_model_copies_no_image_behind_other_ops(triton_device, launches, route):
    layers = nn.Conv2d(4, 26, 3, groups=2), nn.ReLU(), nn.Conv2d(26, 7, 3), nn.PixelUnshuffle(2)
    model, x = nn.Sequential(*layers, nn.Conv2d(28, 3, 3)), torch.rand(1, 4, 12, 14)
    quantized, x = qops.quantize(model, [x]).to(triton_device), x.to(triton_device)
    call = quantized if route == "plain" else torch.compile(quantized, backend="qops")
    launches.clear()
    with torch._inductor.config.patch(freezing=route == "frozen"):
        found = call(x)
    assert sqnr(found, unfused(quantized, x)) > 45
    assert sum(name == "walk_kernel" for name, _ in launches) >= 2
    packed = [given for name, given in launches if name == "_repack_kernel"]
    filters = [given for given in packed if given[-1].is_filter]
    assert len(filters) == 3 * (route == "compiled")
    # The grouped layer copies its own input, to give each group a whole word.
    assert [given[0].data.shape[1] for given in packed if not given[-1].is_filter] == [4]


@pytest.mark.long
def test_a_half_model_keeps_the_precision_of_a_float_input(triton_device):
    quantized, x = gated(triton_device, torch.float16)
    x = x.float() + 1e-4
    assert sqnr(quantized(x), unfused(quantized, x)) > 45


@pytest.mark.long
def test_a_model_that_has_run_on_the_gpu_is_saved(triton_device, tmp_path):
    quantized, x = gated(triton_device, torch.float32)
    expected = quantized(x)
    qops.save(quantized, tmp_path / "model.qops")
    assert torch.equal(qops.load(tmp_path / "model.qops").to(triton_device)(x), expected)
