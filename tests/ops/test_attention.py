import pytest
import torch

import qops
from qops import FLOAT, QParams, QTensor
from qops.ops.attention import ATTENTION
from qops.spec.kernels import Scoring
from tests.contract import assert_within_step, dequantize
from tests.ops.cases import WIDE, Operands, opcheck, sweep

pytestmark = [pytest.mark.oldest, pytest.mark.sanitized]

CODES, OUT = QParams(0.02, 3), QParams(0.01, -9)
WORDS = QParams(8e-5, -1001, torch.int16)
# Batch, heads, heads of the keys, queries, keys, depth and width.
SHAPES = [
    *((2, 3, 3, 5, 7, 8, 8), (1, 2, 1, 70, 131, 64, 64), (4, 2, 2, 49, 49, 30, 30)),
    *((1, 1, 1, 1, 1, 1, 1), (1, 4, 2, 3, 200, 33, 17), (1, 1, 1, 33, 20, 256, 130)),
]


def exactly(query, key, value, scale, addends=(), is_causal=False):
    q, k, v = (dequantize(each).double() for each in (query, key, value))
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * scale
    for addend in addends:
        scores += addend.repeat(len(q) // len(addend), 1, 1, 1) if addend.dim() == 4 else addend
    if is_causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1).nan_to_num(0) @ v).transpose(1, 2).float().contiguous()


def check(device, shape, masks="none", q=CODES, layout="contiguous", scale=0.1, out=OUT):
    make, (batch, heads, shared, length, keys, depth, width) = Operands(device), shape
    each = q if isinstance(q, list) else [q] * 3
    query = make.operand((batch, heads, length, depth), each[0], layout)
    key = make.operand((batch, shared, keys, depth), each[1], layout)
    value = make.operand((batch, shared, keys, width), each[2], layout)

    def hiding(*sizes):
        return torch.where(make.floats(*sizes) > 0.3, -torch.inf, 0.0)

    addends = {
        "bias": [3 * make.floats(heads, length, keys)],
        "keys": [hiding(batch, 1, 1, keys)],
        "windows": [make.floats(keys, length).T, hiding(2 - batch % 2, 1, length, keys)],
        "rows": [hiding(length, 1)],
    }.get(masks, [])
    options = {"scale": scale, "is_causal": masks == "causal"}
    result = qops.attention(query, key, value, *addends, **options, out=out)
    assert_within_step(result, exactly(query, key, value, scale, addends, masks == "causal"), out)


@sweep(
    shape=SHAPES,
    masks=["none", "bias", "keys", "windows", "rows", "causal"],
    q=[CODES, QParams(0.015, 255, torch.uint8), QParams(torch.tensor(0.02), torch.tensor(-128))],
    layout=["contiguous", "channels_last", "transposed", "cropped"],
    scale=[0.1, 1.0, -0.01],
    out=[OUT, QParams(0.02, 200, torch.uint8), FLOAT, WIDE],
)
def test_matches_eager(provider, case):
    check(provider, **case)


@sweep(
    shape=SHAPES,
    masks=["none", "bias", "causal"],
    q=[[WORDS] * 3, [WORDS, CODES, CODES], [CODES, WORDS, CODES], [CODES, CODES, WORDS]],
    layout=["contiguous", "transposed"],
    out=[OUT, FLOAT, WORDS],
)
def test_16_bit_operands(provider, case):
    check(provider, **case)


@pytest.mark.native
@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("shape", [(1, 2, 2, 300, 90, 16, 16), (40, 3, 3, 40, 40, 32, 32)])
def test_threads(provider, shape):
    check(provider, shape, "windows")


@pytest.mark.native
@pytest.mark.parametrize("slope", [0.0, 1e-5, -1e-5, 1e-3])
def test_a_long_sequence_forgets_nothing(provider, slope):
    """The two halves nearly cancel, so a tilt of one part in a thousand is many steps."""
    zeros = torch.zeros(1, 1, 2**17, 8, dtype=torch.int8, device=provider)
    query, key, value = QTensor(zeros[:, :, :1], CODES), QTensor(zeros, CODES), zeros + 127
    value[:, :, 2**16 :] = -121
    bias = slope * (torch.arange(2**17, device=provider) - 2**16).abs()
    value, out = QTensor(value, CODES), QParams(1e-4, 0)
    result = qops.attention(query, key, value, bias, out=out)
    assert_within_step(result, exactly(query, key, value, 1, [bias]), out)


def test_many_faint_keys_beside_a_strong_one_still_count(provider):
    """Each is below half a step of 15 bits, and together they have 2% of the weight."""
    zeros = torch.zeros(1, 1, 1500, 8, dtype=torch.int8, device=provider)
    query, key = QTensor(zeros[:, :, :1], CODES), QTensor(zeros, CODES)
    value, bias = QTensor(zeros + 127, CODES), torch.full([1500], -11.2, device=provider)
    value.data[0, 0, 0], bias[0] = -100, 0
    result = qops.attention(query, key, value, bias, out=CODES)
    assert_within_step(result, exactly(query, key, value, 1, [bias]), CODES)


def test_the_lowest_float_masks_as_in_eager(provider):
    """A query whose keys are all masked by it then takes their mean."""
    make = Operands(provider)
    query, key, value = (make.operand((1, 1, n, 8), CODES) for n in (2, 70, 70))
    mask = torch.full([2, 70], torch.finfo(torch.float32).min, device=provider)
    mask[1, 66:] = 0
    result = qops.attention(query, key, value, mask, out=OUT)
    assert_within_step(result, exactly(query, key, value, 8**-0.5, [mask]), OUT)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3, 4)] * 3, {}, "query"),
        ([(1, 1, 2, 257)] * 3, {}, "query"),
        ([(1, 3, 2, 4), (1, 2, 2, 4), (1, 2, 2, 4)], {}, "key"),
        ([(1, 1, 2, 4), (1, 1, 0, 4), (1, 1, 0, 4)], {}, "key"),
        ([(1, 1, 2, 4), (1, 1, 2, 4), (1, 1, 3, 4)], {}, "value"),
        ([(3, 1, 2, 4)] * 3, {"mask": torch.zeros(2, 1, 2, 2)}, "mask"),
        ([(1, 1, 2, 4)] * 3, {"bias": torch.zeros(3)}, "bias"),
        ([(1, 1, 2, 4)] * 3, {"mask": torch.zeros(2, dtype=torch.bool)}, "mask"),
        ([(1, 1, 2, 4)] * 3, {"scale": torch.inf}, "scale"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qops.attention(*(Operands("cpu").operand(s, CODES) for s in shapes), **options, out=OUT)


@pytest.mark.compiled
def test_opcheck(device):
    x = Operands(device).operand((2, 3, 5, 4), CODES)
    opcheck(
        ATTENTION, x, x, x, Scoring(0.5, torch.zeros(5, 5, device=device)), None, None, OUT, None
    )
