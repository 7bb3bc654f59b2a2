import math

import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, QParams, QTensor
from qops.ops.grid_sample import GRID_PADDINGS, GRID_SAMPLE, SAMPLING_MODES
from qops.spec.values import NO_EPILOGUE
from tests.contract import apply_epilogue, assert_exact, assert_within_step, dequantize
from tests.ops.cases import (
    EPILOGUES,
    FORMATS,
    LAYOUTS,
    QUANTIZATIONS,
    Operands,
    lay_out,
    opcheck,
    sweep,
)

pytestmark = [pytest.mark.oldest, pytest.mark.sanitized]

CODES = QParams(0.02, 3)


def check(
    device,
    sizes,
    mode="bilinear",
    padding="zeros",
    align=False,
    layout="channels_last",
    quantization="rescaled",
    memory_format=torch.channels_last,
    epilogue="none",
    grid_layout="contiguous",
):
    make, (shape, sides) = Operands(device), sizes
    q, out = (FLOAT, CODES) if quantization == "floats" else make.quantization(quantization)
    x = make.operand(shape, q, layout)
    positions = lay_out(1.2 * make.floats(shape[0], *sides, 2), grid_layout)
    sampling = mode, padding, align
    sampled = F.grid_sample(dequantize(x), positions, *sampling)
    after = make.epilogue(epilogue, sampled, shape[1])
    result = qops.grid_sample(
        x, positions, *sampling, epilogue=after, out=out, memory_format=memory_format
    )
    values = apply_epilogue(sampled, after)
    is_exact = mode == "nearest" and epilogue == "none"
    (assert_exact if is_exact else assert_within_step)(
        result, values, out, memory_format or torch.contiguous_format
    )


@sweep(
    sizes=[
        *(((2, 16, 5, 7), (4, 9)), ((1, 3, 9, 40), (2, 300)), ((3, 1, 1, 1), (3, 2))),
        *(((1, 21, 1, 6), (1, 1)), ((1, 70, 4, 3), (2, 67))),
    ],
    mode=SAMPLING_MODES,
    padding=GRID_PADDINGS,
    align=[False, True],
    layout=LAYOUTS,
    quantization=[*QUANTIZATIONS, "floats"],
    memory_format=FORMATS,
    epilogue=["none"] * 8 + [*EPILOGUES],
    grid_layout=["contiguous", "transposed", "strided"],
)
def test_matches_eager(provider, case):
    check(provider, **case)


@pytest.mark.parametrize("padding", GRID_PADDINGS)
@pytest.mark.parametrize("align", [False, True])
def test_nearest_breaks_ties_as_eager_does(provider, padding, align):
    x = Operands(provider).operand((1, 2, 9 if align else 8, 5 if align else 4), CODES)
    line = torch.arange(-40, 41, device=provider) / 16
    positions = torch.cartesian_prod(line, line[::4]).view(1, 81, 21, 2)
    result = qops.grid_sample(x, positions, "nearest", padding, align, out=CODES)
    assert_exact(result, F.grid_sample(dequantize(x), positions, "nearest", padding, align), CODES)


@pytest.mark.parametrize("padding", GRID_PADDINGS)
@pytest.mark.parametrize("mode", SAMPLING_MODES)
def test_wild_positions_read_inside_the_image(provider, mode, padding):
    x = QTensor(torch.full((1, 2, 3, 4), 53, dtype=torch.int8, device=provider), CODES)
    wild = torch.tensor([1e10, -3e38, math.inf, -math.inf, math.nan], device=provider)
    positions = torch.stack([wild, torch.zeros_like(wild)], -1).view(1, 1, 5, 2)
    result = qops.grid_sample(x, positions, mode, padding, True, out=FLOAT)[0, 0, 0].tolist()
    if padding != "zeros":
        assert result == pytest.approx([1] * 5)
    else:
        assert result[0] == 0
        assert all(map(math.isnan, result[2:])) if mode == "bilinear" else not any(result)


def test_an_infinite_pixel_does_not_reach_the_zeros_outside(provider):
    x = QTensor(torch.full((1, 1, 2, 2), math.inf, device=provider))
    positions = torch.full((1, 1, 1, 2), 5.0, device=provider)
    assert qops.grid_sample(x, positions, out=FLOAT).item() == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grid": torch.zeros(2, 3, 3, 3)}, ValueError, "grid"),
        ({"grid": torch.zeros(1, 3, 3, 2)}, ValueError, "grid"),
        ({"grid": torch.zeros(2, 3, 3, 2).double()}, TypeError, "grid"),
        ({"x": QTensor(torch.zeros(2, 3, 0, 4))}, ValueError, "x must"),
        ({"x": QTensor(torch.zeros(()).expand(2, 1, 1, 2**24 + 1))}, ValueError, "x must"),
        ({"mode": "bicubic"}, ValueError, "mode"),
        ({"padding_mode": "wrap"}, ValueError, "padding_mode"),
    ],
)
def test_bad_arguments(change, error, message):
    given = {"x": QTensor(torch.zeros(2, 3, 4, 4)), "grid": torch.zeros(2, 3, 3, 2)} | change
    with pytest.raises(error, match=message):
        qops.grid_sample(**given, out=CODES)


@pytest.mark.compiled
def test_opcheck(device):
    make = Operands(device)
    given = make.operand((2, 3, 5, 4), CODES), make.floats(2, 3, 6, 2), "bilinear", "border", True
    opcheck(GRID_SAMPLE, *given, NO_EPILOGUE, CODES, None)
