"""By default, a result that plain int8 would spoil gets fewer roundings and some wide inputs."""

import copy
import io
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_patterns
import qops
from qops.ops.providers import uses_triton
from qops.quantizer.evaluation import selfcheck
from qops.quantizer.model.assembly import install
from qops.quantizer.recipe import layers_only
from qops.quantizer.runtime.part import parts_of
from qops.quantizer.runtime.weight import layers_of
from tests.contract import unfused
from tests.quantizer.graphs import Net, conv, kernels_in, sqnr
from tests.quantizer.pictures import Upscaler, photos, psnr

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def widths(model):
    return {name: layer.input.bits for name, layer in layers_of(model).items()}


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model = Upscaler().eval()
    return model, qops.quantize(model, photos().split(1))


def test_a_picture_is_kept_with_the_fewest_wide_layers(pair):
    (model, quantized), x = pair, photos(2, 31, 27)
    plain = qops.quantize(model, photos().split(1), precision="int8")
    assert psnr(model(x), plain(x)) < 43
    assert psnr(model(x), quantized(x)) > 48
    assert set(widths(plain).values()) == {8}
    assert widths(quantized) == {"head.weight": 8, "body.weight": 8, "tail.weight": 13}


@pytest.mark.long
def test_a_search_that_was_misled_is_repeated_on_the_traces(pair, monkeypatch):
    model, quantized = pair
    monkeypatch.setattr(
        selfcheck, "quick_results", lambda _, visits: selfcheck.results(model, visits)
    )
    assert widths(qops.quantize(model, photos().split(1))) == widths(quantized)


def test_the_comparison_shows_each_width(pair):
    report = qops.compare(*pair, photos(2))
    assert [(each.name, each.bits) for each in report.layers] == [
        ("head", 8),
        ("body", 8),
        ("tail", 16),
    ]
    assert report.layers[-1].sqnr > 55
    assert "conv2d (16 bits)" in str(report)


def test_explain_shows_each_width(pair):
    report = inductor_patterns.explain(pair[1], x := photos(1))
    count = 2 if uses_triton(x.device) else 1  # The GPU multiplies each byte apart.
    products = [(each.module, each.bits) for each in report.fused if each.op == "conv2d"]
    assert products == [("head", 8), ("body", 8), *[("tail", 16)] * count]
    assert str(report).count("(16 bits)") == count
    assert report.multiply_adds == inductor_patterns.explain(pair[0], x).multiply_adds


def test_every_route_gives_the_reference(pair, device):
    quantized, x = copy.deepcopy(pair[1]).to(device), photos(2, 19, 23).to(device)
    expected = unfused(quantized, x)
    report = inductor_patterns.explain(quantized, x)
    assert report.int8_share == 1
    last = ("conv2d", "pixel_shuffle", *["add"] * uses_triton(x.device))
    assert last in [each.replaces for each in report.fused]
    assert psnr(expected, quantized(x)) > 60
    assert psnr(expected, torch.compile(quantized, backend="qops")(x)) > 60
    quantized.head.register_forward_hook(lambda *_: None)
    assert "tail" in {each.module for each in inductor_patterns.explain(quantized, x).fused}
    assert psnr(expected, quantized(x)) > 60
    assert psnr(expected, torch.compile(quantized, backend="qops", fullgraph=True)(x)) > 60


@pytest.mark.long(but=["sm_86"])
def test_the_triton_kernels_give_the_reference(pair, simulated):
    x = photos(1, 9, 11)
    assert psnr(unfused(pair[1], x), copy.deepcopy(pair[1])(x)) > 60
    assert simulated.launches


@pytest.mark.native
def test_float_streams_and_cats_stay_in_one_program():
    class Gated(Upscaler):
        def forward(self, x):
            y = self.head(x)
            gated = y + 0.001 * self.body(y) * (y.sigmoid() - 0.5)
            return F.pixel_shuffle(self.tail(torch.cat([gated[:, :6], y[:, 6:]], 1)), 2)

    model = Gated()
    quantized, x = qops.quantize(model, photos().split(1)), photos(1)
    assert 13 in widths(quantized).values()
    assert kernels_in(quantized, x) == ["program"]
    assert not inductor_patterns.explain(quantized, x).skipped
    assert psnr(unfused(quantized, x), quantized(x)) > 60


