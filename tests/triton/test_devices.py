import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import inductor_patterns
import qops
from qops.spec import gpus
from qops.triton import devices
from qops.triton.tools.cases import CASES
from tests.contract import unfused

SECOND = torch.device("cuda", 1)


@pytest.fixture
def pretend(monkeypatch):
    """Makes every GPU one of the given compute capability."""

    def to_have(major, minor):
        sizes = {"shared_memory_per_block_optin": 101376, "regs_per_multiprocessor": 65536}
        found = SimpleNamespace(
            name="T4", major=major, minor=minor, multi_processor_count=40, **sizes
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    yield to_have
    for cached in (gpus.why_no_kernels, gpus.has_kernels, devices.describe):
        getattr(cached, "cache_clear", lambda: None)()


def test_a_supported_gpu_is_described(pretend):
    pretend(8, 6)
    assert devices.describe(SECOND) == devices.Gpu(86, 40, 99 * 1024)


def test_a_direct_call_on_an_older_gpu_is_refused_before_anything_compiles(pretend, monkeypatch):
    pretend(7, 5)
    describe = devices.describe
    monkeypatch.setattr(devices, "describe", lambda _: describe(SECOND))
    for case in CASES.values():
        with pytest.raises(RuntimeError, match=r"8\.0 to 12\.x, but cuda:1 \(T4\) has 7\.5"):
            case()


def test_an_unsupported_gpu_is_named_once(pretend):
    pretend(7, 5)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        assert not gpus.has_kernels(SECOND)
        assert not gpus.has_kernels(SECOND)
    assert ["has 7.5. The model runs as stock PyTorch" in str(w.message) for w in heard] == [True]


@torch.no_grad()
def test_without_kernels_a_model_runs_as_stock_pytorch(device, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)).to(device)
    x = torch.rand(1, 3, 12, 12, device=device)
    quantized = qops.quantize(model, [x])
    try:
        gpus.has_kernels.cache_clear()
        monkeypatch.setattr(gpus, "why_no_kernels", lambda _: "its GPU is too old")
        with warnings.catch_warnings(), torch.profiler.profile() as profile:
            warnings.simplefilter("ignore")
            assert torch.equal(quantized(x), unfused(quantized, x))
            assert torch.equal(quantized[0](x), unfused(quantized[0], x))
        assert not [each for each in profile.key_averages() if each.key.startswith("qops")]
        report = inductor_patterns.explain(quantized, x)
    finally:
        gpus.has_kernels.cache_clear()
    assert not report.fused
    assert {each.reason for each in report.skipped if each.op == "conv2d"} == {"its GPU is too old"}
