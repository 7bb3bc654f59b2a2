import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import qops
from tests.contract import unfused
from tests.quantizer.graphs import Net, checked, conv, nodes, norm, sqnr

pytestmark = pytest.mark.oldest


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(conv(1), norm(), nn.ReLU(True), nn.Dropout())
        self.middle, self.head = conv(), conv(8)
        self.gain = torch.tensor(2.0)

    def forward(self, x):
        skip = self.down(x.float() + torch.ones(1, device=x.device))
        low = self.middle(F.max_pool2d(skip, 2))
        y = torch.cat([skip, F.interpolate(low, skip.shape[2:], mode="bilinear")], 1)
        y = F.pixel_shuffle(self.head(y), 2).sin() * self.gain
        return y + F.interpolate(x, scale_factor=2, mode="bilinear")


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model = UNet().eval()
    return model, qops.quantize(model, (torch.rand(1, 1, n, n) for n in [16, *[2, 3, 8] * 20]))


@pytest.mark.parametrize("shape", [(1, 1, 16, 16), (3, 1, 9, 21), (2, 1, 2, 2), (1, 1, 130, 3)])
def test_any_batch_and_size(pair, shape):
    model, quantized = pair
    x = torch.rand(shape)
    assert sqnr(model(x), quantized(x)) > 30


def test_compiles_once(pair):
    _, quantized = pair
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        copy.deepcopy(quantized), backend=counter, dynamic=True, fullgraph=True
    )
    for shape in [(2, 1, 12, 14), (5, 1, 31, 18), (3, 1, 20, 20)]:
        x = torch.rand(shape)
        assert (
            sqnr(unfused(quantized, x), compiled(x)) > 55
        )  # Decomposed bilinear flips a few ties.
    # In PyTorch 2.11 a max pool asks whether its size is odd, in a float model too.
    assert counter.frame_count == (2 if torch.__version__ < "2.12" else 1)


def test_is_an_ordinary_module(pair):
    _, quantized = pair
    x = torch.rand(2, 1, 8, 8)
    twin = copy.deepcopy(quantized).train().eval()
    assert torch.equal(twin(x), quantized(x))
    assert not quantized(x).requires_grad
    assert not any(p.requires_grad for p in quantized.parameters())
    paths = [[*n.meta["nn_module_stack"].values()][-1][0] for n in nodes(twin, "conv2d")]
    assert paths == ["down.0", "middle", "head"]
    assert twin.to("meta")(x.to("meta")).is_meta
    assert "cpu" not in twin.code


def test_state_dict_carries_weights_and_calibration(pair):
    _, quantized = pair
    x = torch.rand(2, 1, 8, 8)
    other = copy.deepcopy(qops.quantize(UNet(), [100 * x]))
    compiled = torch.compile(other, backend="eager", fullgraph=True)
    assert sqnr(quantized(x), compiled(x)) < 20
    other.load_state_dict(quantized.state_dict())
    assert torch.equal(other(x), quantized(x))
    assert torch.equal(compiled(x), unfused(quantized, x))
    state = quantized.state_dict()
    del state["qops_recipe"]
    with pytest.raises(RuntimeError, match="qops_recipe"):
        other.load_state_dict(state)


def test_survives_export_and_pickling(pair):
    _, quantized = pair
    x, file = torch.rand(2, 1, 8, 10), io.BytesIO()
    auto = torch.export.Dim.AUTO
    program = torch.export.export(quantized, (x,), dynamic_shapes=({0: auto, 2: auto, 3: auto},))
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    x = torch.rand(3, 1, 14, 12)
    assert torch.equal(torch.compile(loaded, backend="eager")(x), unfused(quantized, x))
    torch.save(quantized, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), quantized(x))


def test_model_and_data_are_untouched(x):
    model = nn.Sequential(nn.ReLU(True), conv(), norm())
    state, data = copy.deepcopy(model.state_dict()), x.clone()
    qops.quantize(model, [data])
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert all(m.training for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())
    assert torch.equal(data, x)


