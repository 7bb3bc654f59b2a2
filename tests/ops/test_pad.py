import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, QParams
from qops.ops.pad import PAD, PAD_MODES
from tests.contract import assert_exact, dequantize
from tests.ops.cases import FORMATS, LAYOUTS, QUANTIZATIONS, Operands, opcheck, sweep

pytestmark = [pytest.mark.oldest, pytest.mark.sanitized]

CODES = QParams(0.02, 3)


def check(device, case, mode, layout="channels_last", quantization="same", memory_format=None):
    make, (shape, amounts) = Operands(device), case
    q, out = (FLOAT, CODES) if quantization == "floats" else make.quantization(quantization)
    x, value = make.operand(shape, q, layout), 0.7 * (mode == "constant")
    memory_format = memory_format if len(shape) == 4 else torch.contiguous_format
    result = qops.pad(x, amounts, mode, value, out=out, memory_format=memory_format)
    expected = F.pad(dequantize(x).contiguous(), amounts, mode, value or None)
    assert_exact(result if memory_format else result.contiguous(), expected, out, memory_format)


@sweep(
    case=[
        *(((2, 16, 5, 7), (1, 1, 1, 1)), ((1, 3, 4, 40), (3, 0, 2, 3)), ((2, 3, 9), (8, 2))),
        *(((2, 2, 3, 4, 5), (1, 2, 0, 1, 2, 1)), ((3, 4), (0, 0))),
    ],
    mode=PAD_MODES,
    layout=LAYOUTS,
    quantization=[*QUANTIZATIONS, "floats"],
    memory_format=FORMATS,
)
def test_matches_eager(provider, case):
    check(provider, *case.values())


@pytest.mark.parametrize(
    "case",
    [
        ((2, 3, 4, 5), (-1, 2, 1, -3, 0, 1, 1, 0)),
        ((2, 2, 2, 3, 4, 5), (0, 0, 1, 1, 0, 2)),
        ((2, 5), (-5, 3)),
        ((2, 0), (1, 2)),
        ((2, 5), (-2, -3)),
    ],
)
def test_constants_and_crops(provider, case):
    check(provider, case, "constant", "contiguous")


def test_rolling(provider):
    x = Operands(provider).operand((2, 6, 7, 20), CODES)
    result = qops.pad(x, (0, 0, -3, 3, 6, -6), "circular", out=CODES)
    assert torch.equal(result, x.data.roll((6, -3), (1, 2)))


@pytest.mark.parametrize(
    ("amounts", "mode", "message"),
    [
        ((1,), "constant", "amounts"),
        ((1,) * 6, "constant", "amounts"),
        ((-3, -2), "constant", "amounts"),
        ((4, 0), "reflect", "amounts"),
        ((0, 5), "circular", "amounts"),
        ((1, 1), "mirror", "mode"),
    ],
)
def test_bad_arguments(amounts, mode, message):
    with pytest.raises(ValueError, match=message):
        qops.pad(Operands("cpu").operand((2, 4), CODES), amounts, mode, out=CODES)


@pytest.mark.compiled
def test_opcheck(device):
    x = Operands(device).operand((2, 3, 5, 4), CODES)
    opcheck(PAD, x, [1, 2, 0, 1], "reflect", 0.0, CODES, None)
