import pytest
import torch

from qops.native import library


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_band_bytes(monkeypatch):
    """Lets small images run in bands."""

    def configure(size):
        monkeypatch.setenv("QOPS_BAND_BYTES", str(size))
        library.serve()

    yield configure
    library.serve(False)


@pytest.fixture
def isa(provider, request):
    return request.node.callspec.params["provider"]


@pytest.fixture
def force(monkeypatch):
    """Has products take a kernel wherever it applies."""

    def configure(kernel):
        monkeypatch.setenv("QOPS_KERNEL", kernel)
        library.serve()

    yield configure
    library.serve(False)
