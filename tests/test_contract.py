"""The contract's assertions refuse what the contract forbids."""

import pytest
import torch

from qops import FLOAT, QParams
from tests.contract import assert_exact, assert_within_step

Q = QParams(0.5, 1)


def codes(*values):
    return torch.tensor(values, dtype=torch.int8)


def test_a_near_tie_may_round_either_way_only_in_an_op_that_computes():
    values = torch.tensor([2.45 * Q.scale])
    assert_exact(codes(3), values, Q)
    assert_within_step(codes(4), values, Q)
    with pytest.raises(AssertionError):
        assert_exact(codes(4), values, Q)


@pytest.mark.parametrize("compare", [assert_exact, assert_within_step])
@pytest.mark.parametrize(
    ("result", "values", "out"),
    [
        pytest.param(codes(4), torch.tensor([2.35 * Q.scale]), Q, id="too-far"),
        pytest.param(codes(-128), torch.tensor([64.0]), Q, id="wrapped"),
        pytest.param(codes(1).short(), torch.zeros(1), Q, id="dtype"),
        pytest.param(codes(1), torch.zeros(2), Q, id="shape"),
        pytest.param(codes(1, 1, 1, 1).view(2, 2).T, torch.zeros(2, 2), Q, id="strides"),
        pytest.param(torch.tensor([torch.nan]), torch.zeros(1), FLOAT, id="nan"),
        pytest.param(torch.tensor([1.001]), torch.ones(1), FLOAT, id="float"),
    ],
)
def test_refuses(compare, result, values, out):
    with pytest.raises(AssertionError):
        compare(result, values, out)
