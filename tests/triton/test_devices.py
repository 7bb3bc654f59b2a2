from types import SimpleNamespace

import pytest
import torch

from qops.triton import devices
from qops.triton.tools.cases import CASES


@pytest.fixture
def pretend(monkeypatch):
    """Describes a GPU of the given compute capability."""

    def to_have(major, minor):
        found = SimpleNamespace(name="T4", major=major, minor=minor, multi_processor_count=40)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
        return describe(torch.device("cuda", 1))

    describe = devices.describe.__wrapped__
    return to_have


def test_a_supported_gpu_is_described(pretend):
    assert pretend(8, 6) == devices.Gpu(86, 40)


def test_an_older_gpu_is_refused_before_anything_compiles(pretend, monkeypatch):
    monkeypatch.setattr(devices, "describe", lambda _: pretend(7, 5))
    for case in CASES.values():
        with pytest.raises(RuntimeError, match=r"8\.0 or later, but cuda:1 \(T4\) has 7\.5"):
            case()
