"""Layers that round their own inputs, between the float ops of a model's own code."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_patterns
from qops import FLOAT
from qops.ops.layout import format_of
from tests import contract
from tests.inductor_patterns.harness import (
    OUT,
    check_close,
    check_exact,
    codes,
    dq,
    dq_weight,
    fused_ops,
    q,
    run,
    scales,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def factors(count, device="cpu"):
    """Of both signs, and one of them is zero."""
    signs = torch.tensor([1.0, -1.0, 0.0, 1.0, -1.0], device=device).repeat(count)[:count]
    return signs * (0.5 + torch.rand(count, device=device))


def batch_norm(kind, count, device="cpu", affine=True):
    norm = kind(count, affine=affine, device=device).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    if affine:
        norm.weight.copy_(factors(count, device)), norm.bias.normal_()
    return norm


class Layer(nn.Module):
    """Takes codes, so that no tie in an earlier rounding can reach the result."""

    def __init__(self, function, *shape, device="cpu", axis=0, bias=True, **window):
        super().__init__()
        self.function, self.axis, self.window = function, axis, window
        self.register_buffer("codes", codes(*shape, device=device))
        self.register_buffer("scales", scales(shape[axis], device))
        self.register_buffer("bias", torch.randn(shape[axis], device=device) if bias else None)

    def forward(self, x):
        weight = dq_weight(self.codes, self.scales, self.axis)
        return self.function(dq(x), weight, self.bias, **self.window)


def conv(outputs=8, inputs=4, **options):
    return Layer(F.conv2d, outputs, inputs, 3, 3, padding=1, **options)


def float_ops(done):
    """The float ops on whole images that are left to Inductor."""
    (graph,) = done.graphs
    left = [n for n in graph.nodes if n.op.startswith("call") and "qops" not in str(n.target)]
    held = [(node, node.meta["example_value"]) for node in left]
    images = [n for n, t in held if torch.is_tensor(t) and t.dim() == 4 and t.shape[-1] > 1]
    return [str(node.target) for node in images]


LAYERS = {
    "conv2d": (F.conv2d, (8, 4, 3, 3), {}, (2, 4, 6, 7), nn.BatchNorm2d),
    "depthwise": (F.conv2d, (8, 1, 3, 3), {"groups": 8}, (2, 8, 6, 7), nn.BatchNorm2d),
    "conv1d": (F.conv1d, (8, 4, 3), {"bias": False}, (2, 4, 9), nn.BatchNorm1d),
    "linear": (F.linear, (8, 20), {}, (5, 20), nn.BatchNorm1d),
    "transposed": (
        F.conv_transpose2d,
        (4, 8, 4, 4),
        {"axis": 1, "stride": 2, "padding": 1},
        (2, 4, 3, 5),
        nn.BatchNorm2d,
    ),
}
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "leaky": lambda x: F.leaky_relu(x, 0.2, inplace=True),
    "silu": F.silu,
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_batch_norm_and_the_next_layers_factors_join_the_layer(device, kind, activation):
    function, shape, options, size, norm = LAYERS[kind]
    layer, norm = Layer(function, *shape, device=device, **options), batch_norm(norm, 8, device)
    gains = factors(8, device).view(8, *[1] * (len(size) - 2))

    def model(x):
        return ACTIVATIONS[activation](norm(layer(x))) * gains

    op = "gemm" if kind == "linear" else "conv2d"
    check_close(model, codes(*size, device=device), fused={op: 1})


def test_a_batch_norm_without_weights_behind_a_layer_with_one_scale(device):
    weight, norm = codes(8, 4, 1, 1, device=device), batch_norm(nn.BatchNorm2d, 8, device, False)

    def model(x):
        return norm(F.conv2d(dq(x), dq_weight(weight)))

    check_close(model, codes(2, 4, 5, 5, device=device), fused={"conv2d": 1})


@pytest.mark.parametrize("why", ["training", "no statistics", "other axis", "gradient"])
def test_a_batch_norm_that_does_not_fold_leaves_its_layer_fused(why):
    layer, x = Layer(F.linear, 8, 20), codes(*(4, 8, 20) if why == "other axis" else (4, 20))
    norm = batch_norm(nn.BatchNorm1d, 8).train(why == "training")
    if why == "no statistics":
        norm = nn.BatchNorm1d(8, track_running_stats=False).eval()
    with torch.set_grad_enabled(why == "gradient"):
        done = run(lambda x: norm(layer(x)), x)
    assert done.fused == {"gemm": 1}
    contract.assert_within_step(done.result.detach(), norm(layer(x)), FLOAT)
    assert any("batch_norm" in str(node.target) for node in done.graphs[0].nodes)
    assert done.result.requires_grad == (why == "gradient")


def test_a_factor_that_is_being_trained_leaves_its_layer_fused():
    layer, gains, x = conv(), nn.Parameter(torch.ones(8, 1, 1)), codes(1, 4, 5, 5)
    with torch.enable_grad():
        done = run(lambda x: layer(x) * gains, x)
        done.result.sum().backward()
    assert done.fused == {"conv2d": 1}
    contract.assert_within_step(gains.grad, layer(x).sum((0, 2, 3)).view(8, 1, 1), FLOAT)


def test_the_report_does_not_list_the_folding_as_float_work():
    model = nn.Sequential(conv(), batch_norm(nn.BatchNorm2d, 8))
    report = inductor_patterns.explain(model, codes(1, 4, 5, 5))
    assert [entry.replaces for entry in report.fused] == [("conv2d", "batch_norm")]
    assert not report.skipped


@pytest.mark.native
@pytest.mark.long
def test_the_delegate_folds_them_too():
    pytest.importorskip("executorch")
    from tests.partition.harness import lower

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = conv(), batch_norm(nn.BatchNorm2d, 8)
            self.register_buffer("gains", factors(8).view(8, 1, 1))

        def unrounded(self, x):
            return F.leaky_relu(self.norm(self.layer(x)), 0.1) * self.gains

        def forward(self, x):
            return q(self.unrounded(x))

    block, x = Block(), codes(1, 4, 5, 6)
    pte, _ = lower(torch.export.export(block, (x,)))
    assert pte.ops == {"conv2d": 1}
    assert not pte.kernels
    contract.assert_within_step(pte(x)[0], block.unrounded(x), OUT)


def test_new_statistics_and_factors_are_seen(device):
    layer, norm = conv(device=device), batch_norm(nn.BatchNorm2d, 8, device)
    gains, x = factors(8, device).view(8, 1, 1), codes(1, 4, 6, 6, device=device)

    def model(x):
        return F.leaky_relu(norm(layer(x)), 0.1) * gains

    compiled = torch.compile(lambda x: q(model(x)), backend=inductor_patterns.backend)
    for _ in range(3):
        contract.assert_within_step(compiled(x), model(x), OUT)
        norm.running_var.data.mul_(2), norm.weight.data.neg_(), gains.data.neg_()


@pytest.mark.parametrize("activation", ["none", "relu"])
@pytest.mark.parametrize("residual", ["codes", "floats"])
def test_factors_behind_a_residual(device, residual, activation):
    layer, gains = conv(device=device), factors(8, device).view(8, 1, 1)
    skip = codes(2, 8, 5, 6, device=device)

    def model(x, skip):
        total = layer(x) + (dq(skip) if residual == "codes" else skip)
        return ACTIVATIONS[activation](total) * gains

    inputs = codes(2, 4, 5, 6, device=device), skip if residual == "codes" else dq(skip)
    check_close(model, *inputs, fused={"conv2d": 1})


@pytest.mark.parametrize("slope", [0.0, -0.5, "learned"])
def test_factors_that_cannot_pass_a_slope_join_the_quantize(device, slope):
    layer, gains, learned = (
        conv(device=device),
        factors(8, device).view(8, 1, 1),
        factors(8, device),
    )

    def model(x):
        y = F.prelu(layer(x), learned) if slope == "learned" else F.leaky_relu(layer(x), slope)
        return F.pixel_unshuffle(dq(q(y * gains), OUT.scale, OUT.zero_point), 1)

    x = codes(2, 4, 5, 6, device=device)
    done, y = run(model, x), layer(x)
    y = F.prelu(y, learned) if slope == "learned" else F.leaky_relu(y, slope)
    assert done.fused == {"conv2d": 1, "pointwise": 1, "pixel_unshuffle": 1}
    assert not float_ops(done)
    contract.assert_within_step(q(done.result), y * gains, OUT)


MOVES = {
    "shuffle": (lambda y: F.pixel_shuffle(y, 2), 4, {}),
    "shuffle, leaky": (lambda y: F.leaky_relu(F.pixel_shuffle(y, 2), 0.1), 4, {}),
    "shuffle, relu": (lambda y: F.pixel_shuffle(y, 2).relu(), 4, {}),
    "nearest": (lambda y: F.interpolate(y.relu(), scale_factor=2), 16, {"upsample": 1}),
    "reflect": (lambda y: F.pad(y, [1] * 4, "reflect"), 16, {"pad": 1}),
    "zeros": (lambda y: F.pad(y, [0, 1, 2, 0]), 16, {"pad": 1}),
    "channels": (lambda y: F.pad(y, [0, 0, 0, 0, 1, 1]), 18, {}),
    "ones": (lambda y: F.pad(y, [1, 1], value=1.0), 16, {}),
    "max pool": (lambda y: F.max_pool2d(y, 2), 16, {}),
}


@pytest.mark.parametrize("name", MOVES)
def test_factors_pass_the_ops_that_move_data_where_they_commute(device, name):
    move, count, more = MOVES[name]
    layer, gains = conv(16, device=device), factors(count, device).view(count, 1, 1)
    x = codes(2, 4, 5, 6, device=device)
    done = check_close(lambda x: move(layer(x)) * gains, x, fused={"conv2d": 1, **more})
    assert bool(float_ops(done)) == (name in ("channels", "ones", "max pool"))


@pytest.mark.parametrize("dim", [0, 1, -3, 3])
@pytest.mark.parametrize("activation", ["none", "leaky"])
def test_factors_and_an_activation_pass_a_cat(device, activation, dim):
    first, second = conv(device=device), conv(device=device)
    gains = factors(16 if dim % 4 == 1 else 8, device).view(1, -1, 1, 1)

    def model(x):
        return ACTIVATIONS[activation](torch.cat([first(x), second(x)], dim)) * gains

    done = check_close(model, codes(2, 4, 5, 6, device=device), fused={"conv2d": 2, "cat": 1})
    assert not float_ops(done)


def _moved(x, zero_point=3):
    return F.pixel_shuffle(dq(q(x, 0.05, zero_point), 0.05, zero_point), 2)


@pytest.mark.parametrize("differs", [None, "zero point", "factors", "value"])
def test_readers_share_the_codes_that_they_round_alike(device, differs):
    def model(x, gains, others):
        first = _moved(x * gains)
        if differs == "value":
            x.add_(1)
        scaled = x * (others if differs == "factors" else gains)
        return first, _moved(scaled, 4 if differs == "zero point" else 3)

    gains = [factors(4, device).view(4, 1, 1) for _ in range(2)]
    fused = {"pointwise": 2 if differs else 1, "pixel_shuffle": 2}
    check_exact(model, torch.randn(1, 4, 3, 5, device=device), *gains, fused=fused)


def test_codes_that_the_caller_gets_are_not_shared():
    first, second = run(lambda x: (q(x), q(x)), torch.randn(3)).result
    assert first.data_ptr() != second.data_ptr()


def test_factors_that_are_written_to_stay_where_they_are(device):
    def model(x, gains):
        joined = torch.cat([x, x + 1], 1)
        gains.add_(1)
        return _moved(joined * gains)

    inputs = torch.randn(1, 2, 3, 5, device=device), factors(4, device).view(4, 1, 1)
    check_exact(model, *inputs, fused={"pointwise": 1, "pixel_shuffle": 1})


class Stream(nn.Module):
    """A float stream that one layer writes and two read. `glue` stands in the middle of it."""

    def __init__(self, glue, device="cpu"):
        super().__init__()
        self.glue, self.first, self.second = glue, conv(device=device), conv(device=device)
        self.last = conv(device=device)
        self.norm = batch_norm(nn.BatchNorm2d, 8, device)
        self.register_buffer("gains", factors(8, device).view(8, 1, 1))

    def stream(self, x):
        return self.glue(self.norm(self.first(x)), self.second(x))

    def forward(self, x):
        stream = self.stream(x)
        rounded = dq(q(stream * self.gains), OUT.scale, OUT.zero_point)
        return self.last(x) + stream, F.pixel_shuffle(rounded, 2)

    def check(self, result, x):
        contract.assert_within_step(result[0], self(x)[0], FLOAT)
        rounded = q(F.pixel_unshuffle(result[1], 2))
        contract.assert_within_step(rounded, self.stream(x) * self.gains, OUT)


def _residual(a, b):
    a += b
    return a.relu_()


GLUES = {
    "residual": _residual,
    "gate": lambda a, b: (a + b) * (torch.sigmoid(a) - 0.5),
    "numbers": lambda a, b: torch.sub(a * b * 0.1, a, alpha=2).add(1, alpha=3) - b,
}


@pytest.mark.native
@pytest.mark.parametrize("glue", GLUES)
def test_float_arithmetic_between_layers_runs_as_pointwise(glue):
    net, x = Stream(GLUES[glue]), codes(2, 4, 5, 6)
    done = run(net, x)
    assert done.fused["conv2d"] == 3
    assert not float_ops(done)
    net.check(done.result, x)


@pytest.mark.native
@pytest.mark.parametrize("how", ["compiled", "dynamic", "frozen export"])
def test_a_float_stream_stays_in_one_program(how):
    net, x = Stream(GLUES["gate"]), codes(2, 4, 5, 6)
    if how != "frozen export":
        model = torch.compile(net, backend=inductor_patterns.backend, dynamic=how == "dynamic")
        model(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(x)
        assert Counter(event.name for event in profile.events())["qops::program"] == 1
    else:
        program = inductor_patterns.fuse(torch.export.export(net, (x,)), freeze=True)
        assert fused_ops(program.graph) == {"program": 1}
        model = program.module()
    net.check(model(x), x)


@pytest.mark.parametrize("inductor", [False, True])
def test_float_ops_between_layers_run_channels_last(device, inductor):
    net = Stream(lambda a, b: torch.sin(a) * F.max_pool2d(b, 3, 1, 1), device)
    x = codes(2, 4, 5, 6, device=device)
    done = run(net, x, inductor=inductor)
    net.check(done.result, x)
    layers = [node for node in done.graphs[0].nodes if "qops.conv2d" in str(node.target)]
    formats = Counter(node.args[-1] for node in layers)
    walks = [node.meta["val"] for node in done.graphs[0].nodes if "qops._walk" in str(node.target)]
    formats += Counter(format_of(t) for each in walks for t in each if t.shape[1] == 8)
    assert formats == {torch.channels_last: 2, torch.contiguous_format: 1}


def test_other_readers_of_such_floats_get_eagers_strides(device):
    first, last = conv(device=device), conv(device=device)

    def model(x):
        stream = torch.sin(first(x))
        return stream, stream.view(2, -1), last(x) + stream

    x = codes(2, 4, 5, 6, device=device)
    done = run(model, x)
    assert done.fused == {"conv2d": 2}
    for result, expected in zip(done.result, model(x), strict=True):
        contract.assert_within_step(result, expected, FLOAT)
