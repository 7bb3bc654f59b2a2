"""Norms and attention that store their rows in another order."""

import pytest
import torch

from qops.ops.attention import ATTENTION
from qops.ops.norm import LAYER_NORM
from qops.spec.kernels import Norm, Scoring
from qops.spec.values import NO_EPILOGUE, QParams
from tests.ops.cases import Operands

pytestmark = pytest.mark.oldest

CODES = QParams(0.02, 3)


def rearranged(rows, windows):
    a, b, c, d, *shifts = windows
    image = rows.view(-1, a * b, c * d, rows.shape[-1]).roll(shifts[:2], (1, 2))
    image = image.view(-1, a, b, c, d, rows.shape[-1]).transpose(2, 3)
    return image.reshape(-1, a * c, b * d, rows.shape[-1]).roll(shifts[2:], (1, 2)).view(rows.shape)


def norm(make, windows):
    x, affine = make.operand((120, 1, 40), CODES), Norm(None, None, None, 1e-5)
    return LAYER_NORM(x, None, affine, False, windows, NO_EPILOGUE, CODES, None)


def attention(make, windows):
    x = make.operand((3, 2, 40, 8), CODES)
    return ATTENTION(x, x, x, Scoring(0.3), None, windows, CODES, None).flatten(2)


@pytest.mark.parametrize("op", [norm, attention])
@pytest.mark.parametrize("windows", [[2, 3, 2, 5, -1, -2, 0, 0], [2, 2, 3, 5, 4, 7, 5, -3]])
def test_rows_go_where_the_copies_would_put_them(provider, op, windows):
    expected = rearranged(op(Operands(provider), None), windows)
    assert torch.equal(op(Operands(provider), windows), expected)


@pytest.mark.parametrize("op", [norm, attention])
@pytest.mark.parametrize(
    "windows", [[2, 3], [7, 1, 1, 1, 0, 0, 0, 0], [0] * 8, [2, 3, 2, 5, 0, 0, 5, 0]]
)
def test_windows_that_do_not_fit(op, windows):
    with pytest.raises(ValueError, match="windows"):
        op(Operands("cpu"), windows)