def test_views_of_any_layout(x):
    model = Net(lambda m, x: m.a(x).contiguous().view(x.shape[0], -1), a=conv())
    quantized = checked(model, x)
    torch.testing.assert_close(
        quantized(x.to(memory_format=torch.channels_last)), quantized(x), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_filters_have_input_channels_innermost_and_results_keep_their_strides(x, layout):
    model, x = conv(4, 6), x.to(memory_format=layout)
    quantized = checked(model, x)
    (codes,) = (value for value in quantized.buffers() if value.ndim == 4)
    assert codes.stride(1) == 1
    assert quantized(x).stride() == model(x).stride()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: iter(x.split(2)),
        lambda x: x.split(2),
        lambda x: [(batch,) for batch in x.split(2)],
        lambda x: DataLoader(TensorDataset(x, torch.arange(6)), batch_size=4),
        lambda x: DataLoader(Stream(x), batch_size=2),
        lambda x: DataLoader([{"input": row, "label": 1} for row in x], batch_size=2),
    ],
)
def test_every_batch_of_every_form_is_seen(form):
    x = torch.rand(6, 3)
    x[0, 0], x[-1, 0] = -55, 200
    quantized = qops.quantize(nn.Linear(3, 2), form(x))
    assert nodes(quantized, "quantize_per_tensor")[0].args[1:3] == (1.0, -73)


def test_keyword_and_plain_arguments(x):
    class Gate(nn.Module):
        def forward(self, a, b, *, negate=False):
            return a * (-b if negate else b)

    y = torch.randn_like(x)
    quantized = qops.quantize(
        Gate(), [{"b": y, "negate": True, "a": x}, {"a": y, "b": x, "negate": True}]
    )
    assert sqnr(-x * y, quantized(a=x, b=y, negate=True)) > 28
    assert sqnr(x * y, quantized(x, y)) > 28
    assert sqnr(x * y, qops.quantize(Gate(), [(x, x), (y, y), (x, y)])(x, y)) > 25


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([], ValueError, "calibration is empty"),
        (iter(()), ValueError, "calibration is empty"),
        ([torch.ones(0, 2)], ValueError, "calibration is empty"),
        ([torch.ones(2, 2), torch.full((2, 2), torch.nan)], ValueError, "batch 1 holds NaN"),
        ([torch.full((2, 2), torch.inf)], ValueError, "batch 0 holds NaN or inf"),
        ([torch.full((2, 2), -torch.inf)], ValueError, "NaN or inf at 'input'"),
        ([torch.full((2, 2), 3e38)], ValueError, "NaN or inf at '0:linear'"),
        (None, TypeError, "calibration must be an iterable"),
        (["photo.png"], TypeError, "batch 0 holds no tensor"),
        ([{"pixels": torch.ones(2, 2)}], TypeError, "batch 0 does not fit"),
    ],
)
def test_bad_calibration(data, error, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    nn.init.ones_(model[0].weight)
    with pytest.raises(error, match=message):
        qops.quantize(model, data)


def test_bad_model(x):
    with pytest.raises(TypeError, match="model is TorchScript"):
        qops.quantize(torch.jit.script(conv()), [x])
    with pytest.raises(ValueError, match="quantized already"):
        qops.quantize(qops.quantize(conv(), [x]), [x])
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        qops.quantize(torch.relu, [x])


def test_programs_may_read_and_edit_the_graph(x):
    quantized = checked(nn.Sequential(conv(), nn.ReLU()), x)
    expected, compiled = unfused(quantized, x), torch.compile(quantized, backend="eager")
    assert torch.equal(torch.fx.Interpreter(quantized).run(x), compiled(x))
    assert torch.equal(torch.fx.GraphModule(quantized, copy.deepcopy(quantized.graph))(x), expected)
    assert torch.equal(torch.export.export(quantized, (x,), strict=True).module()(x), expected)
    nodes(quantized, "relu")[0].target = torch.ops.aten.abs.default
    quantized.recompile()
    assert "aten.abs" in quantized.code
    assert torch.equal(compiled(x), unfused(quantized, x))
    assert sqnr(compiled(x), quantized(x)) > 40 > sqnr(expected, quantized(x))
