"""Tables, padding, other ranks of pools and resizes, and the small ops between layers."""

import pytest
import torch
import torch.nn.functional as F

import inductor_patterns
from tests.inductor_patterns.harness import (
    check_close,
    check_declined,
    check_exact,
    codes,
    dq,
    dq_weight,
    q,
)

EVERY_CODE = torch.arange(-128, 128, dtype=torch.int8).view(1, 4, 8, 8)

FUNCTIONS = {
    "mish": F.mish,
    "elu in place": lambda x: F.elu(x, 0.7, inplace=True),
    "centred sigmoid": lambda x: torch.sigmoid(x) - 0.5,
    "mish written out": lambda x: x * torch.tanh(F.softplus(x)),
    "gelu written out": lambda x: 0.5 * x * (1 + (0.8 * (x + 0.045 * x**3)).tanh()),
    "constants": lambda x: (1 - x) / 3 + 2,
    "with NaN and inf": lambda x: x.log().reciprocal(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_one_exact_table(name):
    check_exact(lambda x: q(FUNCTIONS[name](dq(x))), EVERY_CODE, fused=["lookup"])


def test_a_table_through_inductor(device):
    def model(x):
        return q(F.mish(dq(x, 0.03, 130)), 0.02, 10, torch.uint8)

    x = EVERY_CODE.to(device).view(torch.uint8).mT
    check_exact(model, x, fused=["lookup"], inductor=True)


@pytest.mark.native
@pytest.mark.parametrize("out", [torch.int8, torch.int16])
@pytest.mark.long(but=["out0"])
def test_a_function_of_16_bit_codes_is_a_table_too(out):
    def model(x):
        return q(F.mish(dq(x, 2e-4, -900)), 8 / torch.iinfo(out).max, 5, out)

    every_code = torch.arange(-32768, 32768, dtype=torch.int16).view(1, 4, 128, 128)
    check_exact(model, every_code, fused=["lookup"], inductor=out == torch.int16)


def test_a_step_that_something_else_reads_stays():
    def model(x):
        return q(F.mish(inner := dq(x).sin() * 3)), inner

    check_exact(model, EVERY_CODE, fused=["lookup"])


def test_two_views_are_two_tensors():
    def model(x):
        return q(dq(x).mT.sin() + dq(x))

    check_exact(model, EVERY_CODE, fused=["pointwise"])


MOVES = {
    "reflect": (lambda x: F.pad(x, (1, 2, 3, 0), "reflect"), 4, ["pad"]),
    "replicate": (lambda x: F.pad(x, (1, 2, 3, 0, 1, 1), "replicate"), 5, ["pad"]),
    "circular": (lambda x: F.pad(x, (2, 1), "circular"), 3, ["pad"]),
    "constant": (lambda x: F.pad(x, (2, -1, 0, 0, 1, 0), value=-1.5), 4, ["pad"]),
    "roll": (lambda x: x.roll((-2, 13, 1), (1, 2, 1)), 4, ["pad"]),
    "stack": (lambda x: torch.stack(x.unbind(1)[::2], -1), 4, ["cat"]),
    "channel shuffle": (lambda x: F.channel_shuffle(x, 2), 4, ["cat"]),
    "max pool 1d": (lambda x: F.max_pool1d(x, 3, 2, 1, ceil_mode=True), 3, ["pool2d"]),
    "max pool 3d": (lambda x: F.max_pool3d(x, (3, 2, 2), 2, (1, 0, 1)), 5, ["pool2d"] * 2),
    "nearest 1d": (lambda x: F.interpolate(x, 13, mode="nearest-exact"), 3, ["upsample"]),
    "nearest 3d": (lambda x: F.interpolate(x, scale_factor=(2, 0.5, 3)), 5, ["upsample"] * 2),
}
COMPUTES = {
    "bicubic": (lambda x: F.interpolate(x, scale_factor=2, mode="bicubic").relu(), 4, ["upsample"]),
    "linear": (lambda x: F.interpolate(x, 11, mode="linear", align_corners=True), 3, ["upsample"]),
    "trilinear": (
        lambda x: F.interpolate(x, (3, 9, 8), mode="trilinear").relu(),
        5,
        ["upsample"] * 2,
    ),
    "average 1d": (lambda x: F.avg_pool1d(x, 3, 2, 1, count_include_pad=False), 3, ["pool2d"]),
    "average 3d": (lambda x: F.avg_pool3d(x, 3, (2, 1, 2), 1), 5, ["pad", "cat", "pool2d"]),
    "adaptive 1d": (lambda x: F.adaptive_avg_pool1d(x, 2), 3, ["adaptive_avg_pool2d"]),
    "adaptive 3d": (lambda x: F.adaptive_avg_pool3d(x, (2, 1, 1)), 5, ["adaptive_avg_pool2d"]),
    "adaptive planes": (
        lambda x: F.adaptive_avg_pool3d(x, (None, 2, 3)),
        5,
        ["adaptive_avg_pool2d"],
    ),
    "mean of tokens": (lambda x: x.mean(1), 3, ["adaptive_avg_pool2d"]),
    "mean of all": (lambda x: x.mean((0, 1, 2), keepdim=True), 3, ["adaptive_avg_pool2d"]),
    "sum": (lambda x: x.sum((1, -1), keepdim=True), 5, ["adaptive_avg_pool2d"]),
    "difference": (lambda x: torch.sub(x[:1], x[1:], alpha=0.5), 4, ["pointwise"]),
}


def image(rank, device="cpu"):
    return codes(*(2, 4, 5, 6, 7)[:rank], device=device)


@pytest.mark.parametrize("name", MOVES)
def test_moves(name):
    function, rank, fused = MOVES[name]
    check_exact(lambda x: q(function(dq(x))), image(rank), fused=fused)


@pytest.mark.parametrize("name", COMPUTES)
def test_computes(name):
    function, rank, fused = COMPUTES[name]
    check_close(lambda x: function(dq(x)), image(rank), fused=fused)


@pytest.mark.slow
@pytest.mark.long
def test_all_through_inductor_at_two_sizes(device):
    cases = [*MOVES.values(), *COMPUTES.values()]

    def model(*images):
        return [q(function(dq(images[rank - 3]))) for function, rank, _ in cases]

    compiled = torch.compile(model, backend=inductor_patterns.backend, dynamic=True, fullgraph=True)
    for sizes in ((14, 6, 7), (17, 9, 4)):
        images = [codes(2, 4, *sizes[:rank], device=device) for rank in (1, 2, 3)]
        for found, expected in zip(compiled(*images), model(*images), strict=True):
            torch.testing.assert_close(found, expected, rtol=0, atol=1)
            assert found.is_contiguous() == expected.is_contiguous()


def test_a_size_that_does_not_fit_raises_eagers_error():
    def model(x, weight):
        return q(F.conv1d(F.pad(dq(x), (4, 4), "reflect"), dq_weight(weight)))

    compiled = torch.compile(model, backend=inductor_patterns.backend, dynamic=True)
    weight = codes(2, 4, 3)
    compiled(codes(2, 4, 9), weight)
    with pytest.raises(RuntimeError, match="Padding size should be less than"):
        compiled(codes(2, 4, 3), weight)


@pytest.mark.parametrize(
    ("function", "rank", "op", "reason"),
    [
        (lambda x: F.pad(x, (2, -1), "circular"), 3, "pad", "both crops and pads"),
        (lambda x: x.roll(3), 3, "roll", "must name dimensions"),
        (lambda x: F.avg_pool3d(x, 2, ceil_mode=True), 5, "avg_pool3d", "differ in depth"),
        (lambda x: F.adaptive_avg_pool3d(x, 2), 5, "adaptive_avg_pool3d", "keep the depth"),
        (lambda x: F.interpolate(x, scale_factor=2.1), 3, "upsample_nearest1d", "disagree"),
    ],
)
def test_declined(function, rank, op, reason):
    check_declined(lambda x: q(function(dq(x))), image(rank), op=op, reason=reason)
