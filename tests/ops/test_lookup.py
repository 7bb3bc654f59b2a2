import pytest
import torch

import qops
from qops.ops.lookup import LOOKUP
from tests.contract import assert_same_layout
from tests.ops.cases import INT8, INT16, LAYOUTS, UINT8, Operands, opcheck, sweep

pytestmark = pytest.mark.oldest


def check(device, shape, layout="contiguous", source=INT8, dtype=INT8):
    make = Operands(device)
    codes, table = (
        make.operand(shape, qops.QParams(1.0, 0, source), layout).data,
        make.codes([256**source.itemsize], dtype),
    )
    result = qops.lookup(codes, table.tolist(), dtype=dtype)
    assert_same_layout(result, torch.empty_like(codes, dtype=dtype))
    assert torch.equal(result, table[codes.long() - torch.iinfo(source).min])


@sweep(
    shape=[(), (5,), (2, 16, 19, 21), (2, 3, 2, 3, 40)],
    layout=LAYOUTS[:-1],
    source=[INT8, UINT8, INT16],
    dtype=[INT8, UINT8, INT16],
)
def test_matches_indexing(provider, case):
    check(provider, **case)


@pytest.mark.parametrize(
    ("dtypes", "table", "message"),
    [
        ((torch.float32, INT8), [0] * 256, "codes"),
        ((INT8, torch.float32), [0] * 256, "dtype"),
        ((INT8, INT8), [0] * 255, "table"),
        ((INT16, INT8), [0] * 256, "table"),
        ((INT8, INT8), range(256), "table"),
    ],
)
def test_bad_arguments(dtypes, table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qops.lookup(torch.zeros(3, dtype=dtypes[0]), list(table), dtype=dtypes[1])


@pytest.mark.compiled
def test_opcheck(device):
    codes = Operands(device).codes((2, 3), INT8)
    opcheck(LOOKUP, codes, list(range(127, -129, -1)), qops.QParams(1.0), None)
