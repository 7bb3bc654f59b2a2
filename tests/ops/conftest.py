import ctypes

import pytest
import torch

from qops.ops import replay
from qops.ops.schema import OPS

_M_PERTURB = -6


def _after_poisoning(compute):
    def run(*arguments):
        result = arguments[-1].data
        result.fill_(torch.nan if result.is_floating_point() else 90)
        compute(*arguments)

    return run


@pytest.fixture(autouse=True, scope="module")
def _poisoned_results():
    """Recycled memory often holds the last test's right answer, which would hide a lost store."""
    with pytest.MonkeyPatch.context() as patch:
        for op in OPS:
            patch.setattr(op, "_compute", _after_poisoning(op._compute))
        # The native library takes its results straight from malloc, which this has fill them.
        ctypes.CDLL(None).mallopt(_M_PERTURB, 255 - 90)
        yield
        ctypes.CDLL(None).mallopt(_M_PERTURB, 0)


@pytest.fixture(autouse=True)
def _no_earlier_plans():
    """A replayed call would miss the poisoning."""
    replay.forget()