def test_widths_are_stored(pair):
    (model, quantized), x = pair, photos(1)
    other = qops.quantize(model, [x], precision="int8")
    other.load_state_dict(quantized.state_dict())
    qops.save(quantized, file := io.BytesIO())
    for each in (other, qops.load(file.getvalue()), qops.load(file.getvalue(), model)):
        assert widths(each) == widths(quantized)
        assert torch.equal(each(x), quantized(x))


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: (y.clamp(0, 1) * 255).round().byte(),
        lambda y: (y * 255).permute(0, 2, 3, 1),
        lambda y: {"picture": y * 255, "mean": y.mean()},
    ],
    ids=["bytes", "channels last", "in a dict"],
)
def test_a_picture_in_another_form(finish):
    model, x = Upscaler(finish), photos(2)
    quantized = qops.quantize(model, photos().split(1))
    found = [y["picture"] if isinstance(y, dict) else y for y in (model(x), quantized(x))]
    assert psnr(*found, 255) > 47
    assert widths(quantized)["body.weight"] == 8


def test_a_model_that_overwrites_its_features_is_ranked_too():
    class Overwriting(Upscaler):
        def forward(self, x):
            y = self.head(x)
            y[:, :2] += 0.001 * self.body(y).tanh()[:, :2]
            return F.pixel_shuffle(self.tail(y), 2)

    quantized = qops.quantize(Overwriting(), photos().split(1))
    assert widths(quantized) == {"head.weight": 8, "body.weight": 8, "tail.weight": 13}


def test_a_model_that_int8_serves_pays_nothing(x):
    model = nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(2), conv())
    assert qops.quantize(model, [x]).code == qops.quantize(model, [x], precision="int8").code


def test_another_result_is_repaired_where_it_would_be_far_off(x, recwarn):
    model = nn.Sequential(conv(), nn.ReLU(), conv(bias=False))
    model[0].bias[0], model[2].weight[:, 0] = 1000, 0
    assert sqnr(model(x), qops.quantize(model, [x])(x)) > 25
    assert not [each for each in recwarn if each.category is qops.QuantizationWarning]


@pytest.mark.parametrize("spoiled", [[4], [2, 8]])
@pytest.mark.long
def test_a_layer_that_its_rounded_weight_spoils_stays_in_float(spoiled, recwarn):
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(6) for m in (conv(bias=False), nn.LeakyReLU())))
    x, plain = torch.randn(2, 4, 8, 8), copy.deepcopy(model)
    for index in spoiled:
        model[index - 2].weight[0] *= 3000
        model[index].weight[:, 0] /= 3000
    assert sqnr(model(x), qops.quantize(model, [x], precision="int8")(x)) < 12
    recwarn.clear()
    quantized = qops.quantize(model, [x])
    assert not [each for each in recwarn if each.category is qops.QuantizationWarning]
    assert sqnr(model(x), quantized(x)) > 24
    assert quantized.qops_float_layers == [(str(each), pytest.approx(1 / 6)) for each in spoiled]
    assert len(widths(quantized)) == 6 - len(spoiled)
    (other := qops.quantize(plain, [x])).load_state_dict(quantized.state_dict())
    qops.save(quantized, file := io.BytesIO())
    assert all(torch.equal(each(x), quantized(x)) for each in (other, qops.load(file.getvalue())))


def product(function, *shape):
    return Net(function, w=nn.Parameter(torch.randn(shape)), b=nn.Parameter(torch.randn(shape[-1])))


LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), (2, 7, 6)),
    "addmm": (lambda: product(lambda m, x: torch.addmm(m.b, x, m.w), 6, 5), (7, 6)),
    "matmul": (lambda: product(lambda m, x: x @ m.w.T, 5, 6), (2, 7, 6)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, 2, 1), (2, 4, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, 3, padding="same", groups=2), (2, 4, 7, 6)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 3, padding=1), (2, 2, 4, 5, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, groups=2), (2, 4, 5, 6)),
}


@pytest.mark.native
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.oldest
def test_every_layer_reads_sixteen_bits(name):
    build, shape = LAYERS[name]
    x, model = torch.randn(shape), nn.Sequential(build(), nn.Identity())
    narrow = qops.quantize(model, [x], precision="int8")
    # Its weights as they are rounded, so that all noise is the input's.
    (path, layer), *_ = layers_of(narrow).items()
    model.get_parameter(path).copy_(layer.values())
    setup, wider = parts_of(narrow)[""].setup, replace(layer, input=layer.input.widened(16))
    setup = replace(setup, uses=layers_only(setup.uses))
    wide = install(copy.deepcopy(model), {path: wider}, {"": setup}, None)
    assert sqnr(model(x), narrow(x)) < 50
    assert inductor_patterns.explain(wide, x).int8_share == 1
    results = [unfused(wide, x), wide(x)]
    wide[1].register_forward_hook(lambda *_: None)
    results += [unfused(wide, x), wide(x), wide(x)]
    assert kernels_in(wide, x)
    assert min(sqnr(model(x), each) for each in results) > 75
    assert sqnr(model(1.9 * x), wide(1.9 * x)) > 75


