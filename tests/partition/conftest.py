import pytest
import torch

pytest.importorskip("executorch")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
