"""Models as people write them: each is quantized and right, or `quantize` says what is not."""

import inspect
import math
import re
import warnings
from abc import ABC
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import qops
from inductor_patterns import explain
from qops import QuantizationWarning
from tests.inductor_patterns.harness import run
from tests.quantizer import stored
from tests.quantizer.graphs import Net, checked, conv, nodes, norm, sqnr

pytestmark = [pytest.mark.filterwarnings("error::qops.QuantizationWarning"), pytest.mark.slow]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def fuses(model, quantized, x, count=1, floor=30, **options):
    compiled = run(quantized, x, **options)
    assert compiled.fused["conv2d"] == count
    assert sqnr(model(x), compiled.result) > floor


@pytest.mark.long
def test_an_image_that_is_padded_for_windows_fits_a_trace():
    """SwinIR also has a stored mask for one size, at which it is first called here."""
    build = pytest.importorskip("spandrel.architectures.SwinIR").SwinIR
    sizes = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 8, "img_size": 16}
    model, x = (
        build(upscale=2, upsampler="pixelshuffledirect", **sizes).eval(),
        torch.rand(1, 3, 43, 29),
    )
    quantized = qops.quantize(model, [torch.rand(1, 3, n, n) for n in (16, 32)])
    assert [route.reason for route in explain(quantized, x).routes] == [None]
    assert sqnr(model(x), quantized(x)) > 30


class Pair(ABC, nn.Module):
    width = 4

    def __init__(self):
        super().__init__()
        self.left, self.right, self.note = conv(), conv(), {"a": 1}

    def forward(self, a, b, mask=None, *, gain=1.0):
        y = (self.left(a) - self.right(b)) * gain
        return y if mask is None else y * mask

    def both_ways(self, a, b):
        return self(a, b) + self(b, a)


def test_the_signature_attributes_and_methods_stay(x):
    model, y = Pair(), torch.randn_like(x)
    quantized = qops.quantize(model, [{"b": y, "a": x}, {"a": y, "b": x}])
    assert inspect.signature(quantized.forward) == inspect.signature(model.forward)
    assert isinstance(quantized, Pair)
    assert (quantized.width, quantized.note, quantized.left.out_channels) == (4, {"a": 1}, 4)
    assert sqnr(model.left.weight, quantized.left.weight) > 40
    assert sqnr(model.both_ways(x, y), quantized.both_ways(x, y)) > 30
    for args, kwargs in [
        ((x, y), {}),
        ((x,), {"b": y, "mask": None}),
        ((x, y, x > 0), {}),
        ((x, y), {"gain": 0.5}),
    ]:
        assert sqnr(model(*args, **kwargs), quantized(*args, **kwargs)) > 30
        assert explain(quantized, *args, **kwargs).int8_share == 1
    assert run(lambda: quantized(x, y, gain=2.0)).fused["conv2d"] == 2
    with pytest.raises(TypeError, match="'b'"):
        quantized(x)


def same_padding(m, x):
    for layer in m.layers:
        h, w = (max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[2:])
        x = layer(F.pad(x, (w // 2, w - w // 2, h // 2, h - h // 2)))
    return x


def channel_shuffle(m, x):
    y = m.layers[0](x)
    n, c, h, w = y.shape
    return y.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, c, h, w)


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (lambda m, x: (y := m.layers[0](x))[:, :, : int(y.shape[2] / 2)], 1),
        (same_padding, 4),
        (channel_shuffle, 1),
    ],
)
@pytest.mark.long(but=["<lambda>*", "channel*"])
def test_arithmetic_on_sizes_takes_one_trace_and_one_graph(forward, count):
    model = Net(forward, layers=nn.ModuleList(nn.Conv2d(4, 4, 3, 2) for _ in range(count)))
    quantized = qops.quantize(model, [torch.rand(1, 4, 64, 64)])
    for shape in [(2, 4, 37, 50), (1, 4, 48, 33)]:
        fuses(model, quantized, torch.rand(shape), count, floor=25)
    (trace,) = quantized.qops_part.setup.traces
    assert max(map(len, trace.form.conditions)) < 500


@pytest.mark.parametrize("calibration", [[16], [20], [16, 20]])
@pytest.mark.long(but=["calibration1"])
def test_a_size_that_takes_another_branch_runs_in_int8(calibration):
    model = stored.Padded()
    quantized = qops.quantize(model, [torch.rand(2, 3, rows, 64) for rows in calibration])
    state = quantized.state_dict()
    fuses(model, quantized, torch.rand(1, 3, 36 - calibration[0], 16), floor=20)
    for rows in (8, 16, 20, 27):
        x = torch.rand(3, 3, rows, 24)
        assert sqnr(model(x), quantized(x)) > 20
    torch.testing.assert_close(quantized.state_dict(), state)
    with pytest.raises(RuntimeError, match="channels"):
        quantized(torch.rand(1, 5, 16, 16))


