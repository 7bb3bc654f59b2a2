import io
import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def x():
    return torch.randn(2, 4, 8, 8)


@pytest.fixture
def logged():
    """The text that the `qops` logger is given, since pytest's own logging plugin is off."""
    logger, handler = logging.getLogger("qops"), logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)
    yield handler.stream
    logger.removeHandler(handler)
