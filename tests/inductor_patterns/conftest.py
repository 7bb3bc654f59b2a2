import pytest
import torch

pytest.register_assert_rewrite("tests.inductor_patterns.harness")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()