def test_a_layer_that_calibration_never_ran_stays_float_and_is_named(x):
    model = Net(lambda m, x: m.a(x) if x.shape[0] > 1 else m.b(m.a(x)), a=conv(), b=conv())
    quantized = checked(model, x)
    with pytest.warns(QuantizationWarning, match="'b' stays in float"):
        assert sqnr(model(x[:1]), quantized(x[:1])) > 30


def test_sizes_can_be_fixed_or_bounded(x):
    model = Net(lambda m, x: m.a(x).flatten(2), a=conv())
    fixed = checked(model, x, dynamic_shapes=False)
    assert not nodes(fixed, "sym_size")
    assert sqnr(model(x[:1, :, :5]), fixed(x[:1, :, :5])) > 30
    bounded = checked(model, x, dynamic_shapes={"x": {0: torch.export.Dim("batch", max=4)}})
    assert "x.shape[0] <= 4" in bounded.qops_part.setup.traces[0].form.conditions
    with pytest.raises(ValueError, match="does not trace with dynamic_shapes"):
        qops.quantize(model, [x], dynamic_shapes={"x": {1: torch.export.Dim("channels")}})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.long(but=["dtype0"])
def test_precision(x, dtype):
    model = nn.Sequential(conv(), norm(), nn.ReLU(), conv()).eval()
    expected, cast = model(x), checked(model, x).to(dtype)
    for quantized in (cast, qops.quantize(model.to(dtype), [x.to(dtype)])):
        compiled = run(quantized, x.to(dtype))
        assert compiled.fused["conv2d"] == 2
        for result in (quantized(x.to(dtype)), compiled.result):
            assert result.dtype == next(quantized.parameters()).dtype == dtype
            assert sqnr(expected, result.float()) > 30
        assert quantized.float()(x).dtype == torch.float32


@pytest.mark.parametrize("block", [torch.no_grad, lambda: torch.autocast("cpu", enabled=False)])
def test_layers_inside_a_block(x, block):
    def forward(m, x):
        with block():
            return m.a(x).relu()

    model = Net(forward, a=conv())
    with torch.enable_grad():
        quantized = qops.quantize(model, [x])
    fuses(model, quantized, x)


def test_layers_inside_control_flow_are_parts(x):
    model = Net(lambda m, x: torch.cond(x.sum() > 0, m.a, m.b, (x,)), a=conv(), b=conv())
    with pytest.warns(QuantizationWarning, match="do not trace whole"):
        quantized = qops.quantize(model, [x, -x])
    assert nodes(quantized.a, "quantize_per_tensor")
    for each in (x, -x):
        assert 30 < sqnr(model(each), quantized(each)) < 60


def test_scores_beside_boxes_survive():
    model, x = stored.Boxes(), torch.rand(1, 3, 16, 16)
    result = run(qops.quantize(model, [x]), x)
    assert result.fused["conv2d"] == 2
    assert sqnr(model(x).split(1, 1), result.result.split(1, 1)) > 35


