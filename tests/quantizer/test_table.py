"""The quantizer and the rewrites agree: what is rounded runs in int8, with no float op between."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_patterns
import qops
from inductor_patterns.registry import PATTERNS
from qops.ops.families import FAMILIES
from tests.contract import unfused
from tests.quantizer.graphs import Net, checked, conv, outline, sqnr
from tests.quantizer.stored import Merged, Mixed
from tests.random_models import _attend, _attend_by_hand

pytestmark = [pytest.mark.native, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def between(function, channels=4, **parts):
    """`function` of a convolution's result, which another convolution reads."""
    return Net(lambda m, x: m.b(function(m, m.a(x))), a=conv(), b=conv(channels), **parts)


def in_windows(m, x):
    image = x.permute(0, 2, 3, 1)
    rolled = m.norm(image).roll((-1, -1), (1, 2))
    windows = rolled.view(-1, 2, 4, 2, 4, 4).permute(0, 1, 3, 2, 4, 5).reshape(-1, 16, 4)
    q, k, v = m.qkv(windows).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4).unbind()
    mixed = (((q * 0.5) @ k.mT + m.bias).softmax(-1) @ v).transpose(1, 2).reshape(-1, 16, 4)
    back = m.out(mixed).view(-1, 2, 2, 4, 4, 4).permute(0, 1, 3, 2, 4, 5).reshape(-1, 8, 8, 4)
    return m.norm(image + back.roll((1, 1), (1, 2))).permute(0, 3, 1, 2)


def layer_scaled(m, x):
    return x + m.mlp(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) * m.gamma.reshape(1, -1, 1, 1)


def vector(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


MODELS = {
    "mixed": (Mixed, 3, "pad group_norm lookup upsample cat pool2d layer_norm attention"),
    "merged weights": (Merged, 3, ""),
    "attention": (
        lambda: between(lambda m, x: _attend(m.c, x), c=_projections()),
        4,
        "attention layer_norm",
    ),
    "by hand": (
        lambda: between(lambda m, x: _attend_by_hand(m.c, x), c=_projections()),
        4,
        "attention layer_norm",
    ),
    "windows": (
        lambda: between(
            in_windows,
            norm=nn.LayerNorm(4),
            qkv=nn.Linear(4, 12),
            out=nn.Linear(4, 4),
            bias=vector(2, 16, 16),
        ),
        4,
        "layer_norm attention",
    ),
    "layer scale": (
        lambda: between(
            layer_scaled, mlp=nn.Sequential(nn.RMSNorm(4), nn.Linear(4, 4)), gamma=vector(4)
        ),
        4,
        "layer_norm",
    ),
    "grouped transposed": (
        lambda: between(lambda m, x: m.c(x), 6, c=nn.ConvTranspose2d(4, 6, 3, 2, groups=2)),
        4,
        "",
    ),
    "depthwise transposed": (
        lambda: between(lambda m, x: m.c(x), c=nn.ConvTranspose2d(4, 4, 2, 2, groups=4)),
        4,
        "",
    ),
    "same padding": (lambda: between(lambda m, x: F.pad(x, (0, 1, 0, 1))), 4, ""),
    "centred gate": (lambda: between(lambda m, x: x * (x.sigmoid() - 0.5)), 4, "lookup"),
    "written gelu": (lambda: between(lambda m, x: x * (1 + (x + 0.04 * x**3).tanh())), 4, "lookup"),
    "constants": (
        lambda: between(lambda m, x: m.c + x.relu() * m.c - m.c, c=vector(4, 1, 1)),
        4,
        "",
    ),
    "branches": (
        lambda: between(lambda m, x: torch.stack(x.chunk(2, 1), 1).sum(1), 2),
        4,
        "cat adaptive_avg_pool2d",
    ),
    "channel shuffle": (lambda: between(lambda m, x: F.channel_shuffle(x, 2)), 4, "cat"),
}


def _projections():
    return nn.ModuleDict({"a": nn.Linear(4, 12), "b": nn.Linear(4, 4)})


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long(but=["windows", "constants", "*transposed", "*gate", "*gelu"])
def test_no_float_island(name):
    build, channels, ops = MODELS[name]
    x = torch.randn(2, channels, 8, 8)
    quantized = checked(build(), x, 22, dynamic_shapes=False)
    report = inductor_patterns.explain(quantized, x)
    assert not report.skipped, report
    found = {each.op for each in report.fused} - {"pointwise", "conv2d", "gemm"}
    assert (found, report.int8_share) == (set(ops.split()), 1)
    program = inductor_patterns.fuse(torch.export.export(quantized, (x,)), freeze=True)
    assert str(program.graph).count("qops.program") == 1
    assert sqnr(unfused(quantized, x), program.module()(x)) > 30
    assert sqnr(unfused(quantized, x), quantized(x)) > 30


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: F.mish(x) + 1, "Q mish add Q"),
        (lambda m, x: x.exp(), "exp Q"),
        (lambda m, x: F.avg_pool2d(x, 2, divisor_override=3), "avg_pool2d Q"),
        (lambda m, x: F.instance_norm(x).relu(), "Q instance_norm relu Q"),
        (lambda m, x: F.group_norm(x + x.flip(2), 2), "flip add group_norm Q"),
    ],
)
def test_what_is_rounded(function, expected):
    quantized = checked(between(function), torch.randn(2, 4, 8, 8), 25)
    assert outline(quantized) == f"Q conv2d {expected} conv2d"


@pytest.mark.filterwarnings("ignore:nothing was quantized")
def test_a_sum_that_is_too_long_is_not_rounded():
    assert outline(qops.quantize(nn.Linear(40_000, 2), torch.randn(2, 40_000))) == "linear"


def test_each_op_has_a_pattern():
    matched = {target for pattern in PATTERNS for target in pattern.targets}
    assert matched.issuperset(target for family in FAMILIES for target in family.targets)