def test_a_bad_precision(x):
    with pytest.raises(ValueError, match="precision must be"):
        qops.quantize(conv(), [x], precision=16)


def test_what_was_stored_with_sixteen_bits():
    fixture = torch.load(Path(__file__).with_name("wide_v3.pt"))
    ((x, result),) = fixture["calls"]
    other = qops.quantize(Upscaler(), [x], precision="int8")
    other.load_state_dict(fixture["state"])
    for model in (other, qops.load(fixture["file"])):
        assert widths(model)["tail.weight"] == 16
        assert psnr(result, model(x)) > 60


def _written_out(m, x):
    q, k, v = m.a(x).chunk(3, -1)
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    return m.b((q @ k.mT * 0.25).masked_fill(future, -1e9).softmax(-1) @ v)


def _with_weights(m, x):
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    return m.c(x, x, x, attn_mask=future)[0]


@pytest.mark.parametrize("attend", [_written_out, _with_weights])
def test_probabilities_are_not_rounded(attend):
    layers = nn.Linear(16, 48), nn.Linear(16, 16), nn.MultiheadAttention(16, 2, batch_first=True)
    model = Net(attend, **dict(zip("abc", layers, strict=True))).eval()
    quantized, x = qops.quantize(model, [torch.randn(8, 64, 16) + 1]), torch.randn(1, 1024, 16) + 1
    assert sqnr(model(x)[:, 900:], quantized(x)[:, 900:]) > 25


def test_what_calibration_never_saw_is_not_rounded():
    def forward(m, x):
        return m.c(torch.cat([m.a(x), m.b(x[:, 8:] / 10) * 10], 1))

    model = Net(forward, **{name: nn.Linear(16, 16, bias=False) for name in "abc"})
    quantized, x = qops.quantize(model, [torch.randn(64, 8, 16)]), torch.randn(2, 80, 16)
    assert set(widths(quantized)) == {"a.weight", "c.weight"}
    assert sqnr(model(x)[:, 8:], quantized(x)[:, 8:]) > 30


def test_line_art_is_not_clipped_after_photos():
    class Sharpening(Upscaler):
        def forward(self, x):
            edges = x - F.avg_pool2d(F.pad(x, [1] * 4, "replicate"), 3, 1)
            return super().forward(x) + F.pixel_shuffle(self.sharp(edges), 2)

    model, page = Sharpening(), torch.full((1, 3, 24, 24), 0.9)
    model.sharp = nn.Conv2d(3, 12, 1, bias=False)
    page[..., 4::6, :] = page[..., 5::6, :] = 0.1
    quantized = qops.quantize(model, photos().split(1))
    assert psnr(model(page), quantized(page)) > 45


def test_colour_is_not_clipped_after_nearly_grey_photos():
    model = nn.Sequential(conv(3, 16, bias=False), nn.ReLU(), conv(16, 8))
    model[0].weight[:8] -= model[0].weight[:8].mean(1, keepdim=True)  # These see only colour.
    grey, x = (photos(16)[:, :1] + 0.01 * photos(16)).split(2), photos(2)
    without_gains = qops.quantize(model, grey, observer="histogram")
    assert sqnr(model(x), qops.quantize(model, grey)(x)) > sqnr(model(x), without_gains(x))


@pytest.mark.parametrize("seed", [0, 3, 5])
@pytest.mark.long(but=["3"])
def test_one_highlight_does_not_cost_the_shadows(seed):
    torch.manual_seed(seed)
    model, bright = Net(lambda m, x: x + m.c(x), c=conv(3, 3)), photos()
    bright[0, 0, 5, 5], shadows = 500, photos(1)
    assert sqnr(model(shadows), qops.quantize(model, bright.split(2))(shadows)) > 40


def test_one_highlight_does_not_hide_the_noise_in_a_result_that_is_no_picture():
    model, bright = nn.Sequential(conv(3, 8)), photos()
    bright[0, 0, 5, 5], shadows = 500, photos(1)
    assert sqnr(model(shadows), qops.quantize(model, bright.split(2))(shadows)) > 20


@pytest.mark.long
def test_faint_samples_before_a_norm():
    model = nn.Sequential(nn.Conv3d(1, 8, 3), nn.InstanceNorm3d(8), nn.Conv3d(8, 4, 3)).eval()
    x = torch.randn(10, 1, 12, 12, 12)
    x[1::2] /= 10
    assert sqnr(model(x[9:]), qops.quantize(model, x[:8].split(2))(x[9:])) > 22