@pytest.mark.parametrize("groups", [2, 4])
def test_a_grouped_transposed_convolution_has_a_scale_for_each_output(x, groups):
    model = nn.ConvTranspose2d(4, 4, 3, groups=groups, bias=False)
    model.weight[: 4 // groups] *= 100
    quantized = qops.quantize(Net(lambda m, x: m.a(x).sin().asin(), a=model), [x / 1000])
    assert sqnr(model(x / 1000).split(1, 1), quantized(x / 1000).split(1, 1)) > 30


def test_a_range_of_zero_is_named(x):
    with pytest.warns(QuantizationWarning, match="only zeros at 'b'"):
        qops.quantize(Pair(), [(x, torch.zeros_like(x))])


def test_a_result_that_is_far_off_names_the_layer(x):
    model = nn.Sequential(conv(), nn.ReLU(), conv(bias=False))
    model[0].bias[0], model[2].weight[:, 0] = 1000, 0
    with pytest.warns(QuantizationWarning, match=r"output is far from .* lose most are '2'"):
        qops.quantize(model, [x], precision="int8")


def test_ranges_that_need_more_samples_are_named():
    model = Net(lambda m, x: m.b(m.a(x) ** 4), a=conv(bias=False), b=conv())
    x = torch.randn(40, 4, 6, 6) * torch.linspace(1, 4, 40).view(-1, 1, 1, 1)
    with pytest.warns(QuantizationWarning, match="the inputs of 'b' differ so much"):
        qops.quantize(model, [x[::13]])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*so few samples")
        qops.quantize(model, [x])


def test_one_channel_that_is_far_off_is_named(x):
    model = nn.Sequential(conv(groups=4, bias=False), conv(groups=4, bias=False))
    model[0].weight[2] /= 1000
    with pytest.warns(QuantizationWarning, match="channel 2 of dimension 1"):
        qops.quantize(model, [x])


def test_tracing_a_branch_while_compiling_runs_none_of_the_callers_code():
    model, pixels = stored.Padded(), 255 * torch.rand(1, 3, 13, 16)
    quantized = qops.quantize(model, [torch.rand(8, 3, 16, 16)])
    expected = model(pixels / 255)
    compiled = run(lambda x: quantized(x.div_(255)), pixels, dynamic=True)
    assert sqnr(expected, compiled.result) > 25


def test_little_or_nothing_in_int8_is_named():
    model, x = nn.Sequential(nn.Conv3d(4, 4, 3)), torch.rand(4, 6, 6, 6)  # It has no batch.
    with pytest.warns(QuantizationWarning, match=r"nothing was quantized.*'0'"):
        qops.quantize(model, [x])
    with pytest.warns(QuantizationWarning, match=r"little was quantized: 4%.*'0'"):
        qops.quantize(model.append(nn.Linear(4, 4)), [x])


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_wrappers(x, wrap):
    model = nn.Sequential(conv(), nn.ReLU())
    loader = DataLoader(TensorDataset(x, torch.arange(2)), batch_size=2)
    wrapped, plain = qops.quantize(wrap(model), loader), qops.quantize(model, loader)
    torch.testing.assert_close(wrapped.state_dict(), plain.state_dict())
    assert torch.equal(wrapped(x), plain(x))


def hooked(layer):
    layer.register_forward_hook(lambda module, args, result: 2 * result)
    return layer


@pytest.mark.parametrize(
    "change",
    [
        hooked,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        torch.jit.script,
        torch.fx.symbolic_trace,
    ],
)
def test_layers_that_were_changed_after_they_were_made(x, change):
    model = nn.Sequential(change(conv()), conv()).eval()
    with pytest.warns(match="holds TorchScript") if change is torch.jit.script else nullcontext():
        quantized = checked(model, x)
    assert 30 < sqnr(model(x[0]), quantized(x[0])) < 60


class Remembers(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.a, self.way, self.seen = conv(), way, []
        self.register_buffer("last", torch.zeros(1, 4, 1, 1))

    def forward(self, x):
        y = self.a(x) + self.last + len(self.seen)
        mean = y.abs().mean((0, 2, 3), keepdim=True)
        if self.way == "in place":
            self.last.copy_(mean)
        elif self.way == "assigned":
            self.last = mean
        else:
            self.seen.append(None)
        return y


@pytest.mark.parametrize("way", ["in place", "assigned", "list"])
def test_calibration_leaves_no_state_behind(x, way):
    model = Remembers(way)
    with (
        nullcontext() if way == "in place" else pytest.warns(match="each call changes '(last|seen)")
    ):
        quantized = qops.quantize(model, [x, x, x])
    for _ in range(3):
        assert 30 < sqnr(model(x), quantized(x)) < 70


def test_work_that_eval_does_is_done(x):
    class Merging(nn.Conv2d):
        def train(self, mode=True):
            if self.training and not mode:
                self.weight.data += 0.1
            return super().train(mode)

    model = nn.Sequential(Merging(4, 4, 1))
    quantized = qops.quantize(model, [x])
    assert sqnr(model.eval()(x), quantized(x)) > 30
    assert sqnr(model.train().eval()(x), quantized.train().eval()(x)) > 30


def test_the_parts_that_trace_are_quantized_and_the_rest_is_named():
    model, x = stored.Picky(), torch.rand(2, 3, 8, 8)
    with pytest.warns(QuantizationWarning, match=r"'\(model\)'.*stored.py, line \d+.*x.mean\(\)"):
        quantized = qops.quantize(model, [x, x / 4])
    for each in (x, x / 4):
        assert sqnr(model(each), quantized(each)) > 30
        report = explain(quantized, each)
        assert report.int8_share == 1
    assert [entry.module for entry in report.fused if entry.op == "conv2d"] == ["body.0", "dark"]
    layers = qops.compare(model, quantized, [x, x / 4]).layers
    assert [layer.name for layer in layers] == ["body.0", "light", "dark"]
    assert quantized.half()(x.half()).dtype == torch.float16


def test_a_model_with_no_part_that_traces_names_its_line(x):
    def forward(m, x):
        return F.conv2d(x, m.weight) if x.sum() > 0 else x

    line = inspect.getsourcelines(forward)[1] + 1
    with pytest.raises(ValueError, match=re.escape(f"test_any_model.py, line {line}")):
        qops.quantize(Net(forward, weight=nn.Parameter(torch.rand(4, 4, 1, 1))), [x])
