"""Long-lived and concurrent programs: memory stays level, and threads and forks agree."""

import ctypes
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import inductor_patterns
import qops
from qops import QParams, QTensor
from tests import contract

pytestmark = pytest.mark.native

Q = QParams(0.05, 3)
WEIGHT_Q = QParams(0.001)


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def _codes(*shape, q=Q, device="cpu"):
    return QTensor(torch.randint(-128, 128, shape, dtype=torch.int8, device=device), q)


def _five_calls(x, weight):
    features = QTensor(qops.conv2d(x, weight, padding=1, out=Q), Q)
    shuffled = QTensor(qops.pixel_shuffle(features, 2, out=Q), Q)
    resized = QTensor(qops.upsample(shuffled, qops.Resize("bilinear", size=(40, 16)), out=Q), Q)
    pooled = QTensor(qops.pool2d(resized, "max", 2, out=Q), Q)
    return qops.gemm(pooled, weight.with_data(weight.data[:, :8, 0, 0]), out=Q)


def _resident_bytes():
    # Freed memory is not a leak.
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.long
def test_changing_shapes_and_weights_do_not_grow_memory():
    sizes, lasting = random.Random(0), _codes(32, 32, 3, 3, q=WEIGHT_Q)

    def make_calls(count):
        for i in range(count // 5):
            # A packed copy must go both when its weight does and when it is outdated.
            lasting.data.random_(-128, 128)
            weight = lasting if i % 2 else _codes(32, 32, 3, 3, q=WEIGHT_Q)
            _five_calls(_codes(1, 32, sizes.randint(1, 48), sizes.randint(1, 48)), weight)

    make_calls(1000)
    before = _resident_bytes()
    make_calls(10_000)
    # One packed weight kept from each round would make 20 MB or more.
    assert _resident_bytes() - before < 8e6


def test_concurrent_calls_agree(device):
    weight = _codes(32, 32, 3, 3, q=WEIGHT_Q, device=device)
    images = [_codes(1, 32, 30 + i % 3, 60, device=device) for i in range(48)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: _five_calls(x, weight), images, timeout=120))
    for x, result in zip(images, results, strict=True):
        assert torch.equal(result, _five_calls(x, weight))


def test_compiled_model_serves_several_threads(device):
    weight = _codes(16, 8, 3, 3, q=WEIGHT_Q, device=device)

    def dq(codes, q):
        dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor
        return dequantize(codes, q.scale, q.zero_point, *q.bounds, q.dtype)

    def values(codes):
        sums = F.conv2d(dq(codes, Q), dq(weight.data, WEIGHT_Q), padding=1)
        return F.pixel_shuffle(sums.relu(), 2)

    def model(codes):
        return contract.quantize(values(codes), Q)

    images = [_codes(1, 8, 40, 60, device=device).data for _ in range(32)]
    report = inductor_patterns.explain(model, images[0])
    assert report.fused
    assert not report.skipped
    compiled = torch.compile(model, backend=inductor_patterns.backend, fullgraph=True)
    compiled(images[0])
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(compiled, images, timeout=120))
    for image, result in zip(images, results, strict=True):
        contract.assert_within_step(result, values(image), Q)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_agree_with_a_parent_that_has_used_its_threads():
    weight = _codes(32, 32, 3, 3, q=WEIGHT_Q)
    images = [_codes(1, 32, 64, 64 + i) for i in range(6)]
    expected = [_five_calls(x, weight) for x in images]
    loader = DataLoader(
        range(len(images)),
        collate_fn=lambda batch: _five_calls(images[batch[0]], weight),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    for result, truth in zip(loader, expected, strict=True):
        assert torch.equal(result, truth)
